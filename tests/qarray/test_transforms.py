"""What every row of `TRANSFORMS` promises."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, assert_same_bits, assert_stays_packed, floats, normal

import jaxq
from jaxq._qarray.qarray import split, with_transforms
from jaxq._qarray.transforms import TRANSFORMS, ActOrder, Factors, LowRank, Rotation, Smoothing

pytestmark = pytest.mark.unoptimized

ORDER, FACTORS = np.random.default_rng(0).permutation(32), np.exp(normal(32))
A, B = normal(32, 2, seed=2), normal(2, 8, seed=3)
HADAMARD = np.kron(np.eye(8), np.kron(*[[[1, 1], [1, -1]]] * 2)).astype(np.float32) / 2
# For a weight [32, 8]: an example of the row, and what it does to the stored floats, in NumPy.
EXAMPLES = {
    LowRank: (LowRank(Factors(A[:, None], B.T[None])), lambda w: w + A @ B),
    Smoothing: (Smoothing(FACTORS[:, None]), lambda w: FACTORS[:, None] * w),
    Rotation: (Rotation(4, -2), lambda w: HADAMARD @ w),
    ActOrder: (ActOrder(ORDER[:, None].astype("i4"), (-2,)), lambda w: w[np.argsort(ORDER)]),
}


@pytest.mark.parametrize("row", TRANSFORMS)
def test_a_row(row):
    (transform, in_numpy), x = EXAMPLES[row], normal(2, 32, seed=1)
    plain = jaxq.quantize(normal(32, 8), "int4-g16", axis=0)
    q, expected = with_transforms(plain, transform), in_numpy(floats(plain))
    stored, (found,) = split(q)
    assert_same_bits(stored, plain)
    assert_close(floats(q), expected)
    assert_close(found.to_stored(jnp.asarray(expected)), floats(plain))

    def uses(x, w):
        return x @ w, (w.T @ x.T).T, x @ w[:, 2:5], x @ jnp.stack([w, w])[1]

    assert_close(jax.jit(jaxq.with_qarrays(uses))(x, q), uses(x, expected))
    assert_stays_packed(jaxq.with_qarrays(uses), x, q)
    assert_close(jax.jit(lambda x, q: x[:, :8] @ q.T)(x, q), x[:, :8] @ expected.T)
    assert_close(jax.export.export(jax.jit(jaxq.matmul))(x, q).call(x, q), x @ expected)
