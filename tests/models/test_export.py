"""`jax.export` of quantized models."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checkpoint_support import DATA
from support import assert_close, assert_same_bits, floats, normal, sampled

import jaxq

pytestmark = pytest.mark.unoptimized


class Positions(nn.Module):
    @nn.compact
    def __call__(self, x):
        table = self.param("embedding", jax.random.normal, (64, 32))
        return nn.Dense(8)(x + table[: x.shape[1]])


MODELS = {
    "Dense": (nn.Dense(8), normal(3, 5, 32), "b, t, 32", {}),
    "activations": (nn.Dense(8), normal(3, 32), "b, 32", {"activations": "int8"}),
    "MX activations": (nn.Dense(8), normal(3, 5, 32), "b, t, 32", {"activations": "mxfp8"}),
    "one scale": (nn.Dense(8), normal(3, 32), "b, 32", {"activations": "int8-tensor"}),
    "Conv": (nn.Conv(8, 3), normal(3, 5, 32), "b, t, 32", {}),
    "Embed": (nn.Embed(9, 32), np.arange(6, dtype="i4").reshape(2, 3), "b, t", {}),
    "attention": (nn.MultiHeadAttention(2), normal(3, 5, 32), "b, t, 32", {}),
    "positions": (Positions(), normal(3, 5, 32), "b, t, 32", {}),
}


@pytest.mark.parametrize("name", sampled(MODELS))
def test_symbolic_shapes(name):
    model, x, shape, options = MODELS[name]
    format = "mxfp4" if "MX" in name else "int4-g16"
    shapes = jax.eval_shape(model.init, jax.random.key(0), x)
    params = jax.tree.map(lambda w: normal(*w.shape) / 4, shapes)
    q = jaxq.quantize_tree(params, jaxq.Rule("*", format))
    run = jax.jit(jaxq.with_qarrays(model.apply, **options))
    shape = jax.export.symbolic_shape(shape, constraints=["t <= 64"] * ("t" in shape))
    exported = jax.export.export(run)(q, jax.ShapeDtypeStruct(shape, x.dtype))
    assert_close(jax.export.deserialize(exported.serialize()).call(q, x), run(q, x))


def test_an_artifact_of_version_1_still_runs():
    w, x = np.linspace(-1, 1, 40 * 3, dtype="f4").reshape(40, 3), jnp.ones((1, 40))
    q = jaxq.quantize(w, "int4-g16", axis=0)
    y, returned = jax.export.deserialize(bytearray((DATA / "version1.export").read_bytes())).call(
        x, q
    )
    assert_close(y, x @ floats(q))
    assert_same_bits(returned, q)
