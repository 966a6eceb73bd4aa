"""Exports, compiled and run by IREE: jaxq's results, from an artifact that stays packed."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import assert_close, assert_same_bits, normal

import jaxq

pytestmark = [pytest.mark.iree, pytest.mark.unoptimized]


def compiled(fn, *args):
    """The artifact's size, and a function that runs it."""
    from iree_peer import compile_export

    return compile_export(jax.export.export(jax.jit(fn))(*args))


def packed_size(tree):
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree))


@pytest.mark.parametrize(
    "format", ["int4-g32", "int8", "fp8", "mxfp4", "nvfp4", "nf4-g64", "lut4-g64"]
)
def test_a_layer_stays_packed(format):
    x, q = normal(1, 1024), jaxq.quantize(normal(1024, 512), format, axis=0)
    size, run = compiled(lambda x: x @ q, x)
    assert packed_size(q) < size < 1.3 * packed_size(q)
    assert_close(run(x), x @ np.asarray(jaxq.dequantize(q)))


@pytest.mark.parametrize(
    ("shape", "axis"), [((9, 71), 1), ((42, 7, 7), 0), ((64, 24), 0), ((64, 48), 0), ((64, 8), 0)]
)
@pytest.mark.parametrize("format", ["int4-g32", "uint3-g32-asym-f16", "nvfp4"])
def test_ragged_arguments_and_constants_are_decoded_to_the_same_bits(format, shape, axis):
    q = jaxq.quantize(normal(*shape), format, axis=axis)
    _, run = compiled(lambda argument: jnp.stack(jaxq.dequantize([q, argument])), q)
    assert_same_bits(run(*jax.tree.leaves(q)), np.stack([jaxq.dequantize(q)] * 2))


def tied(params, ids):
    x = lax.conv_general_dilated(
        params["embedding"][ids], params["conv"], [1], "SAME", None, None, ("NWC", "WIO", "NWC")
    )
    return jnp.tanh(x / 16) @ params["embedding"].T


@pytest.mark.parametrize("format", ["int4-g32", "mxfp4"])
def test_a_convolution_between_a_lookup_and_its_tied_head(format):
    ids = np.array([[3, 4095, 17, 0]], np.int32)
    params = {
        "embedding": jaxq.quantize(normal(4096, 128), format),
        "conv": jaxq.quantize(normal(3, 128, 128), format, axis=(0, 1)),
    }
    size, run = compiled(functools.partial(jaxq.with_qarrays(tied), params), ids)
    assert size < 1.3 * packed_size(params)
    np.testing.assert_allclose(run(ids), tied(jaxq.dequantize(params), ids), atol=1e-3)


@pytest.mark.parametrize("format", ["int8", "fp8", "uint4-g32-asym", "mxfp4", "nvfp4"])
def test_quantized_activations(format):
    x, q = normal(3, 64), jaxq.quantize(normal(64, 32), "int4-g32", axis=0)
    apply = functools.partial(jaxq.with_qarrays(lambda w, x: x @ w, activations=format), q)
    assert_close(compiled(apply, x)[1](x), apply(x))


def test_one_artifact_takes_any_number_of_rows():
    q = jaxq.quantize(normal(64, 32), "int4-g32", axis=0)
    _, run = compiled(
        lambda x: x @ q, jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 64"), "f4")
    )
    for x in (normal(1, 64), normal(5, 64)):
        assert_close(run(x), x @ np.asarray(jaxq.dequantize(q)))
