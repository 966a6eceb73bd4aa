"""A decoder and a training step in plain JAX, each beside the same model in bfloat16."""

import functools

import jax
import jax.numpy as jnp
from measure import compile_for

import jaxq

_LAYERS, _HEAD, _QUERIES_PER_KEY, _BATCH, _TOKENS = 2, 64, 4, 4, 3


def judged(error, limit, facts, contenders):
    """What a row returns. NaN is wrong too."""
    verdict = {} if error <= limit else {"status": "wrong", "note": f"the limit is {limit:.2g}"}
    return {"error": float(error), **facts, **verdict}, contenders


def normal(shape, seed=0):
    return jax.random.normal(jax.random.key(seed), shape, jnp.bfloat16)


@jax.jit
def _error(actual, expected):
    """The largest relative RMS error of any leaf."""
    pairs = zip(*map(jax.tree.leaves, (actual, expected)), strict=True)
    pairs = [(a.astype("f4").ravel(), b.astype("f4").ravel()) for a, b in pairs]
    return jnp.stack([jnp.linalg.norm(a - b) / jnp.linalg.norm(b) for a, b in pairs]).max()


def _layers(**shapes):
    def layer(first):
        numbered = enumerate(shapes.items(), first)
        return {name: {"kernel": normal(s, i) * s[0] ** -0.5} for i, (name, s) in numbered}

    return [layer(1 + i * len(shapes)) for i in range(_LAYERS)]


def _norm(x):
    return (x * jax.lax.rsqrt(jnp.square(x.astype("f4")).mean(-1, keepdims=True))).astype(x.dtype)


def _mlp(layer, x):
    return x + jax.nn.silu(_norm(x) @ layer["up"]["kernel"]) @ layer["down"]["kernel"]


def decode(layers, cache, x, position):
    """One token of each sequence. A cache is [batch, tokens, heads, head]."""
    written = []
    for layer, old in zip(layers, cache, strict=True):
        qkv = _norm(x) @ layer["qkv"]["kernel"]
        qkv = qkv.reshape(len(x), -1, _QUERIES_PER_KEY + 2, _HEAD)
        keys, values = (
            jax.lax.dynamic_update_slice_in_dim(part, qkv[:, None, :, i], position, 1)
            for i, part in enumerate(old)
        )
        scores = jnp.einsum("bhqd,bthd->bhqt", qkv[:, :, 2:], keys) * _HEAD**-0.5
        weights = jax.nn.softmax(scores.astype("f4"), where=jnp.arange(keys.shape[1]) <= position)
        mixed = jnp.einsum("bhqt,bthd->bhqd", weights.astype(x.dtype), values)
        x = _mlp(layer, x + mixed.reshape(x.shape) @ layer["out"]["kernel"])
        written.append((keys, values))
    return x, written


def decoder_inputs(width, format, cache_format):
    """The cache is empty, and as long as the model is wide."""
    heads, hidden = width // _HEAD // _QUERIES_PER_KEY, width * 7 // 2
    qkv = width, width + 2 * heads * _HEAD
    layers = _layers(qkv=qkv, out=(width, width), up=(width, hidden), down=(hidden, width))
    empty = jnp.zeros((_BATCH, width, heads, _HEAD), jnp.bfloat16)
    cache = [(empty, empty)] * _LAYERS
    cache = jaxq.quantize_cache(cache, cache_format) if cache_format else cache
    return jaxq.quantize_tree(layers, format), cache, list(normal((_TOKENS, _BATCH, width)))


def decoder(width, format, cache_format, implementation):
    """Checks the first tokens, which attend to nothing but what they wrote into the cache."""
    *model, tokens = jax.jit(functools.partial(decoder_inputs, width, format, cache_format))()

    def stepper(fn, layers, cache):
        cache = jax.tree.map(jnp.copy, cache)  # a buffer can be donated only once
        step = compile_for(fn, layers, cache, tokens[0], 0, donate_argnums=1).executable

        def token(position=0):
            nonlocal cache
            y, cache = step(layers, cache, tokens[position], position)
            return y

        return token

    dense = stepper(decode, *jax.jit(jaxq.dequantize)(model))
    ours = stepper(jaxq.with_qarrays(decode, implementation=implementation), *model)
    error = _error(*([token(i) for i in range(_TOKENS)] for token in (ours, dense)))
    return judged(error, 0.06, {}, {"ms": ours, "baseline_ms": dense})


def training_inputs(width):
    return _layers(up=(width, 2 * width), down=(2 * width, width)), normal((width, width))


def gradients(recipe, layers, x):
    def loss(layers, x):
        y = functools.reduce(lambda x, layer: _mlp(layer, x), layers, x)
        return jnp.square(y.astype("f4")).sum(-1).mean()

    narrow = jaxq.with_recipe(loss, recipe, key=jax.random.key(0)) if recipe else loss
    return jax.grad(narrow)(layers, x)


def training(width, recipe):
    inputs = jax.jit(functools.partial(training_inputs, width))()
    ours, dense = (compile_for(functools.partial(gradients, r), *inputs) for r in (recipe, None))
    facts = {"temporary_mb": ours.temporary_mb}
    return judged(_error(ours(), dense()), 0.25, facts, {"ms": ours, "baseline_ms": dense})
