import jax
import numpy as np
import pytest
from support import normal, sqnr_db

import jaxq
from jaxq._report import estimate_powers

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
