"""Seeded random networks, in which each layer feeds the next, as `fit` and `with_recipe` need."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

WIDTH, EXPERTS = 32, 4


def heads(p, x):
    return jnp.einsum("thd,hdn->tn", jnp.tanh(jnp.einsum("tk,khd->thd", x, p[0])), p[1])


def some_tokens(p, x):
    """As in a mixture of depths."""
    chosen = lax.top_k((x @ p[0])[:, 0], len(x) // 2)[1]
    return jnp.zeros_like(x).at[chosen].set(jnp.tanh(x[chosen] @ p[1]) @ p[2])


def experts_choose(p, x):
    chosen = lax.top_k((x @ p[0]).T, len(x) // 2)[1]
    return jnp.zeros_like(x).at[chosen].add(jnp.einsum("etk,ekn->etn", x[chosen], p[1]))


def tokens_choose(p, x):
    chosen = lax.top_k(x @ p[0], 1)[1][:, 0]
    order, sizes = jnp.argsort(chosen), jnp.bincount(chosen, length=EXPERTS)
    return lax.ragged_dot(x[order], p[1], sizes)[jnp.argsort(order)]


def convolution(p, x):
    axes = "NWC", "WIO", "NWC"
    return lax.conv_general_dilated(x[None], p[0], (1,), "SAME", None, None, axes)[0]


def scanned(p, x):
    return lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, p[0])[0]


SQUARE = WIDTH, WIDTH
# Each layer, and the shapes of its weights.
LAYERS = {
    "heads of 24": (heads, [(WIDTH, 2, 24), (2, 24, WIDTH)]),
    "heads of 40": (heads, [(WIDTH, 3, 40), (3, 40, WIDTH)]),
    "some tokens": (some_tokens, [(WIDTH, 1), SQUARE, SQUARE]),
    "experts choose": (experts_choose, [(WIDTH, EXPERTS), (EXPERTS, *SQUARE)]),
    "tokens choose": (tokens_choose, [(WIDTH, EXPERTS), (EXPERTS, *SQUARE)]),
    "convolution": (convolution, [(3, *SQUARE)]),
    "twice": (lambda p, x: jnp.tanh(x @ p[0]) @ p[0], [SQUARE]),
    "scanned": (scanned, [(2, *SQUARE)]),
}


class Network:
    """Four seeds in a row draw every layer, and three every dtype."""

    def __init__(self, seed):
        self._rng = rng = np.random.default_rng(seed)
        self.dtype = ["float32", "bfloat16", "float16"][seed % 3]
        self.layers = np.random.default_rng(seed // 4).permutation([*LAYERS])[seed % 4 :: 4]
        shapes = [[SQUARE], *(LAYERS[name][1] for name in self.layers), [SQUARE]]
        self.params = [[rng.standard_normal(s, "f4") / 6 for s in each] for each in shapes]
        self._mixing = np.eye(WIDTH) + rng.standard_normal(SQUARE) / 4

    def batches(self, count, rows):
        return (self._rng.standard_normal((count, rows, WIDTH)) @ self._mixing).astype(self.dtype)

    def __call__(self, params, x):
        (first,), *middle, (last,) = jax.tree.map(lambda w: w.astype(self.dtype), params)
        x = x @ first
        for name, own in zip(self.layers, middle, strict=True):
            x += LAYERS[name][0](own, x)
        return x @ last

    def __repr__(self):
        return f"{', '.join(self.layers)} in {self.dtype}"
