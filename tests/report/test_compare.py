"""`compare`, against the same figures by NumPy, and by quantizing one weight at a time."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from flax import nnx
from support import normal, sampled

import jaxq

pytestmark = pytest.mark.unoptimized

BATCHES = normal(4, 3, 16, 64, seed=9)
PARAMS = {
    "first": {"kernel": normal(64, 64) / 8, "bias": normal(64)},
    "layers": {"kernel": normal(3, 64, 64, seed=1) / np.float32([4, 32, 12])[:, None, None]},
    "head": {"kernel": normal(64, 40, seed=2) / 8},
}
RULES = [jaxq.Rule("head/*", "int6", axis=0), jaxq.Rule("*/kernel", "int4", axis=-2)]


def model(p, x):
    x = x @ p["first"]["kernel"] + p["first"]["bias"]
    x, _ = jax.lax.scan(lambda x, w: (x + jnp.tanh(x @ w), None), x, p["layers"]["kernel"])
    return x @ p["head"]["kernel"]


def compare(*args, **options):
    return jaxq.compare(*args, progress=False, **options)


def outputs(tree, **options):
    return np.float64(jax.jit(jaxq.with_qarrays(model, **options))(tree, BATCHES))


def divergences(y, exact):
    p, q = (scipy.special.log_softmax(x, -1) for x in (exact, y))
    return (np.exp(p) * (p - q)).sum(-1)


@pytest.fixture(scope="module")
def quantized():
    return jaxq.quantize_tree(PARAMS, RULES)


@pytest.fixture(scope="module")
def result(quantized):
    def labels(x):
        return jnp.where(x[..., 0] > 0, x[..., :40].argmax(-1), -1)

    return compare(model, PARAMS, quantized, iter(BATCHES), logits=True, labels=labels)


def test_the_figures(result, quantized):
    y, exact = outputs(quantized), outputs(PARAMS)
    kl = divergences(y, exact)
    assert result.count == kl.size
    assert result.sqnr_db == pytest.approx(
        10 * np.log10((exact**2).sum() / ((y - exact) ** 2).sum()), 1e-4
    )
    assert result.kl == pytest.approx(kl.mean(), 1e-3)
    assert result.top1 == pytest.approx((y.argmax(-1) == exact.argmax(-1)).mean())
    errors = [x.std(ddof=1) / x.size**0.5 for x in (kl, kl.mean((1, 2)))]
    assert result.kl_error == pytest.approx(max(errors), 1e-3)
    for found, logits in (result.perplexity, y), (result.original_perplexity, exact):
        right = BATCHES[..., :40].argmax(-1)[..., None]
        each = np.take_along_axis(scipy.special.log_softmax(logits, -1), right, -1)
        assert found == pytest.approx(np.exp(-each[BATCHES[..., 0] > 0].mean()), 1e-4)


@pytest.mark.parametrize("logits", sampled([True, False]))
def test_shares_are_those_of_one_weight_at_a_time(logits, result, quantized):
    rows = (result if logits else compare(model, PARAMS, quantized, BATCHES)).rows
    floats, exact, alone = jaxq.dequantize(quantized), outputs(PARAMS), []
    for row in rows:
        name, tree = row.path.split("/")[0], jax.tree.map(np.copy, PARAMS)
        tree[name]["kernel"][row.index] = floats[name]["kernel"][row.index]
        y = outputs(tree)
        alone.append((divergences(y, exact) if logits else (y - exact) ** 2).sum())
    assert sorted(row.index for row in rows) == [(), (), (0,), (1,), (2,)]
    assert [row.share for row in rows] == sorted((row.share for row in rows), reverse=True)
    np.testing.assert_allclose([row.share for row in rows], np.divide(alone, sum(alone)), 0.2, 0.03)


@pytest.mark.parametrize("is_static", sampled([False, True]))
def test_activations_are_blamed_where_they_are_rounded(is_static):
    q = jaxq.quantize_tree(PARAMS, jaxq.Rule("*/kernel", "int8", axis=-2))
    options = {"activations": [jaxq.Rule("head/*", "int3"), "int8"]}
    if is_static:
        options["calibration"] = jaxq.calibrate(model, q, BATCHES, hessians=False, progress=False)
    found = compare(model, PARAMS, q, BATCHES, logits=True, **options)
    assert found.kl == pytest.approx(
        divergences(outputs(q, **options), outputs(PARAMS)).mean(), 0.02
    )
    assert found.rows[0].path == "head/kernel" and found.rows[0].activation_share > 0.95
    assert "jaxq.Rule('head/kernel', None) first in the activations" in found.advice


def test_padding_counts_for_nothing(quantized):
    padded = np.concatenate([BATCHES, 99 + BATCHES], 2)
    found = compare(model, PARAMS, quantized, padded, logits=True, mask=lambda x: x[..., 0] < 50)
    expected = divergences(outputs(quantized), outputs(PARAMS))
    assert (found.count, found.kl) == (expected.size, pytest.approx(expected.mean(), 1e-3))
    with pytest.raises(ValueError, match="nothing to compare"):
        compare(model, PARAMS, quantized, padded, mask=lambda x: x[..., 0] > 999)


@pytest.mark.parametrize("kind", sampled(["Explicit", "Auto"]))
def test_on_a_mesh(kind, result):
    axis = getattr(jax.sharding.AxisType, kind)
    with jax.set_mesh(jax.make_mesh((2,), ("m",), (axis,), devices=jax.devices("cpu")[:2])):
        head = {"kernel": jax.device_put(PARAMS["head"]["kernel"], jax.P(None, "m"))}
        params = jax.device_put(PARAMS, jax.P()) | {"head": head}
        batches = [jax.device_put(x, jax.P()) for x in BATCHES]
        found = compare(model, params, jaxq.quantize_tree(params, RULES), batches, logits=True)
    assert found.kl == pytest.approx(result.kl, 1e-3)
    np.testing.assert_allclose(*([row.share for row in x.rows] for x in (found, result)), 1e-2)


def test_an_nnx_model_in_bfloat16_with_an_embedding():
    options = {"rngs": nnx.Rngs(0), "param_dtype": "bfloat16"}
    floats = nnx.Sequential(nnx.Embed(50, 64, **options), nnx.Linear(64, 32, **options))
    q = jaxq.quantize_model(floats, [jaxq.Rule("*/embedding", "int3"), "int8"])
    found = compare(lambda m, x: m(x), floats, q, [np.arange(50), np.arange(7)])
    assert (found.count, found.kl, found.rows[0].path) == (57, None, "layers/0/embedding")
    assert found.rows[0].share > 0.95 and 8 < found.sqnr_db < 16
    q = jaxq.quantize_model(floats, "int8", activations="int3")
    assert compare(lambda m, x: m(x), floats, q, [np.arange(50)]).rows[0].activation_share > 0.95


@pytest.mark.parametrize("fill", [-np.inf, -1e9])
def test_masked_logits_are_left_out(fill, result, quantized):
    def masked(p, x):
        return jnp.pad(model(p, x), [(0, 0), (0, 0), (0, 1)], constant_values=fill)

    found = compare(masked, PARAMS, quantized, BATCHES, logits=True, shares=False)
    assert (found.sqnr_db, found.kl) == pytest.approx((result.sqnr_db, result.kl), 1e-4)


def test_equally_deep_outputs_are_refused(quantized):
    with pytest.raises(ValueError, match="equally deep"):
        compare(lambda *x: (jax.nn.softmax(y := model(*x)), y), PARAMS, quantized, BATCHES)


def test_equal_models_and_broken_ones(quantized):
    same = compare(model, PARAMS, PARAMS, BATCHES[:1], logits=True)
    assert (same.sqnr_db, same.kl, same.top1, same.rows) == (np.inf, 0, 1, ())
    assert json.loads(same.to_json())["sqnr_db"] == "Infinity"
    broken = PARAMS | {"head": {"kernel": np.full((64, 40), np.nan, "f4")}}
    with pytest.warns(UserWarning, match="no rows.*NaN"):
        found = compare(model, PARAMS, broken, BATCHES[:1], logits=True)
    assert np.isnan([found.sqnr_db, found.kl]).all() and found.top1 == 0
    with pytest.raises(ValueError, match="original model's output holds NaN"):
        compare(model, broken, quantized, BATCHES[:1])


def test_a_model_that_cannot_be_differentiated_has_figures_and_no_rows(quantized):
    def looping(p, x):
        return jax.lax.while_loop(lambda y: y.std() > 1, lambda y: y / 2, model(p, x))

    with pytest.warns(UserWarning, match="cannot be differentiated"):
        found = compare(looping, PARAMS, quantized, BATCHES[:1])
    assert not found.rows and found == compare(
        looping, PARAMS, quantized, BATCHES[:1], shares=False
    )


def test_bad_input(quantized):
    for message, tree, options in [
        ("only one of the two trees has 'head/kernel'", quantized | {"head": {}}, {}),
        (r"\(64, 40\) in the original", quantized | {"head": {"kernel": normal(40, 64)}}, {}),
        ("labels needs logits=True", quantized, {"labels": np.argmax}),
        ("an integer for each row", quantized, {"logits": True, "labels": np.argmax}),
        ("no class", quantized, {"logits": True, "labels": lambda x: np.full(x.shape[:-1], 40)}),
    ]:
        with pytest.raises(ValueError, match=message):
            compare(model, PARAMS, tree, BATCHES, **options)


def test_text_json_and_plot(result):
    text, data = result.to_text(max_rows=2), json.loads(result.to_json())
    assert result.rows[0].name in text and "... 3 more" in text and f"{result.kl:.3g} ±" in text
    assert "layers/kernel[1]" in str(result) and "<table>" in result._repr_html_()
    assert (data["kl"], data["rows"][0]["share"]) == (result.kl, result.rows[0].share)
    bars = result.plot().axes[0].patches
    assert [bar.get_width() for bar in bars] == [100 * row.share for row in result.rows]


def test_following_the_advice_helps():
    rules = [jaxq.Rule("head/*", "int2", axis=0), jaxq.Rule("*/kernel", "int6", axis=-2)]
    before = compare(model, PARAMS, jaxq.quantize_tree(PARAMS, rules), BATCHES[:1])
    advised = eval(before.advice.partition("put ")[2].partition(" first")[0])
    after = jaxq.quantize_tree(PARAMS, [advised, *rules])
    assert compare(model, PARAMS, after, BATCHES[:1], shares=False).sqnr_db > before.sqnr_db + 10
