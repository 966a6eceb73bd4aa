"""Every result is compared, bit for bit, with what the same converter makes of floats."""

import gc

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checkpoint_support import PUBLISHED
from converters import Converter, checked, layouts, nbytes, shapes, weight
from jax.sharding import AxisType, NamedSharding
from support import (
    assert_close,
    assert_same_bits,
    assert_stays_packed,
    floats,
    is_qarray,
    normal,
    sampled,
)

import jaxq
from jaxq import QArray, rearrange

pytestmark = pytest.mark.unoptimized

HEADS, SIZE, WIDTH = 4, 32, 128
ROTARY = np.arange(WIDTH).reshape(HEADS, SIZE // 2, 2).swapaxes(1, 2).ravel()


def attention(format, layers=2):
    """Query, key and value have one input, and so one act-order."""
    return {
        f"layers.{i}.{name}.weight": weight(format, 4 * i + j, order=2 * i + (name == "o"))
        for i in range(layers)
        for j, name in enumerate("qkvo")
    }


def to_flax(tensors):
    def layer(i):
        q, k, v, o = (tensors[f"layers.{i}.{name}.weight"] for name in "qkvo")
        k = k.reshape(HEADS, SIZE // 2, 2, -1).swapaxes(1, 2).reshape(WIDTH, -1)
        qkv = jnp.concatenate([q[ROTARY], k, v]).T.reshape(WIDTH, 3 * HEADS, SIZE)
        return {"qkv": qkv, "out": o.T.reshape(HEADS, SIZE, WIDTH)}

    return jax.tree.map(lambda *x: jnp.stack(x), *map(layer, range(len(tensors) // 4)))


def to_published(params):
    tensors = {}
    for i, (qkv, out) in enumerate(zip(params["qkv"], params["out"], strict=True)):
        q, k, v = jnp.split(qkv.reshape(WIDTH, -1).T, 3)
        q, k = q[np.argsort(ROTARY)], jnp.take(k, jnp.argsort(ROTARY), 0)
        each = zip("qkvo", (q, k, v, out.reshape(WIDTH, WIDTH).T), strict=True)
        tensors |= {f"layers.{i}.{name}.weight": w for name, w in each}
    return tensors


def apply(params, x):
    def step(x, layer):
        q, k, v = jnp.split(jnp.einsum("tw,whd->thd", x, layer["qkv"]), 3, 1)
        mixed = jnp.tanh(q / 99) * jnp.tanh(k / 99) + jnp.tanh(v / 99)
        return x + jnp.einsum("thd,hdw->tw", mixed, layer["out"]) / 99, None

    return jax.lax.scan(step, x, params)[0]


ROUND_TRIPS = [
    *("act-order", "int4-g32-asym", "int8", "mxfp4", "fp8-tensor", "fp8-g64x64", "offset"),
    *("nvfp4", "int3-g64", "uint4-g128-f16", "int4", "nf4-g64", "int4-tensor", "mxfp6"),
]


@pytest.mark.parametrize("format", sampled(ROUND_TRIPS, 14))
def test_there_and_back_gives_the_same_leaves(format):
    tensors = attention(format)
    params = checked(to_flax, tensors)
    assert nbytes(params) < 1.07 * nbytes(tensors)
    assert_same_bits(rearrange(to_published)(params), tensors)
    assert layouts(rearrange(to_flax)(shapes(tensors))) == layouts(params)


@pytest.mark.parametrize("format", sampled(["act-order", "nvfp4", "fp8-tensor", "offset"], 4))
def test_the_result_runs_packed_under_scan(format):
    params, x = rearrange(to_flax)(attention(format)), normal(2, WIDTH)
    assert_close(jax.jit(jaxq.with_qarrays(apply))(params, x), apply(jaxq.dequantize(params), x))
    assert_stays_packed(jaxq.with_qarrays(apply), params, x)


def test_renaming_copies_nothing_and_other_leaves_pass():
    def convert(tensors, scale):
        w, bias = tensors.pop("fc.weight"), tensors.pop("fc.bias")
        return {"embedding": w, "bias": bias[::-1], "scaled": w * scale, **tensors}

    w, bias = weight("int4"), normal(8)
    result = rearrange(convert)({"fc.weight": w, "fc.bias": bias, "step": 3}, scale=2)
    assert result["embedding"] is w
    assert_same_bits(
        result, {"embedding": w, "bias": bias[::-1], "scaled": floats(w) * 2, "step": 3}
    )


# Formats to stack, and the narrowest that holds them all.
MIXTURES = [
    (("int4-g32", "int8"), "int8-g32"),
    (("mxfp4", "mxfp8"), "mxfp8"),
    (("int4-g32-asym", "int3-g64"), "int4-g32-asym"),
    (("int4-g32-bf16", "int4-g64-f16"), "int4-g32"),
    (("act-order", "int4-g32"), "uint4-g32-asym"),
    (("offset", "uint4-g32-asym-f16"), "uint4-g32-asym-f16"),
    (("nvfp4", "mxfp4"), "fp4-g16"),
    (("mxint8", "int4-g32"), "int8-g32"),
    (("uint4-g32", "int4-g32"), "int4-g32"),
    (("fp8-tensor", "int4"), "fp8"),
]


@pytest.mark.parametrize(("formats", "widest"), sampled(MIXTURES, 10))
@pytest.mark.optimized
def test_layers_of_mixed_formats_stack_for_scan(formats, widest):
    def scanned(stack, x):
        return jax.lax.map(lambda kernel: x @ kernel, stack)

    layers, x = [weight(format, i) for i, format in enumerate(formats)], normal(2, WIDTH)
    stack = checked(lambda layers: jnp.stack([w.T for w in layers]), layers)
    assert stack.format == jaxq.Format.parse(widest)
    assert_close(jaxq.with_qarrays(scanned)(stack, x), x @ floats(stack))
    assert_same_bits(
        jaxq.dequantize(rearrange(lambda s: list(s.mT))(stack)), jaxq.dequantize(layers)
    )


@pytest.mark.parametrize("format", sampled(["nvfp4", "fp8-tensor", "act-order", "int3-g16"], 4))
def test_grouped_query_attention_fuses_and_splits(format):
    pieces = [weight(format, i, (rows, 64)) for i, rows in enumerate([64, 16, 16])]
    fused = checked(jnp.concatenate, pieces)
    assert_close(fused @ normal(64, 2), floats(fused) @ normal(64, 2))
    assert_same_bits(checked(lambda w: jnp.split(w, [64, 80]), fused), pieces)


@pytest.mark.parametrize("format", sampled(["int4-g32", "mxfp4", "act-order"], 3))
def test_permuting_inputs_scatters_blocks_rather_than_cut_them(format):
    w, columns = weight(format), np.random.default_rng(0).permutation(WIDTH)
    moved = checked(lambda w: w[:, columns], w)
    assert moved.nbytes <= w.nbytes + 4 * WIDTH
    assert_close(moved @ normal(WIDTH, 2), floats(moved) @ normal(WIDTH, 2))


@pytest.mark.parametrize("format", sampled(["mxfp4", "int4-g32", "int8", "offset"], 4))
@pytest.mark.optimized
def test_a_cast_keeps_its_rounding_in_every_use(format):
    w = jaxq.quantize(normal(WIDTH, WIDTH), format) if format != "offset" else weight(format)
    w = checked(lambda w: w.astype("bfloat16").astype("float32"), w)
    exact, x = floats(w), np.eye(WIDTH, dtype=np.float32)[:4]
    np.testing.assert_array_equal(jaxq.with_qarrays(lambda w: w[jnp.arange(3)])(w), exact[:3])
    for implementation in (None, "xla"):
        assert_close(jaxq.matmul(x, w.T, implementation=implementation), exact.T[:4], 1e-7)
    assert_close(jax.jit(jaxq.with_qarrays(lambda w: x @ w.T))(w), exact.T[:4], 1e-7)
    exported = jax.export.export(jax.jit(jaxq.dequantize))(w)
    assert_same_bits(jax.export.deserialize(exported.serialize()).call(w), exact)


@pytest.mark.parametrize("name", sampled(["gptq-int4-actorder-asym", "awq-gemm", "mlx-affine"], 3))
def test_a_published_checkpoint_runs_in_linen(name):
    tensors = jaxq.load(PUBLISHED / name)
    key, w = next((k, w) for k, w in tensors.items() if is_qarray(w) and w.ndim == 2)
    model = nn.DenseGeneral(len(floats(w)), axis=(-2, -1), use_bias=False)
    x = normal(3, 2, w.shape[1] // 2)

    def convert(tensors):
        return {"params": {"kernel": tensors[key].T.reshape(*x.shape[1:], -1)}}

    y = jaxq.with_qarrays(model.apply)(checked(convert, tensors), x)
    assert_close(floats(y), x.reshape(3, -1) @ floats(w).T, 1e-2 if w.dtype.itemsize == 2 else 2e-5)


def test_into_an_nnx_module(nnx):
    def fill(layer, w):
        layer.kernel[...] = w.T
        return layer

    w, x = weight("int4-g32"), normal(2, WIDTH)
    layer = rearrange(fill)(nnx.Linear(WIDTH, WIDTH, rngs=nnx.Rngs(0)), w)
    assert_same_bits(layer.kernel.get_value(), w.T)
    assert_close(jaxq.with_qarrays(lambda layer: layer(x))(layer), x @ floats(w).T)


def test_it_holds_the_intermediates_of_one_weight_at_a_time(monkeypatch):
    def convert(tensors):  # step by step, each over all the weights
        for move in (jnp.transpose, jnp.flipud, jnp.fliplr, jnp.transpose):
            tensors = list(map(move, tensors))
        return tensors

    def live_bytes():
        return sum(x.nbytes for x in jax.live_arrays())

    def spy(q, *axes):
        peaks.append(live_bytes())
        return transpose(q, *axes)

    tensors, peaks, transpose = [weight("int8", i) for i in range(8)], [], QArray.transpose
    monkeypatch.setattr(QArray, "transpose", spy)
    gc.collect()
    before = live_bytes()
    result = rearrange(convert)(tensors)
    assert peaks[1] - before < 2 * tensors[0].nbytes  # the first is whole before the second starts
    assert max(peaks) - before < nbytes(result) + 2 * tensors[0].nbytes


@pytest.mark.parametrize("kind", sampled([AxisType.Auto, AxisType.Explicit]), ids=str)
def test_shardings_follow_their_axes(kind):
    def convert(layers):
        return jnp.stack([w.T.reshape(WIDTH, HEADS, SIZE) for w in layers])

    mesh = jax.make_mesh((2, 4), ("data", "model"), (kind, kind), devices=jax.devices("cpu"))
    layers = [weight("int4-g32-asym"), weight("int8-g32")]
    sharded = jax.device_put(layers, NamedSharding(mesh, jax.P("model", "data")))
    abstract = jax.tree.map(lambda x: shapes(x).update(sharding=x.sharding), sharded)
    result, planned = rearrange(convert)(sharded), rearrange(convert)(abstract)
    assert_same_bits(result, checked(convert, layers))
    assert layouts(planned) == layouts(result)
    wanted = NamedSharding(mesh, jax.P(None, "data", "model"))
    assert all(x.sharding.is_equivalent_to(wanted, 4) for x in jax.tree.leaves([result, planned]))


@pytest.mark.thorough
def test_a_converter_may_place_its_results():
    mesh = jax.make_mesh((4,), ("model",), (AxisType.Auto,), devices=jax.devices("cpu")[:4])
    columns = NamedSharding(mesh, jax.P(None, "model"))
    result = checked(lambda w: jax.device_put(w.T, columns), weight("int4-g32-asym"))
    assert all(x.sharding.is_equivalent_to(columns, 2) for x in jax.tree.leaves(result))


@pytest.mark.thorough
def test_under_jit_it_gives_the_same_leaves():
    tensors = attention("act-order")
    assert_same_bits(jax.jit(rearrange(to_flax))(tensors), rearrange(to_flax)(tensors))


def join(t):
    return jnp.concatenate([t["a"], t["b"]])


def write_into_zeros(t):
    return jnp.zeros((2, WIDTH, WIDTH)).at[0].set(t["a"])


@pytest.mark.parametrize(
    ("a", "b", "convert", "message"),
    [
        ("nf4-g64", "int4", join, "'a'.*'b'.*concatenate: no element type holds.*int4 and nf4"),
        ("act-order", "act-order", join, "'a'.*'b'.*act-order permutations"),
        ("int4", "int4", lambda t: join(t | {"b": normal(1, WIDTH)}), "'a'.*concatenate.*floats"),
        ("int4", "int4", lambda t: join(t | {"b": t["b"].astype("f2")}), "different dtypes"),
        ("int4", "int4", lambda t: jnp.pad(t["b"], 1), "'b' quantized through pad"),
        ("int4", "int4", write_into_zeros, "'a' quantized through (scatter|dynamic_update)"),
    ],
)
def test_what_cannot_stay_packed_is_named(a, b, convert, message):
    with pytest.raises(ValueError, match=message):
        rearrange(convert)({"a": weight(a), "b": weight(b, order=1)})


def test_misuse_is_named():
    with pytest.raises(TypeError, match=r"jnp\.stack for np\.stack"):
        rearrange(lambda w: np.stack([w, w]))(weight("int4"))
    with pytest.raises(TypeError, match="needs a function"):
        rearrange({"w": weight("int4")})


def test_blocks_that_are_cut_to_nothing_are_warned_of():
    tensors = shapes({"w": weight("int4-g32", shape=(512, 512))})
    with pytest.warns(UserWarning, match=r"'w' \(36 bits after slice\)"):
        rearrange(lambda t: t["w"][:, 1:])(tensors)


INDICES = [
    *(3, np.s_[:, 32:], np.s_[::-1], np.array([4, 1, 4]), np.s_[..., None], np.s_[1:7:2, 5:41]),
    *(np.s_[-1, -1], np.s_[:, 7], np.s_[2:2], np.arange(8) % 3 == 0, np.s_[[1, 2], [3, 40]]),
]


@pytest.mark.parametrize("format", sampled(["int4-g32-bf16", "act-order", "nvfp4", "int3-g16"], 4))
def test_indexing_and_reshape(format):
    q = weight(format, shape=(8, 64))
    indices = INDICES if format != "int4-g32-bf16" else INDICES[:4]
    for index in indices:
        assert_same_bits(jaxq.dequantize(q[index]), np.asarray(q)[index])
    for shape in [(2, 4, 2, 32), (-1,), (32, 16)]:
        assert_same_bits(jaxq.dequantize(q.reshape(shape)), np.asarray(q).reshape(shape))
    assert_same_bits(q.reshape(2, 4, 2, 32).reshape(8, 64), q)
    rows = jnp.array([[7, 0], [-1, 2]])
    assert_same_bits(jaxq.dequantize(jax.jit(lambda q, i: q[i])(q, rows)), np.asarray(q)[rows])
    assert layouts(shapes(q)[2:, 32:]) == layouts(q[2:, 32:])


def test_bad_indices_and_shapes_raise_as_for_an_array():
    q = weight("int4")
    with pytest.raises(IndexError, match="Too many indices"):
        q[0, 0, 0]
    with pytest.raises(TypeError, match="cannot reshape"):
        q.reshape(3, -1)
    with pytest.raises(TypeError, match="not iterable"):
        list(q)


@pytest.mark.filterwarnings("ignore:the blocks of")
@pytest.mark.parametrize("seed", sampled(range(24), 12))
def test_random_converters(seed):
    convert = Converter(seed)
    try:
        result = jax.jit(rearrange(convert))(convert.weights)
    except ValueError as error:
        assert len(set(convert.formats)) > 1, convert
        assert "no element type holds" in str(error), convert
        return
    assert is_qarray(result)
    assert_same_bits(jaxq.dequantize(result), convert(jaxq.dequantize(convert.weights)))
