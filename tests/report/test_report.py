import io
import json
import xml.etree.ElementTree

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import rich.console
from support import normal, sqnr_db

import jaxq
from jaxq._report.build import estimate_powers

pytestmark = pytest.mark.unoptimized

PARAMS = {
    "a": {"kernel": normal(64, 8), "bias": normal(8)},
    "b": {"kernel": 10 * normal(64, 4, seed=1)},
    "c": {"kernel": normal(2, 2)},
    "embed": {"embedding": normal(4, 8)},
    "step": np.int32(0),
}
RULES = [jaxq.Rule("a/*", "int8"), jaxq.Rule("c/*", None), "mxfp4"]


def test_figures_and_reasons():
    quantized = jaxq.quantize_tree(PARAMS, RULES)
    report = jaxq.report(quantized, PARAMS)
    assert [(r.path, r.format, r.nbytes, r.bits_per_weight, r.note) for r in report.rows] == [
        ("a/bias", "float32", 32, 32, "left alone: a bias"),
        ("a/kernel", "int8", 544, 8.5, ""),
        ("b/kernel", "mxfp4", 136, 4.25, ""),
        ("c/kernel", "float32", 16, 32, "left alone: no rule takes it"),
        ("embed/embedding", "float32", 128, 32, "left alone: an embedding, which no rule names"),
        ("step", "int32", 4, 32, "left alone: not floating point"),
    ]
    assert (report.nbytes, report.reference_nbytes) == (860, 3252)
    weights, kept = (np.hstack([t["a"]["kernel"], t["b"]["kernel"]]) for t in (PARAMS, quantized))
    assert report.rows[1].sqnr_db == pytest.approx(sqnr_db(weights[:, :8], kept[:, :8]), abs=1e-3)
    assert report.sqnr_db == pytest.approx(sqnr_db(weights, kept), abs=1e-3)
    assert f"{report.sqnr_db:.1f}" in str(report)
    assert "3.78x smaller" in str(report)


@pytest.mark.parametrize("size", [1e-28, 1e30])
def test_sqnr_at_any_magnitude(size):
    w = normal(8, 64) * np.float32(size)
    q = jaxq.quantize(w, "int8")
    assert jaxq.report(q, w).sqnr_db == pytest.approx(sqnr_db(w, q), abs=1e-2)


@pytest.mark.parametrize(
    ("format", "shape", "axis"), [("int3-g32", (4099, 64), 0), ("int4", (2, 40_001), 1)]
)
def test_an_estimate_is_near_the_true_sqnr(format, shape, axis):
    w = normal(*shape)
    q = jaxq.quantize(w, format, axis=axis)
    signal, error = estimate_powers(q, w)
    assert 0 < abs(10 * np.log10(signal / error) - sqnr_db(w, q)) < 0.2
    assert signal == pytest.approx(np.sum(w**2), rel=0.05)


def test_exact_abstract_and_empty_trees():
    assert jaxq.report(jaxq.quantize(np.zeros(4), "int8"), np.zeros(4)).sqnr_db == np.inf
    abstract = jaxq.report(jax.eval_shape(lambda p: jaxq.quantize_tree(p, RULES), PARAMS))
    assert (abstract.nbytes, abstract.sqnr_db) == (860, None)
    assert "total" in str(jaxq.report({}))


def test_a_wrong_reference_is_named():
    with pytest.raises(ValueError, match=r"'b/kernel'.* has nothing"):
        jaxq.report(jaxq.quantize_tree(PARAMS, RULES), {"a": PARAMS["a"]})


def test_names_stay_text():
    report = jaxq.report({"[bold]<b>:smile:": normal(2), "\x1b[2J\n": normal(2)})
    assert "[bold]<b>:smile:" in str(report)
    assert "\x1b" not in str(report)
    assert "&lt;b&gt;" in report._repr_html_()


def test_names_stay_text_in_a_terminal_and_a_plot():
    w = normal(2, 32)
    params = {r"[red]$\frac$ <i>": w}
    report = jaxq.report(jaxq.quantize_tree(params, "int8"), params)
    console = rich.console.Console(width=200, record=True, file=io.StringIO())
    console.print(report)
    assert r"[red]$\frac$ <i>" in console.export_text()
    page = xml.etree.ElementTree.fromstring(f"<div>{report._repr_html_()}</div>")
    assert "".join(page.find(".//td").itertext()) == r"[red]$\frac$ <i>"
    figure = report.plot()
    figure.savefig(io.BytesIO())  # as mathematics, the name would not parse
    assert figure.axes[0].get_yticklabels()[0].get_text() == r"[red]$\frac$ <i>"


def big_report(name):
    """200 weights, of which number 117 has the most error and number 30 the most bytes."""
    w = normal(32, 8)
    params = {name(i): {"kernel": w} for i in range(200)}
    params[name(30)] = {"kernel": normal(64, 8)}
    int8, int2 = (jaxq.quantize(w, format, axis=0) for format in ("int8", "int2"))
    quantized = {key: {"kernel": int8} for key in params}
    quantized[name(117)] = {"kernel": int2}
    quantized[name(30)] = jaxq.quantize_tree(params[name(30)], "int8")
    return jaxq.report(quantized, params)


def test_like_tensors_share_a_row():
    report = big_report(lambda i: f"block_{i}/dense_0")
    lines = str(report).splitlines()
    assert len(lines) < 15
    assert lines[2].split()[:5] == ["block_*/dense_0/kernel", "(198)", "32x8", "int8", "57,024"]
    assert any(line.startswith("Lowest SQNR") and "block_117/" in line for line in lines)
    assert report.to_text(max_rows=None).count("dense_0/kernel") == 200
    folded, _, whole = report._repr_html_().partition("<details>")
    assert (folded.count("<tr>"), whole.count("dense_0/kernel")) == (7, 200)


def test_unlike_tensors_leave_the_worst_and_the_largest():
    def name(i):
        return str(i).translate(str.maketrans("0123456789", "abcdefghij"))

    report = big_report(name)
    lines = report.to_text(max_rows=20).splitlines()
    shown = {line.split()[0]: int(line.split()[3]) for line in lines[2:22]}
    assert {f"{name(117)}/kernel", f"{name(30)}/kernel"} <= shown.keys()
    assert lines[22].split()[:4] == [
        "...",
        "180",
        "more",
        f"{report.nbytes - sum(shown.values()):,}",
    ]
    assert len(report.plot().axes[0].get_yticklabels()) <= 50


def test_the_plot_has_each_weight_in_layer_order():
    params = {f"h{i}": {"kernel": normal(32, i, seed=i), "bias": normal(i)} for i in (2, 10)}
    report = jaxq.report(jaxq.quantize_tree(params, "int4"), params)
    sizes, errors = report.plot().axes
    rows = [report.rows[3], report.rows[1]]
    assert [label.get_text() for label in sizes.get_yticklabels()] == ["h2/kernel", "h10/kernel"]
    assert [bar.get_width() for bar in sizes.patches] == [row.nbytes for row in rows]
    assert list(errors.lines[0].get_xdata()) == [row.sqnr_db for row in rows]
    assert len(jaxq.report(params).plot().axes) == len(jaxq.report({}).plot().axes) == 1


def test_json_is_strict():
    params = {"exact": np.zeros((2, 2), np.float32), "broken": np.full((2, 2), np.nan, np.float32)}
    report = jaxq.report(jaxq.quantize_tree(params, "int8"), params)
    data = json.loads(report.to_json(), parse_constant=pytest.fail)
    assert [(row["path"], row["shape"], row["sqnr_db"]) for row in data["rows"]] == [
        ("broken", [2, 2], "NaN"),
        ("exact", [2, 2], "Infinity"),
    ]
    assert (data["nbytes"], data["reference_nbytes"], data["bits_per_weight"]) == (24, 32, 24)


USES = {
    "product": (lambda w, x: x @ w.T.astype("bfloat16"), ("dot_general",), ()),
    "lookup": (lambda w, x: x + w[np.arange(2)], ("gather",), ()),
    "sum": (lambda w, x: x @ (w + 1), (), ("add",)),
    "both": (lambda w, x: x @ w * w.sum(), ("dot_general",), ("reduce_sum",)),
    "loop": (lambda w, x: jax.lax.map(lambda x: jax.jit(jnp.dot)(x, w), x), ("dot_general",), ()),
    "carry": (lambda w, x: jax.lax.scan(lambda w, _: (-w, 0), w, x), (), ("scan",)),
    "joined": (lambda w, x: x @ jnp.concatenate([w, w], 1), ("dot_general",), ()),
    "joined to floats": (lambda w, x: jnp.concatenate([w, x]), (), ("concatenate",)),
    "returned changed": (lambda w, x: w.T, (), ("return",)),
    "returned": (lambda w, x: w, (), ()),
    "wrapped": (jaxq.with_qarrays(lambda w, x: x @ w), ("dot_general",), ()),
}


@pytest.mark.parametrize("name", USES)
def test_a_trace_shows_how_a_weight_is_used(name):
    fn, consumed_by, fallbacks = USES[name]
    q = jax.eval_shape(lambda w: jaxq.quantize(w, "int4-g32", axis=0), normal(64, 64))
    report = jaxq.report({"w": q, "x": normal(2, 64)}, trace=lambda tree: fn(**tree))
    assert (report.rows[0].consumed_by, report.rows[0].fallbacks) == (consumed_by, fallbacks)
    text = str(report)
    assert ("not used" in text) == (not consumed_by + fallbacks)
    assert (f"falls back to floats at {''.join(fallbacks)}" in text) == bool(fallbacks)


def test_tracing_leaves_an_nnx_module_as_it_was(nnx):
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(32, 8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs))
    model = jaxq.quantize_tree(model, "int8")
    report = jaxq.report(model, trace=lambda model: model(normal(4, 32)))
    assert "Consumed quantized: 1. Fall back to floats: 0. Not used: 0." in str(report)
    assert not model.layers[1].mean[...].any()


def test_a_large_embedding_in_floats_gets_the_rule_for_it():
    tree = {"tokens": {"embedding": normal(64, 32)}, "dense": {"kernel": normal(32, 32)}}
    advice = str(jaxq.report(jaxq.quantize_tree(tree, "int8"))).splitlines()[-1]
    assert advice.startswith("Embeddings in floats are 88% of the result")
    rules = [eval(advice.partition("add ")[2].removesuffix(" to the rules")), "int8"]
    assert "Embeddings" not in str(jaxq.report(jaxq.quantize_tree(tree, rules)))
    assert "Embeddings" not in str(jaxq.report(tree))
