import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import VARIED, assert_close, assert_same_bits, floats, normal, sampled, spread

import jaxq
from jaxq import QArray


@pytest.mark.parametrize("format", sampled(VARIED[::-1], 15))
def test_from_parts_changes_no_number(format):
    def rebuild(q):
        options = {"zero_point": q.zero_point, "tensor_scale": q.tensor_scale}
        return QArray.from_parts(q.values, q.scale, q.format, axis=1, **options)

    q = jaxq.quantize(normal(2, 70, 9), format, axis=1)
    for again in (rebuild(q), jax.jit(rebuild)(q)):
        assert_same_bits((again.values, again.scale), (q.values, q.scale))
        np.testing.assert_array_equal(again, q)


def test_from_parts_with_an_offset_and_any_block():
    values, scale, offset = np.arange(12).reshape(2, 6), normal(1, 2), normal(1, 2, seed=1)
    q = QArray.from_parts(values, scale, "uint4-g4-asym", block_shape=(2, 4), offset=offset)
    columns = np.arange(6) // 4
    np.testing.assert_array_equal(q, floats(values) * scale[:, columns] + offset[:, columns])


@pytest.mark.parametrize(
    ("values", "scale", "format", "message"),
    [
        ([8], 1, "int4", "int4 cannot hold the value 8"),
        ([2.5], 1, "fp4", "cannot hold the value 2.5"),
        ([1], 3, "mxfp4", "float8_e8m0fnu cannot hold the scale 3"),
        ([1], [1, 1], "int4", "shaped like the grid"),
        ([1], 1, "int4-asym", "pass zero_point or offset"),
        ([1], 1, "nvfp4", "needs a tensor_scale"),
    ],
)
@pytest.mark.unoptimized
def test_from_parts_validates(values, scale, format, message):
    with pytest.raises(ValueError, match=message):
        QArray.from_parts(np.array(values), np.array(scale), format)


@pytest.mark.parametrize("format", sampled(["int3-g16-asym", "int8", "nvfp4"], 3))
@pytest.mark.unoptimized
def test_transpose_keeps_values_and_size(format):
    q = jaxq.quantize(normal(3, 37, 5), format, axis=1)
    for actual, axes in [(q.T, None), (q.transpose(1, -1, 0), (1, 2, 0))]:
        np.testing.assert_array_equal(actual, np.asarray(q).transpose(axes))
        assert actual.nbytes == q.nbytes
    with pytest.raises(ValueError, match="not a permutation"):
        q.transpose(0, 0, 1)


def test_abstract_leaves():
    q = jax.eval_shape(lambda x: jaxq.quantize(x, "mxfp4"), normal(4, 64))
    assert (q.shape, q.nbytes) == ((4, 64), 136)
    assert (q.values.dtype, q.scale.dtype) == (jnp.float4_e2m1fn, jnp.float8_e8m0fnu)
    assert "mxfp4" in repr(jax.tree.map(lambda _: object(), q))


def test_pickles():
    q = jaxq.quantize(normal(4, 64), "nvfp4")
    assert_same_bits(pickle.loads(pickle.dumps(q)), q)


@pytest.mark.unoptimized
def test_misuse_is_named():
    q = jaxq.quantize(normal(64, 64), "mxfp4", axis=0)
    with pytest.raises(ValueError, match="leading axes that no block spans"):
        jax.vmap(jaxq.dequantize, in_axes=1)(q)
    with pytest.raises(TypeError, match="Mask QArrays out whole"):
        jaxq.dequantize(jax.tree.map(lambda x: x.astype("bfloat16"), q))
    with pytest.raises(TypeError, match="with_qarrays"):
        jax.jit(jnp.asarray)(q)


def scattered():
    """Act-order parts, the QArray that they make, and the weight that they mean."""
    rng = np.random.default_rng(0)
    groups = rng.permutation(np.arange(72) // 16)
    values, zero = rng.integers(0, 16, (6, 72)), rng.integers(0, 16, (6, 5))
    scale = rng.random((6, 5), np.float32)
    q = jaxq.QArray.from_parts(values, scale, "uint4-g16-asym", zero_point=zero, group_index=groups)
    return q, groups, values, (values - zero[:, groups]).astype(np.float32) * scale[:, groups]


def test_scattered_blocks_keep_their_parts():
    q, groups, values, w = scattered()
    np.testing.assert_array_equal(q.group_index, groups[None])
    np.testing.assert_array_equal(floats(q.values), values)
    np.testing.assert_array_equal(floats(q), w)
    np.testing.assert_array_equal(floats(q.T), w.T)
    assert q.nbytes == 6 * 36 + 30 * 5 + 72 * 4


@pytest.mark.unoptimized
def test_scattered_blocks_in_a_model():
    q, _, _, w = scattered()

    def model(w, stack):
        scanned = jax.lax.map(lambda layer: layer @ normal(72), stack)
        products = normal(2, 72) @ w.T, normal(6) @ w, scanned, stack @ normal(2, 72, 1)
        return products, w[:, 3:40], w[jnp.array([4, 1])], w.reshape(2, 3, 72)

    stack = jax.tree.map(lambda leaf: jnp.stack([leaf, leaf]), q)
    expected = model(jnp.asarray(w), jnp.stack([w, w]))
    assert_close(jax.jit(jaxq.with_qarrays(model))(q, stack), expected)


def test_uneven_groups_are_refused():
    with pytest.raises(ValueError, match="groups of 2"):
        jaxq.QArray.from_parts(np.ones(4), np.ones(2), "int4-g2", group_index=[0, 1, 0, 0])


@pytest.mark.parametrize("format", sampled(["uint4-g32-f16", "uint8", "int1-g32", "uint1"]))
def test_parts_without_a_zero_point_are_centered(format):
    q = jaxq.quantize(normal(4, 64), format)
    assert_same_bits(QArray.from_parts(q.values, q.scale, q.format), q)
    from_zero = QArray.from_parts(q.values, q.scale, q.format, zero_point=0)
    np.testing.assert_array_equal(from_zero, floats(q.values) * spread(floats(q.scale), q))


def test_parts_with_given_scales_say_that_their_zero_point_is_zero():
    q = jaxq.quantize(abs(normal(4, 8)), "uint4", scale=0.25)
    again = QArray.from_parts(q.values, q.scale, q.format, zero_point=q.zero_point)
    np.testing.assert_array_equal(again, q)


@pytest.mark.parametrize(
    "use", [lambda q: -q, lambda q: q + 1, lambda q: 2 * q, lambda q: q.astype("f2")]
)
def test_using_it_as_an_array_names_with_qarrays(use):
    with pytest.raises((TypeError, AttributeError), match="with_qarrays"):
        use(jaxq.quantize(normal(4, 8), "int8"))


def test_an_older_pickle_opens():
    q = jaxq.quantize(normal(4, 40), "nvfp4")
    (leaves, layout), old = q.tree_flatten(), object.__new__(QArray)
    names = "_data", "_scale", "_zero_point", "_offset", "_tensor_scale", "_order"
    old.__setstate__({"_layout": layout} | dict(zip(names, leaves, strict=True)))
    assert_same_bits(old, q)
