"""Against what coreai-opt's own palettizer made of one weight."""

import itertools

import jax.numpy as jnp
import numpy as np
import pytest
from checkpoint_support import DATA
from support import assert_close, floats, normal, sampled

from jaxq.compat.coreai import _exact_kmeans, palettize_weights

STORED = dict(np.load(DATA / "palettes.npz"))
WEIGHT = STORED.pop("weight")


@pytest.mark.parametrize("case", sampled(STORED, 4))
def test_it_gives_the_same_weights(case):
    dtype, *numbers = case.split()
    bits, group, scaled, fast = map(int, numbers)
    q = palettize_weights(
        {"kernel": jnp.asarray(WEIGHT.T, dtype)},
        bits,
        **({"granularity": "per_grouped_channel", "group_size": group} if group else {}),
        enable_per_channel_scale=bool(scaled),
        enable_fast_kmeans_mode=bool(fast),
    )["kernel"]
    np.testing.assert_array_equal(floats(q).T, STORED[case])
    assert q.format.element == f"lut{bits}"
    if dtype == "float32":
        assert_close(normal(2, 48) @ q, normal(2, 48) @ floats(q))


@pytest.mark.parametrize(("length", "count"), [(1, 4), (4, 4), (9, 1), (13, 3), (16, 5)])
def test_no_other_clusters_have_less_error(length, count):
    values, weights = np.sort(normal(length)).astype(float), np.arange(length) % 3 + 1

    def error(cuts):
        parts = zip(np.split(values, cuts), np.split(weights, cuts), strict=True)
        return sum(w @ (x - np.average(x, weights=w)) ** 2 for x, w in parts)

    least = min(map(error, itertools.combinations(range(1, length), min(count, length) - 1)))
    centroids, clusters = _exact_kmeans(values, weights, count)
    assert weights @ (values - centroids[clusters]) ** 2 == pytest.approx(least, abs=1e-12)


def test_what_is_left_alone_or_refused():
    params = {"small": {"kernel": normal(8, 8)}, "odd": {"kernel": normal(64, 40)}}
    with pytest.warns(UserWarning, match="'odd/kernel' is left unquantized"):
        result = palettize_weights(params, granularity="per_grouped_channel")
    assert all(result[name]["kernel"] is params[name]["kernel"] for name in params)
    for options, message in [
        ({"n_bits": 5}, "n_bits must be"),
        ({"granularity": "per_block"}, "no per_block"),
        ({"group_size": 0}, "group_size must be"),
    ]:
        with pytest.raises(ValueError, match=message):
            palettize_weights(params, **options)
    with pytest.raises(ValueError, match="'kernel' holds NaN or Inf"):
        palettize_weights({"kernel": np.full((64, 64), np.nan)})
