"""Mixtures of experts that use `ragged_dot`."""

import json

import flax.linen as nn
import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from jax import lax
from support import (
    assert_close,
    assert_stays_packed,
    floats,
    kernels_of,
    normal,
    sampled,
    temporary_bytes,
)

import jaxq
from jaxq._kernels.native import library

pytestmark = pytest.mark.unoptimized

X, W, SIZES = jnp.asarray(normal(40, 64)), normal(5, 64, 32, seed=1), jnp.array([9, 0, 26, 1, 3])
RAGGED = jaxq.with_qarrays(lax.ragged_dot)


def experts(params, x, sizes=SIZES):
    return lax.ragged_dot(x, params["up"], sizes)


@pytest.mark.parametrize("rows", sampled([2, 7, 40]))
@pytest.mark.parametrize("format", sampled(["mxfp4", "uint3-g24-asym", "nvfp4-h16", "lut4"], 4))
def test_any_routing(format, rows):
    q, run, rng = jaxq.quantize(W, format, axis=1), jax.jit(RAGGED), np.random.default_rng(rows)
    routings = [np.bincount(rng.integers(0, 5, rows), minlength=5) for _ in range(8)]
    routings += [
        rows * np.eye(5)[4],
        np.zeros(5),
        np.eye(5)[1],
        np.full(5, rows),
    ]  # too few, or many
    for sizes in np.array(routings, np.int32):
        assert_close(run(X[:rows], q, sizes), lax.ragged_dot(X[:rows], floats(q), sizes))
    assert_stays_packed(RAGGED, X[:rows], q, sizes)


def test_an_expert_without_tokens_is_not_read():
    q = jaxq.quantize(np.where(SIZES[:, None, None] > 0, W, np.nan), "mxfp4", axis=1)
    assert_close(jax.jit(RAGGED)(X, q, SIZES), lax.ragged_dot(X, jnp.nan_to_num(floats(q)), SIZES))
    assert np.isfinite(jax.jit(jax.grad(lambda x: RAGGED(x, q, SIZES).sum()))(X)).all()


@pytest.mark.parametrize(
    ("implementation", "layers", "rows", "most"),
    sampled([("native", 2, 2, 0.1), ("native", 2, 64, 2), ("xla", 1, 2, 5), ("xla", 1, 64, 16)]),
)
@pytest.mark.optimized
def test_few_experts_are_copied_and_natively_none(implementation, layers, rows, most):
    if implementation == "native" and library().missing:
        pytest.skip(library().missing)
    like = jax.ShapeDtypeStruct((layers, 64, 2048, 1024), "float32")
    stack = jax.eval_shape(lambda w: jaxq.quantize(w, "mxfp4", axis=2), like)

    def model(x, stack, sizes):
        return lax.map(lambda w: lax.ragged_dot(x, w, sizes), stack)

    run = jaxq.with_qarrays(model, implementation=implementation)
    used = temporary_bytes(run, jnp.ones((rows, 2048)), stack, jnp.ones(64, "int32"))
    assert used < most * stack.nbytes / (64 * layers)


# Shapes of the rows, weight and sizes; contracted and batch axes; ragged and group axes.
GENERAL = [
    ((40, 64), (32, 5, 64), (5,), (((1,), (2,)), ((), ())), 0, [1]),
    ((2, 20, 3, 32), (5, 2, 32, 8), (2, 5), (((3,), (2,)), ((0,), (1,))), 1, [0]),
    ((8, 2, 8, 20), (5, 8, 8, 4, 2), (2, 5), (((2, 0), (1, 2)), ((), ())), 3, [0]),
    ((6, 3, 32), (6, 32, 8), (5,), (((2,), (1,)), ((0,), (0,))), 0, []),
]


@pytest.mark.parametrize(("x", "w", "sizes", "axes", "ragged", "group"), sampled(GENERAL))
def test_other_dimension_numbers(x, w, sizes, axes, ragged, group):
    sizes = np.random.default_rng(0).integers(0, 5, sizes, np.int32)
    numbers = lax.RaggedDotDimensionNumbers(axes, [ragged], group)
    x, q = normal(*x), jaxq.quantize(normal(*w, seed=1), "int4-g8", axis=axes[0][1])

    def product(x, w):
        return lax.ragged_dot_general(x, w, sizes, numbers)

    assert_close(jax.jit(jaxq.with_qarrays(product))(x, q), product(x, floats(q)))
    assert_stays_packed(jaxq.with_qarrays(product), x, q)


@pytest.mark.parametrize("rows", sampled([40, 3]))
@pytest.mark.parametrize("inside", [False, True])
def test_gradients(inside, rows):
    q = jaxq.quantize(W, "int4-g32", axis=1)

    def gradient(product):
        return jax.grad(lambda x, w: jnp.sin(product(x, w, SIZES) / 8).sum())

    run = jaxq.with_qarrays(gradient(lax.ragged_dot)) if inside else gradient(RAGGED)
    assert_close(jax.jit(run)(X[:rows], q), gradient(lax.ragged_dot)(X[:rows], floats(q)))


def test_gradients_of_scales():
    def loss(product):
        return jax.grad(lambda q: (product(X, q, SIZES) ** 2).sum(), allow_int=True)

    q = jaxq.quantize(W, "int4-g32", axis=1)
    expected = loss(lambda x, q, sizes: lax.ragged_dot(x, jaxq.dequantize(q), sizes))(q)
    assert_close(jax.jit(loss(RAGGED))(q).scale, expected.scale)


@pytest.mark.parametrize(("activations", "format"), [("int8", "int4-g32"), ("mxfp8", "mxfp4")])
def test_activations(activations, format):
    q, run = (
        {"up": jaxq.quantize(W, format, axis=1)},
        jaxq.with_qarrays(experts, activations=activations),
    )
    assert_close(
        jax.jit(run)(q, X),
        experts(
            jaxq.dequantize(q),
            jaxq.fake_quantize(X, activations, scaling="rceil" if "mx" in activations else None),
        ),
    )
    narrow = jaxq.with_qarrays(experts, activations=activations, implementation="xla")
    assert kernels_of(narrow, q, X) < {"narrow_dot", "scaled_dot"}


def test_pallas():
    q = {"up": jaxq.quantize(W, "mxfp4", axis=1)}
    run = jaxq.with_qarrays(experts, implementation="pallas")
    assert_close(jax.jit(run)(q, X[:3]), experts(jaxq.dequantize(q), X[:3]))
    assert kernels_of(run, q, X) == {"fused_matmul"}


@pytest.mark.thorough
def test_each_expert_is_calibrated_on_its_own_rows_and_an_idle_one_is_named():
    x = (
        X.cumsum(1)
        * jnp.repeat(jnp.array([1, 0, 100, 1, 1]), SIZES, total_repeat_length=40)[:, None]
    )
    params = {"up": W}
    calibration = jaxq.calibrate(experts, params, [x], progress=False)
    seen = calibration["up"]
    assert seen.count.tolist() == SIZES.tolist()
    for rows, hessian in zip(
        np.split(x[:39], SIZES.cumsum()[:-1]), seen.second_moments, strict=True
    ):
        assert_close(hessian, rows.T @ rows / max(len(rows), 1))

    def errors(q, **options):
        y = jax.jit(jaxq.with_qarrays(experts, **options))(q, x)
        return np.linalg.norm(y - experts(params, x), axis=1)[:39] / np.linalg.norm(y, axis=1)[:39]

    with pytest.warns(match=r"without GPTQ there: 'up' at \[1\]$"):
        gptq = jaxq.quantize_tree(params, "int4", method="gptq", calibration=calibration)
    with pytest.warns(match=r"without GPTQ there: 'up' at \[1\]$"):
        fitted = jaxq.fit(experts, params, "int4", [x], progress=False)
    plain = jaxq.quantize_tree(params, jaxq.Rule("*", "int4", axis=1, scaling="mse"))
    assert max(errors(gptq).mean(), errors(fitted).mean()) < 0.5 * errors(plain).mean()
    assert_close(floats(gptq["up"])[1], floats(plain["up"])[1])
    q, static = (
        {"up": jaxq.quantize(W, "int8", axis=1)},
        {"activations": "int8", "calibration": calibration},
    )
    with pytest.warns(match=r"widest range.*'up' at \[1\]$"):
        assert errors(q, **static).max() < 0.05
        idle = jax.jit(jaxq.with_qarrays(experts, **static))(
            q, x[9:35], jnp.array([0, 26, 0, 0, 0])
        )
    assert np.linalg.norm(idle - x[9:35] @ W[1]) < 0.05 * np.linalg.norm(idle)


@pytest.mark.parametrize("kind", sampled(["Explicit", "Auto", "Manual"], 3))
def test_on_a_mesh(kind):
    types = (jax.sharding.AxisType["Auto" if kind == "Manual" else kind],)
    mesh, columns = jax.make_mesh((2,), ("m",), types), jax.P(None, None, "m")

    def model(params, x):
        if kind != "Manual":
            out = {"out_sharding": jax.P(None, "m")} if kind == "Explicit" else {}
            return lax.ragged_dot(x, params["up"], SIZES, **out)
        return jax.shard_map(
            experts, in_specs=(columns, jax.P()), out_specs=jax.P(None, "m"), check_vma=False
        )(params, x)

    expected = experts({"up": floats(jaxq.quantize(W, "mxfp4", axis=1))}, X)
    with jax.set_mesh(mesh):
        params = {"up": jax.device_put(W, columns)}
        q = {"up": jaxq.quantize(params["up"], "mxfp4", axis=1)}
        assert_close(jax.jit(jaxq.with_qarrays(model))(q, X), expected)
        seen = jaxq.calibrate(model, params, [X], progress=False)["up"]
    assert seen.count.tolist() == SIZES.tolist()


class Mixture(nn.Module):
    """As in gpt-oss: gates and values alternate, and each token takes its two best experts."""

    @nn.compact
    def __call__(self, x):
        up = self.param("gate_up_proj", nn.initializers.zeros, (8, 64, 64))
        down = self.param("down_proj", nn.initializers.zeros, (8, 32, 64))
        scores, chosen = lax.top_k(nn.Dense(8, name="router")(x), 2)
        order, sizes = jnp.argsort(chosen.ravel()), jnp.bincount(chosen.ravel(), length=8)
        hidden = lax.ragged_dot(x[order // 2], up, sizes)
        gate, value = hidden[:, ::2].clip(max=7), hidden[:, 1::2].clip(-7, 7)
        y = lax.ragged_dot(gate * nn.sigmoid(1.702 * gate) * (value + 1), down, sizes)
        return jnp.einsum(
            "tk,tkd->td", nn.softmax(scores), y[jnp.argsort(order)].reshape(-1, 2, 64)
        )


def test_the_gpt_oss_layout_runs_packed(tmp_path):
    rng, tensors, reference = np.random.default_rng(0), {}, {}
    for name, inputs in (("gate_up_proj", 64), ("down_proj", 32)):
        blocks = tensors[f"{name}_blocks"] = rng.integers(
            0, 256, (8, 64, inputs // 32, 16), np.uint8
        )
        scales = tensors[f"{name}_scales"] = rng.integers(121, 125, blocks.shape[:3], np.uint8)
        values = np.stack([blocks & 15, blocks >> 4], -1).view(ml_dtypes.float4_e2m1fn)
        values = values.astype("f4") * 2 ** (scales[..., None, None] - np.float32(127))
        reference[name] = values.reshape(8, 64, inputs).swapaxes(1, 2)
    safetensors.numpy.save_file(tensors, tmp_path / "model.safetensors")
    config = {"quantization_config": {"quant_method": "mxfp4"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    router = {"router": {"kernel": normal(64, 8), "bias": normal(8)}}
    variables, run = {"params": jaxq.load(tmp_path) | router}, jaxq.with_qarrays(Mixture().apply)
    variables = jaxq.rearrange(lambda tree: jax.tree.map(lambda x: x.astype("f4"), tree))(variables)
    assert_close(
        jax.jit(run)(variables, X),
        jax.jit(Mixture().apply)({"params": reference | router}, X),
        1e-4,
    )
    assert_stays_packed(run, variables, X)
