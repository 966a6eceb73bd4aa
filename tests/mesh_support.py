"""A two-layer model, and its shardings for tensor parallelism."""

import jax
import jax.numpy as jnp

SPECS = {"up": {"kernel": jax.P(None, "model")}, "down": {"kernel": jax.P("model", None)}}


def mesh_of(kind):
    return jax.make_mesh((2, 4), ("data", "model"), (kind, kind), devices=jax.devices("cpu"))


def mlp(params, x, out_sharding=None):
    hidden = jax.nn.relu(x @ params["up"]["kernel"])
    return jnp.matmul(hidden, params["down"]["kernel"], out_sharding=out_sharding)
