"""XLA on a GPU drops a cast to 16 bits that a cast back follows. A CPU cannot show that.

So wherever the rounding matters, these tests look for such a pair in the lowered program.
"""

import functools
import re

import jax
import jax.numpy as jnp
import pytest

import jaxq
from jaxq._kernels.pallas import mosaic_matmul, mx
from jaxq._kernels.pallas.backends import Backend

X = jax.ShapeDtypeStruct((8, 64), jnp.float32)
NARROWING = re.compile(r"(%\w+) = stablehlo.convert \S+ : \(tensor<\w*f32>\) -> tensor<\w*f16>")


def has_pair_of_casts(text):
    return any(
        re.search(rf"stablehlo.convert {name} : \S+ -> tensor<\w*f32>", function)
        for function in text.split("func.func")
        for name in NARROWING.findall(function)
    )


def lowered(fn, *args, platform="cuda"):
    return jax.jit(fn).trace(*args).lower(lowering_platforms=(platform,)).as_text()


def through_bfloat16(x):
    return x.astype("bfloat16").astype("float32")


@pytest.fixture
def cast():
    return jax.eval_shape(lambda x: jaxq.rearrange(through_bfloat16)(jaxq.quantize(x, "mxfp4")), X)


def test_the_check_finds_a_pair():
    assert has_pair_of_casts(lowered(through_bfloat16, X))


def test_an_export_rounds_a_weight_that_was_cast(cast):
    exported = jax.export.export(jax.jit(jaxq.dequantize), platforms=["cuda"])(cast)
    assert not has_pair_of_casts(exported.mlir_module())


def test_the_mx_kernel_rounds_a_weight_that_was_cast(cast):
    dequantize = functools.partial(jaxq.dequantize, implementation="pallas")
    assert not has_pair_of_casts(lowered(dequantize, cast, platform="cpu"))


def test_the_mx_kernel_rounds_float16_inputs_that_a_tpu_cannot_load():
    def quantize(x):
        backend, format = Backend("tpu", interpret=True), jaxq.Format.parse("mxfp8")
        return mx.quantize_on(backend, x.astype("float16"), format, (1, 32), "floor")

    assert not has_pair_of_casts(lowered(quantize, X, platform="cpu"))


def test_a_product_rounds_a_16_bit_weight():
    q = jax.eval_shape(lambda x: jaxq.quantize(x.T.astype("bfloat16"), "int4-g32", axis=0), X)
    assert not has_pair_of_casts(lowered(lambda x, q: x[0] @ q, X, q))


def test_mosaic_gpus_activations_are_split_into_exact_pieces():
    split = functools.partial(mosaic_matmul._split, count=3, dtype=jnp.bfloat16)
    assert not has_pair_of_casts(lowered(split, X))
