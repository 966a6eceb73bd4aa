"""`fit`, against GPTQ on what NumPy says reaches each layer, and against one pass."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from support import assert_same_bits, floats, is_qarray, normal, sampled

import jaxq
from jaxq import Rule, with_qarrays
from jaxq._calibration.held_out import Rows, split_for_check
from jaxq._models import fit as fitting

pytestmark = pytest.mark.unoptimized

WIDTH, LAYERS, FORMAT = 32, 2, "int3-g16"
INT8 = Rule("*", "int8", scaling="range")  # compiles faster than a search for scales
MIXING = np.eye(WIDTH, dtype="f4") + normal(WIDTH, WIDTH, seed=9) / 4
# With five batches only whole ones are held out, so that every fit shares its compiled programs.
BATCHES, TEST = normal(5, 128, WIDTH, seed=1) @ MIXING, normal(512, WIDTH, seed=2) @ MIXING
STACKED = {
    name: {"kernel": normal(LAYERS, WIDTH, WIDTH, seed=i) / 6}
    for i, name in enumerate(["gate", "up", "down"])
}
UNROLLED = [jax.tree.map(lambda w, i=i: w[i], STACKED) for i in range(LAYERS)]


def block(x, layer):
    gate, up = (x @ layer[name]["kernel"] for name in ("gate", "up"))
    return x + (jnp.tanh(gate) + up) @ layer["down"]["kernel"], x


def scanned(params, x):
    return lax.scan(block, x, params)[0]


def unrolled(params, x):
    for layer in params:
        x = block(x, layer)[0]
    return x


def fit(fn, tree, rules=FORMAT, batches=BATCHES, **options):
    return jaxq.fit(fn, tree, rules, batches, progress=False, **options)


def one_pass(fn, tree, rules=FORMAT, batches=BATCHES):
    calibration = jaxq.calibrate(fn, tree, batches, progress=False)
    return jaxq.quantize_tree(tree, rules, method="gptq", calibration=calibration)


def error(fn, q, tree, x=TEST, **options):
    return float(np.mean((with_qarrays(fn, **options)(q, x) - fn(tree, x)) ** 2))


def assert_mostly_equal(actual, expected):
    """A near tie may go either way, and GPTQ then moves more of that column by a step."""
    ours, theirs = (jax.tree.leaves(jaxq.dequantize(x)) for x in (actual, expected))
    for a, b in zip(map(floats, ours), map(floats, theirs), strict=True):
        by_column = np.abs(a - b).max(-2) / np.abs(b).max()
        assert (by_column > 1e-3).sum() <= 2 and by_column.max() <= 1 / 3  # int3's largest step


@pytest.fixture(scope="module")
def fitted():
    return fit(unrolled, UNROLLED)


def test_it_beats_one_pass_on_other_data(fitted):
    assert error(unrolled, fitted, UNROLLED) < 0.5 * error(
        unrolled, one_pass(unrolled, UNROLLED), UNROLLED
    )


def correction(y, error):
    """Least squares, half as far as the last of the five batches shows it to help."""
    sizes = np.linalg.norm(error, axis=1).reshape(5, -1)
    error = error * np.minimum(1, 3 * np.median(sizes, 1, keepdims=True) / sizes).reshape(-1, 1)

    def solved(y, wanted):
        hessian = y.T @ y
        return np.linalg.solve(
            hessian + 0.01 * hessian.trace() / WIDTH * np.eye(WIDTH), y.T @ wanted
        )

    trial = y[512:] @ solved(y[:512], error[:512])
    return np.clip((trial * error[512:]).sum() / (trial**2).sum(), 0, 1) / 2 * solved(y, error)


def dense(params, x):
    return x @ params["kernel"]


def test_a_layer_is_gptq_on_the_corrected_weight(fitted):
    """The first down projection, whose residual has not drifted, and then the second."""

    def hidden(x, layer):
        return np.tanh(x @ floats(layer["gate"]["kernel"])) + x @ floats(layer["up"]["kernel"])

    exact = noisy = BATCHES.reshape(-1, WIDTH)
    for layer, q in zip(UNROLLED, fitted, strict=True):
        x, y, w = hidden(exact, layer), hidden(noisy, q), layer["down"]["kernel"]
        target = {"kernel": floats(w + correction(y, (x - y) @ w + exact - noisy))}
        assert_mostly_equal(q["down"], one_pass(dense, target, batches=[y]))
        exact, noisy = exact + x @ w, noisy + y @ floats(q["down"]["kernel"])


def test_the_correction_allows_for_rounded_inputs():
    x, w = BATCHES.reshape(-1, WIDTH), UNROLLED[0]["up"]["kernel"]
    y = np.asarray(jaxq.fake_quantize(x, "int2", axis=1))
    target = {"kernel": floats(w + correction(y, (x - y) @ w))}
    assert_mostly_equal(
        fit(dense, {"kernel": w}, activations="int2"), one_pass(dense, target, batches=[y])
    )


@pytest.mark.thorough
@pytest.mark.parametrize("count", sampled([1, 6]))
def test_fewer_rows_than_inputs_do_not_lose_to_rounding(count):
    tree, x = {"kernel": normal(256, 64)}, normal(1024, 256, seed=2)
    ours = fit(dense, tree, "int4-g32", normal(count, 192 // count, 256, seed=1))
    assert error(dense, ours, tree, x) <= error(
        dense, jaxq.quantize_tree(tree, "int4-g32"), tree, x
    )


@pytest.mark.thorough
def test_rows_that_a_router_moves_are_not_paired():
    def routed(params, x):
        h = jnp.dot(x, params[0]["up"]["kernel"])
        chosen = lax.top_k(h[:, 0], len(h) // 2)[1]
        return h.at[chosen].set(block(h[chosen], params[1])[0]) @ params[0]["down"]["kernel"]

    tree = [{name: UNROLLED[0][name] for name in ("up", "down")}, UNROLLED[1]]
    ours, theirs = (error(routed, each(routed, tree), tree) for each in (fit, one_pass))
    assert ours < 0.95 * theirs


def test_it_falls_back_to_gptq_if_its_own_fit_is_worse(monkeypatch):
    def harmful(*moments):
        hessian, changes = corrections(*moments)
        return hessian, [change + 0.1 for change in changes]

    corrections, tree = fitting.corrections, UNROLLED[0]["up"]
    monkeypatch.setattr(fitting, "corrections", harmful)
    assert_same_bits(fit(dense, tree), one_pass(dense, tree))
    with pytest.warns(UserWarning, match="too few floats"):
        unchecked = fit(lambda p, x: dense(p, x).sum(), tree)
    assert error(dense, unchecked, tree) > 2 * error(dense, one_pass(dense, tree), tree)


def convolved(params, x):
    kernel, axes = params["a"]["kernel"][None], ("NWC", "WIO", "NWC")
    return lax.conv_general_dilated(x[None], kernel, (1,), "SAME", None, None, axes)[0]


def repeated(params, x):
    return x @ params["a"]["kernel"] + x[::-1] / 2 @ params["a"]["kernel"]


@pytest.mark.thorough
@pytest.mark.parametrize("fn", [convolved, repeated])
def test_every_kind_of_product_allows_for_rounded_activations(fn):
    tree = {"a": UNROLLED[0]["up"]}
    ours, theirs = (fit(fn, tree, INT8, activations=x) for x in ("int2-g16", None))
    ours, theirs = (error(fn, q, tree, activations="int2-g16") for q in (ours, theirs))
    assert ours < 0.8 * theirs


@pytest.mark.parametrize(
    ("batches", "rows", "held_out", "is_scant"),
    [
        (16, 1, Rows([15, 7]), True),
        (8, 4, Rows([7]), False),
        (3, 4, Rows([0, 1, 2], (0.75, 1)), False),
        (3, 3, Rows([2]), True),
    ],
)
def test_which_rows_are_held_out(batches, rows, held_out, is_scant):
    check = split_for_check(Rows(list(range(batches))), rows)
    assert (check.held_out, check.is_scant) == (held_out, is_scant)
    assert split_for_check(Rows([0]), 3) is None


@pytest.mark.thorough
def test_too_little_data_does_not_lose_to_one_pass():
    few = normal(2, 20, WIDTH, seed=3) @ MIXING
    ours, theirs = (method(unrolled, UNROLLED, batches=few) for method in (fit, one_pass))
    assert error(unrolled, ours, UNROLLED) < error(unrolled, theirs, UNROLLED)


def joined(params, x):
    def step(x, layer):
        both = jnp.concatenate([layer["gate"]["kernel"], layer["up"]["kernel"]], 1)
        gate, up = jnp.split((both.T @ x.T).T, 2, 1)
        return x + (jnp.tanh(gate) + up)[:, ::-1] @ layer["down"]["kernel"][::-1], None

    return lax.scan(jax.checkpoint(step), x, params)[0]


def indexed(params, x):
    return unrolled([jax.tree.map(lambda w, i=i: w[i], params) for i in range(LAYERS)], x)


def backwards(params, x):
    return lax.scan(block, x, jax.tree.map(lambda w: w[::-1], params), reverse=True)[0]


@pytest.mark.thorough
@pytest.mark.parametrize("fn", sampled([jax.jit(joined), scanned, indexed, backwards], 4))
def test_a_stack_is_fitted_as_its_layers_are(fitted, fn):
    q = fit(fn, STACKED)
    assert jax.tree.structure(q) == jax.tree.structure(
        jaxq.quantize_tree(STACKED, Rule("*", FORMAT, axis=1))
    )
    assert_mostly_equal(jax.tree.map(lambda w: w[0], jaxq.dequantize(q)), fitted[0])
    assert error(fn, q, STACKED) == pytest.approx(error(unrolled, fitted, UNROLLED), 0.25)


@pytest.mark.thorough
@pytest.mark.parametrize("format", sampled(["nvfp4-h16", "fp8-tensor", "uint4-g16-asym-f16"], 3))
def test_stacks_in_other_formats(format):
    tree = jax.tree.map(lambda w: w.astype("bfloat16"), STACKED)
    q = fit(scanned, tree, format)
    assert {(str(w["kernel"].format), w["kernel"].dtype.name) for w in q.values()} == {
        (format, "bfloat16")
    }
    if format.startswith("nvfp4"):  # weights that read one input share a tensor scale
        gate, up, down = (
            np.asarray(q[name]["kernel"].tensor_scale) for name in ("gate", "up", "down")
        )
        assert (gate == up).all() and (up != down).all()
    rounded = jaxq.quantize_tree(tree, Rule("*", format, axis=1))
    assert error(scanned, q, tree) < 0.6 * error(scanned, rounded, tree)


@pytest.mark.thorough
@pytest.mark.parametrize("format", sampled(["int8-h16", "int8"]))
def test_it_allows_for_rounded_activations(format):
    rule, tree = Rule("*", format, scaling="range"), UNROLLED[:1]
    with_them, without = (fit(unrolled, tree, rule, activations=a) for a in ("int3", None))
    errors = [error(unrolled, q, tree, activations="int3") for q in (with_them, without)]
    assert errors[0] < 0.95 * errors[1]


def recurrent(params, x):
    return lax.scan(lambda x, _: (jnp.tanh(x @ params["a"]["kernel"]), None), x, length=2)[0]


def twice(params, x):
    return jnp.tanh(x @ params["a"]["kernel"]) @ params["a"]["kernel"]


def branched(params, x):
    return lax.cond(x.sum() < 1e9, lambda x: x @ params["a"]["kernel"], jnp.sin, x)


@pytest.mark.thorough
@pytest.mark.parametrize("first", sampled([recurrent, twice, branched], 3))
def test_what_cannot_be_fitted_in_turn_gets_one_pass_and_is_made_up_for(first):
    def model(params, x):
        return first(params, x) @ params["b"]["kernel"]

    tree = {"a": UNROLLED[0]["up"], "b": UNROLLED[1]["up"]}
    rules = [Rule("b/*", "int8", scaling="range"), FORMAT]
    ours, theirs = fit(model, tree, rules), one_pass(model, tree, rules)
    assert_same_bits(ours["a"], theirs["a"])
    assert error(model, ours, tree) < 0.9 * error(model, theirs, tree)


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        embed = nn.Embed(64, WIDTH)
        x = nn.Conv(WIDTH, 3)(embed(tokens))
        x += nn.MultiHeadDotProductAttention(2)(nn.LayerNorm()(x))
        experts = self.param("experts_kernel", nn.initializers.normal(0.2), (2, WIDTH, WIDTH))
        x += jnp.einsum("ebtk,ekn->btn", jnp.stack([jnp.sin(x), jnp.cos(x)]), experts) / 2
        return embed.attend(x + nn.gelu(nn.Dense(WIDTH)(x)))


@pytest.mark.thorough
def test_a_linen_model():
    tokens = np.random.default_rng(0).integers(64, size=(6, 16, 12))
    apply, params = Transformer().apply, jax.jit(Transformer().init)(jax.random.key(0), tokens[0])
    rules = [Rule("*embedding", "int4", scaling="range"), Rule("*kernel", FORMAT, scaling="range")]
    ours, theirs = (method(apply, params, rules, tokens[:5]) for method in (fit, one_pass))
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    assert error(apply, ours, params, tokens[5]) < 0.9 * error(apply, theirs, params, tokens[5])


@pytest.mark.thorough
def test_a_scanned_nnx_model(nnx):
    layers = nnx.vmap(lambda key: nnx.Linear(WIDTH, WIDTH, rngs=nnx.Rngs(key)))(
        jax.random.split(jax.random.key(0), 6)
    )

    def model(layers, x):
        return nnx.scan(lambda x, layer: x + jnp.tanh(layer(x)), out_axes=nnx.Carry)(x, layers)

    q = fit(model, layers)
    assert is_qarray(q.kernel.get_value())
    assert error(model, q, layers) < 0.95 * error(model, one_pass(model, layers), layers)


def test_padding_is_masked(fitted):
    padded = np.stack([BATCHES, np.full_like(BATCHES, 50)], 2).reshape(5, -1, WIDTH)
    q = fit(unrolled, UNROLLED[:1], batches=padded, mask=lambda x: x[:, 0] != 50)
    assert_mostly_equal(q, fitted[:1])


def test_ranges_alone_serve_static_scales_but_not_gptq():
    tree = UNROLLED[0]["up"]
    full, ranges = (
        jaxq.calibrate(dense, tree, BATCHES, hessians=h, progress=False) for h in (True, False)
    )
    assert ranges["kernel"].second_moments is None
    q = jaxq.quantize_tree(tree, FORMAT)
    runs = (with_qarrays(dense, activations="int8", calibration=c) for c in (full, ranges))
    assert_same_bits(*(run(q, TEST) for run in runs))
    with pytest.raises(ValueError, match="without hessians=False"):
        jaxq.quantize_tree(tree, "int8", method="gptq", calibration=ranges)


@pytest.mark.thorough
def test_memory_does_not_grow_with_the_layers(monkeypatch, tmp_path):
    def spy(*args):
        peaks.append(sum(x.nbytes for x in jax.live_arrays()))
        return corrections(*args)

    peaks, corrections, tree = [], fitting.corrections, {}
    monkeypatch.setattr(fitting, "corrections", spy)
    for name, each in STACKED.items():
        np.save(tmp_path / name, np.tile(each["kernel"] / 4, (6, 1, 1)))
        tree[name] = {"kernel": np.load(tmp_path / f"{name}.npy", mmap_mode="r")}
    q = fit(scanned, tree)
    peaks = peaks[: 2 * 12]  # gate and up share their input
    # It holds its own result, and one pass's.
    assert peaks[-1] - peaks[3] < 3 * sum(x.nbytes for x in jax.tree.leaves(q))


@pytest.mark.thorough
@pytest.mark.parametrize("kind", sampled([AxisType.Explicit, AxisType.Auto]), ids=str)
def test_on_a_mesh(kind):
    mesh = jax.make_mesh((2,), ("m",), (kind,), devices=jax.devices("cpu")[:2])
    sharding, tree = NamedSharding(mesh, jax.P(None, None, "m")), STACKED["up"]
    out = NamedSharding(mesh, jax.P()) if kind == AxisType.Explicit else None

    def model(params, x, out=out):
        return lax.scan(
            lambda x, w: (jnp.tanh(jnp.dot(x, w, out_sharding=out)), None), x, params["kernel"]
        )[0]

    batches = [jax.device_put(x, NamedSharding(mesh, jax.P())) for x in BATCHES]
    q = fit(model, jax.device_put(tree, sharding), batches=batches, activations="int8")
    assert all(x.sharding.is_equivalent_to(sharding, 3) for x in jax.tree.leaves(q))
    expected = fit(lambda p, x: model(p, x, None), tree, activations="int8")
    assert_mostly_equal(*(np.asarray(each["kernel"])[0] for each in (q, expected)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batches": []}, "batches is empty"),
        ({"batches": [BATCHES[0], BATCHES[1, :5]]}, r"batch 1 is float32\[5, 32\].*pass mask="),
        ({"batches": BATCHES * np.nan}, "reach '0/gate/kernel' hold NaN"),
        ({"rules": "int4-h64"}, "-h64 needs"),
        ({"rules": Rule("*", "int4", rounding="stochastic")}, "does its own rounding"),
        ({"activations": "int8-h16"}, "take their rotation"),
        ({"mask": BATCHES > 0}, "a function of a batch"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit(unrolled, UNROLLED, **options)


def test_a_weight_that_sees_no_data_is_named():
    tree = {"used": UNROLLED[0]["up"], "spare": UNROLLED[1]["up"]}
    with pytest.warns(UserWarning, match="saw no data.*'spare/kernel'"):
        q = fit(lambda p, x: x @ p["used"]["kernel"], tree)
    assert_same_bits(q["spare"], jaxq.quantize_tree(tree, FORMAT)["spare"])


@pytest.mark.thorough
@pytest.mark.parametrize("shape", sampled([[8, 2], [3, 1]]))
def test_it_is_judged_by_its_deepest_result_on_other_rows(shape):
    def model(params, x):
        return {"features": x * 2, "logits": twice(params, x) @ params["b"]["kernel"]}

    def logits(params, x):
        return model(params, x)["logits"]

    tree, x = {"a": UNROLLED[0]["up"], "b": UNROLLED[1]["up"]}, normal(512, WIDTH, seed=2)
    ours = fit(jax.jit(model), tree, "int4", normal(*shape, WIDTH, seed=1))
    rounded = jaxq.quantize_tree(tree, "int4")
    assert error(logits, ours, tree, x) <= error(logits, rounded, tree, x)
