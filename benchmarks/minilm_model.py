"""The MiniLM sentence encoder in plain JAX, on the published tensors as they are named."""

import jax
import jax.numpy as jnp

REPOSITORY = "sentence-transformers/all-MiniLM-L6-v2"
LAYERS, HEADS = 6, 12


def variables_from_tensors(tensors):
    return {k: x for k, x in tensors.items() if not k.startswith("pooler") and "_ids" not in k}


def apply(params, ids):
    """A unit vector for each row of tokens, which is padded with zeros."""

    def dense(name, x):
        return x @ params[f"{name}.weight"].T + params[f"{name}.bias"]

    def norm(name, x):
        x = jax.nn.standardize(x, epsilon=1e-12)
        return x * params[f"{name}.LayerNorm.weight"] + params[f"{name}.LayerNorm.bias"]

    words, positions, kinds = (
        params[f"embeddings.{name}_embeddings.weight"]
        for name in ("word", "position", "token_type")
    )
    x, is_token = norm("embeddings", words[ids] + positions[: ids.shape[1]] + kinds[0]), ids != 0
    for layer in (f"encoder.layer.{i}" for i in range(LAYERS)):
        query, key, value = (
            dense(f"{layer}.attention.self.{name}", x).reshape(*ids.shape, HEADS, -1)
            for name in ("query", "key", "value")
        )
        scores = jnp.einsum("bqhd,bkhd->bhqk", query, key) / query.shape[-1] ** 0.5
        weights = jax.nn.softmax(jnp.where(is_token[:, None, None], scores, -1e30))
        mixed = jnp.einsum("bhqk,bkhd->bqhd", weights, value).reshape(x.shape)
        x = norm(f"{layer}.attention.output", x + dense(f"{layer}.attention.output.dense", mixed))
        hidden = jax.nn.gelu(dense(f"{layer}.intermediate.dense", x), approximate=False)
        x = norm(f"{layer}.output", x + dense(f"{layer}.output.dense", hidden))
    total = (x * is_token[..., None]).sum(1)
    return total / jnp.linalg.norm(total, axis=-1, keepdims=True)
