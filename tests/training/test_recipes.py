"""`with_recipe`, against a NumPy account of each preset."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import optax
import pytest
import scipy.linalg
from jax.sharding import AxisType, NamedSharding
from support import assert_close, floats, kernels_of, normal, sampled, sqnr_db

import jaxq

pytestmark = pytest.mark.unoptimized

X, W, G = normal(256, 128), normal(128, 160, seed=1), normal(256, 160, seed=2)
KEY = jax.random.key(0)
E4M3, E5M2, E2M1 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, ml_dtypes.float4_e2m1fn


def linear(params, x):
    return x @ params["kernel"]


def three_products(fn, w=W, x=X, g=G):
    y, back = jax.vjp(fn, {"kernel": w}, x)
    dw, dx = back(g)
    return y, dx, dw["kernel"]


def run(recipe, fn=linear, key=None, **operands):
    return jax.jit(lambda key: three_products(jaxq.with_recipe(fn, recipe, key=key), **operands))(
        key
    )


def peaks(x, block):
    result = np.abs(x)
    for axis, extent in enumerate(block):
        starts = np.arange(0, x.shape[axis], extent)
        result = np.maximum.reduceat(result, starts, axis).take(
            np.arange(x.shape[axis]) // extent, axis
        )
    return result


def cast(x, scale, dtype):
    largest = float(ml_dtypes.finfo(dtype).max)
    return (x / scale).clip(-largest, largest).astype(dtype).astype("f4") * scale


def fp8(x, *block, dtype=E4M3):
    return cast(x, peaks(x, block) / np.float32(ml_dtypes.finfo(dtype).max), dtype)


def mx(x, *block):
    return cast(x, 2 ** np.ceil(np.log2(peaks(x, block) / 448)), E4M3)


def nv(x, *block):
    return cast(x, cast(peaks(x, block) / 6, np.abs(x).max() / (6 * 448), E4M3), E2M1)


def int8(x, *block):
    return np.rint(x / (scale := peaks(x, block) / 127)) * scale


def hadamard(x):
    signs = np.float32([1, 1, 1, -1, 1, -1, -1, -1, -1, -1, -1, 1, -1, 1, -1, -1])
    matrix = (signs[:, None] * scipy.linalg.hadamard(16) / 4).astype("f4")
    return (matrix.T @ x.reshape(-1, 16, x.shape[1])).reshape(x.shape)


ALL = 999
# X and W, G and W, X and G. A gradient that is rounded stochastically is given unrounded.
ACCOUNTS = {
    "fp8": lambda: [fp8(x, ALL, ALL, dtype=E5M2 if x is G else E4M3) for x in (X, W, G, W, X, G)],
    "fp8-blockwise": lambda: [
        *(fp8(X, 1, 128), fp8(W, 128, 128), fp8(G, 1, 128), fp8(W, 128, 128)),
        *(fp8(X, 128, 1), fp8(G, 128, 1)),
    ],
    "mxfp8": lambda: [
        mx(X, 1, 32),
        mx(W, 32, 1),
        mx(G, 1, 32),
        mx(W, 1, 32),
        mx(X, 32, 1),
        mx(G, 32, 1),
    ],
    "nvfp4": lambda: [
        nv(X, 1, 16),
        nv(W, 16, 16),
        G,
        nv(W, 16, 16),
        nv(hadamard(X), 16, 1),
        hadamard(G),
    ],
    "int8": lambda: [int8(X, 1, ALL), int8(W, ALL, 1), G, int8(W, 1, ALL), int8(X, ALL, 1), G],
}


def products(x, w, g, w_again, x_again, g_again):
    return x @ w, g @ w_again.T, x_again.T @ g_again


@pytest.mark.parametrize("name", ["fp8", "fp8-blockwise", "mxfp8"])
def test_each_operand_is_rounded_as_the_recipe_says(name):
    assert_close(run(name), products(*ACCOUNTS[name]()), 1e-4)


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["nvfp4", pytest.param("int8", marks=pytest.mark.thorough)])
def test_stochastic_gradients_average_to_the_account(name):
    keys = jax.random.split(KEY, 64)
    each = jax.lax.map(lambda key: three_products(jaxq.with_recipe(linear, name, key=key)), keys)
    y, *gradients = products(*ACCOUNTS[name]())
    assert_close(each[0][0], y, 1e-4)
    for samples, expected in zip(each[1:], gradients, strict=True):
        assert sqnr_db(expected, samples.mean(0)) > sqnr_db(expected, samples[0]) + 15


def test_a_float_backward_pass_is_quantization_aware_training():
    x, w = int8(X, 1, ALL), nv(W, 16, 1)
    recipe = jaxq.Recipe(forward_input="int8", forward_weight="nvfp4")
    assert_close(run(recipe), products(x, w, G, w, x, G), 1e-4)


@pytest.mark.thorough
def test_lengths_that_no_block_divides():
    x, w, g = X[:37, :50], W[:50, :21], G[:37, :21]
    for actual, exact in zip(
        run("nvfp4", key=KEY, x=x, w=w, g=g), products(x, w, g, w, x, g), strict=True
    ):
        assert 10 < sqnr_db(exact, actual) < 25


@pytest.mark.parametrize(
    ("name", "kernel"),
    sampled([("mxfp8", "scaled_dot"), ("int8", "narrow_dot"), ("fp8", "narrow_dot")]),
)
def test_all_three_products_are_narrow(name, kernel):
    def step(w, x):
        return three_products(jaxq.with_recipe(linear, name, key=KEY), w, x)

    assert kernels_of(step, W, X, platform="cuda") == {kernel}


def test_fp8_gradients_are_summed_in_full():
    step = jax.jit(lambda w, x: three_products(jaxq.with_recipe(linear, "fp8"), w, x))
    text = step.trace(W, X).lower(lowering_platforms=("cuda",)).as_text()
    dots = [line for line in text.splitlines() if "dot_general" in line and "xf8E" in line]
    assert sorted(("f8E5M2" in dot, "HIGHEST" in dot) for dot in dots) == [(0, 0), (1, 1), (1, 1)]


def test_the_backward_pass_keeps_quantized_residuals():
    def kept(fn):
        like = [jax.ShapeDtypeStruct(x.shape, "bfloat16") for x in (W, X)]
        back = jax.eval_shape(lambda w, x: jax.vjp(fn, {"kernel": w}, x)[1], *like)
        return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(back))

    assert kept(jaxq.with_recipe(linear, "mxfp8")) == pytest.approx(kept(linear) * 33 / 64, abs=16)


def test_scanned_rematerialized_and_batched_layers():
    def layer(x, w):
        return jnp.tanh(x @ w / 8), None

    def unrolled(params, x):
        return layer(layer(x, params["kernel"][0])[0], params["kernel"][1])[0]

    def scanned(params, x):
        return jax.lax.scan(jax.checkpoint(jax.jit(layer)), x, params["kernel"])[0]

    operands = {"w": normal(2, 64, 64), "x": normal(2, 32, 64), "g": normal(2, 32, 64, seed=1)}
    assert_close(run("fp8", scanned, **operands), run("fp8", unrolled, **operands), 1e-3)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("recipe", "kernel"), sampled([("mxfp8", "scaled_dot"), ("fp8", "narrow_dot")])
)
def test_each_expert_trains_as_it_would_alone(recipe, kernel):
    """The runs of rows end within blocks, and differ a thousandfold in size."""
    sizes, w = np.int32([50, 0, 100]), np.stack([W, 2 * W, W[::-1]])
    x, g = X[:150] * np.float32([1000, 1]).repeat([50, 100])[:, None], G[:150]

    def experts(params, x):
        return jax.lax.ragged_dot(x, params["kernel"], sizes)

    y, dx, dw = run(recipe, experts, w=w, x=x, g=g)
    for e, rows in ((0, np.s_[:50]), (2, np.s_[50:])):
        alone = run(recipe, w=w[e], x=x[rows], g=g[rows])
        for actual, expected in zip((y[rows], dx[rows], dw[e]), alone, strict=True):
            assert_close(actual, expected)
    assert not dw[1].any()
    narrow = jaxq.with_recipe(experts, recipe)
    assert kernels_of(lambda: three_products(narrow, w, x, g), platform="cuda") == {kernel}


@pytest.mark.parametrize("kind", sampled([AxisType.Explicit, AxisType.Auto]))
def test_on_a_mesh(kind):
    mesh = jax.make_mesh((2, 2), ("data", "model"), (kind,) * 2)
    specs = jax.P(None, "model"), jax.P("data"), jax.P("data", "model")
    operands = [
        jax.device_put(x, NamedSharding(mesh, spec))
        for x, spec in zip((W, X, G), specs, strict=True)
    ]
    with jax.set_mesh(mesh):
        results = jax.jit(three_products, static_argnums=0)(
            jaxq.with_recipe(linear, "mxfp8"), *operands
        )
    assert_close(results, products(*ACCOUNTS["mxfp8"]()), 1e-4)


def test_a_key_that_is_an_argument_on_an_explicit_mesh():
    @jax.jit
    def step(w, x, g, key):
        return three_products(jaxq.with_recipe(linear, "int8", key=key), w, x, g)

    with jax.set_mesh(jax.make_mesh((2,), ("data",), (AxisType.Explicit,))):
        results = step(W, *jax.device_put((X, G), jax.P("data")), jax.random.key(0))
    assert_close(results, (X @ W, G @ W.T, X.T @ G), 0.05)


@pytest.mark.thorough
def test_an_optax_loop_with_a_layer_kept_in_floats():
    model, x = nn.Sequential([nn.Dense(32), nn.gelu, nn.Dense(4)]), X[:64, :32]
    params, optimizer = jax.jit(model.init)(KEY, x), optax.adam(1e-2)

    @jax.jit
    def step(params, state):
        apply = jaxq.with_recipe(model.apply, "fp8", exclude="*/layers_2/*")
        loss, grads = jax.value_and_grad(lambda p: ((apply(p, x) - x[:, :4]) ** 2).mean())(params)
        updates, state = optimizer.update(grads, state)
        return optax.apply_updates(params, updates), state, loss

    first = jaxq.with_recipe(lambda p, x: nn.Dense(32).apply({"params": p}, x), "fp8")
    hidden = nn.gelu(jax.jit(first)(params["params"]["layers_0"], x))
    expected = nn.Dense(4).apply({"params": params["params"]["layers_2"]}, hidden)
    state, losses = optimizer.init(params), []
    for _ in range(60):
        params, state, loss = step(params, state)
        losses.append(float(loss))
    assert losses[0] == pytest.approx(float(((expected - x[:, :4]) ** 2).mean()), rel=1e-4)
    assert losses[-1] < losses[0] / 10


def test_an_nnx_module(nnx):
    layer = nnx.Linear(128, 160, kernel_init=lambda *_: jnp.asarray(W), rngs=nnx.Rngs(0))
    grads = nnx.jit(nnx.grad(lambda m: (jaxq.with_recipe(m, "mxfp8")(X) * G).sum()))(layer)
    assert_close(grads.kernel[...], products(*ACCOUNTS["mxfp8"]())[2], 1e-4)
    assert_close(grads.bias[...], G.sum(0))


class Layer(nn.Module):
    width: int
    dtype: str

    @nn.compact
    def __call__(self, x, _):
        x = nn.Conv(self.width, 2, dtype=self.dtype, use_bias=False)(x)
        x += nn.MultiHeadDotProductAttention(2, dtype=self.dtype)(x)
        fused = self.param("embedding", nn.initializers.normal(0.1), (self.width, 2 * self.width))
        return sum(x @ w.astype(x.dtype) for w in jnp.split(fused, 2, 1)), None


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("weights", "inputs", "width", "dtype"),
    sampled(
        [
            ("int4-g32-h8", "mxfp8", 48, "float32"),
            ("int4-g32", None, 96, "bfloat16"),
            ("nvfp4", "nvfp4", 48, "float32"),
            ("fp8-tensor", "fp8-tensor", 32, "float32"),
            ("int3-g16x16-asym", "int4-g32", 96, "float32"),
            ("mxfp4", None, 48, "float16"),
        ],
        6,
    ),
)
def test_what_is_trained_is_what_is_served(weights, inputs, width, dtype):
    stack = nn.scan(Layer, {"params": 0}, split_rngs={"params": True}, length=2)
    model, x = stack(width, dtype), normal(2, 4, width).astype(dtype)

    def apply(params, x):
        return model.apply(params, x, None)[0]

    params = jax.jit(model.init)(KEY, x, None)
    q = jaxq.quantize_tree(params, weights, trace=lambda p: apply(p, x))
    trained = jaxq.with_recipe(apply, jaxq.Recipe(forward_weight=weights, forward_input=inputs))
    y, back = jax.jit(lambda p: jax.vjp(lambda p: trained(p, x), p))(params)
    served = jax.jit(jaxq.with_qarrays(apply, activations=inputs))(q, x)
    assert_close(y, served, 1e-4 if dtype == "float32" else 1e-2)
    (ours,), (exact,) = (
        jax.jit(back)(y),
        jax.jit(lambda p: jax.vjp(lambda p: apply(p, x), p)[1](y))(params),
    )
    assert sqnr_db(*(g["params"]["embedding"] for g in (exact, ours))) > 3


@pytest.mark.parametrize("format", sampled(["int4-g32-h16", "fp8-tensor"]))
def test_experts_are_trained_as_they_are_served(format):
    def experts(params, x):
        return jax.lax.ragged_dot(x, params["kernel"], np.int32([50, 0, 100]))

    params = {"kernel": np.stack([W, 3 * W, W[::-1] / 5])}
    recipe = jaxq.Recipe(forward_weight=format, forward_input="fp8-tensor")
    q = jaxq.quantize_tree(params, jaxq.Rule("*", format, axis=1))
    served = jax.jit(jaxq.with_qarrays(experts, activations="fp8-tensor"))(q, X[:150])
    assert_close(jax.jit(jaxq.with_recipe(experts, recipe))(params, X[:150]), served)


def test_a_frozen_weights_activations_and_gradients_are_rounded():
    q, recipe = (
        jaxq.quantize(W, "int4", axis=0),
        jaxq.Recipe(forward_input="int8", dgrad_gradient="int8"),
    )
    y, back = jax.vjp(jax.jit(lambda x: jaxq.with_recipe(linear, recipe)({"kernel": q}, x)), X)
    assert_close((y, *back(G)), (int8(X, 1, ALL) @ floats(q), int8(G, 1, ALL) @ floats(q).T), 1e-4)


def test_a_rotated_float16_weight_that_is_used_both_ways():
    """Its rotation can move onto the inputs of only the first product."""

    def tied(params, x):
        return linear(params, x) @ params["kernel"].T

    operands = {"w": W[:32, :16] / 8, "x": X[:8, :32], "g": G[:8, :32]}
    halves = {name: x.astype("float16") for name, x in operands.items()}
    *_, dw = run(jaxq.Recipe(forward_weight="int8-h16"), tied, **halves)
    assert sqnr_db(jax.jit(lambda: three_products(tied, **operands))()[2], dw) > 30


def test_one_array_at_two_leaves_is_two_weights():
    w, recipe = jnp.asarray(W), jaxq.Recipe(forward_weight="int8")
    both = jaxq.with_recipe(lambda p, w: (X @ p["a"], X @ p["b"], X @ w), recipe, exclude="b")
    assert_close(both({"a": w, "b": w}, w), (X @ int8(W, ALL, 1), X @ W, X @ W))


def test_what_cannot_be_narrow_is_named():
    conv, x = nn.Conv(4, (3,)), normal(2, 8, 4)
    with pytest.warns(UserWarning, match="multiplies in floats where 'params/kernel' is in a conv"):
        jax.eval_shape(jaxq.with_recipe(conv.apply, "fp8"), jax.eval_shape(conv.init, KEY, x), x)
    with (
        pytest.warns(UserWarning, match="'kernel' is changed by mul"),
        pytest.raises(ValueError, match="would do nothing"),
    ):
        jaxq.with_recipe(lambda p: X @ (2 * p["kernel"]), "fp8")({"kernel": W})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jaxq.with_recipe(linear, "fp7"), "choose from fp8, "),
        (lambda: jaxq.with_recipe(linear, "nvfp4"), "pass a new key="),
        (lambda: jaxq.Recipe(wgrad_input="nvfp4-h16"), "the same -hN"),
        (lambda: jaxq.Recipe(forward_input="lut4"), "learn a table"),
        (lambda: jaxq.Recipe(forward_input=jaxq.Rule("a/*", "fp8")), "exclude="),
        (lambda: jaxq.with_recipe(linear, "fp8", exclude="head")({"kernel": W}, X), "'head'"),
        (
            lambda: jaxq.with_recipe(lambda p: three_products(linear, p["kernel"]), "fp8")(
                {"kernel": W}
            ),
            "grad outside",
        ),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call()
