"""The k-means of numbers with the least error, by dynamic programming on the host."""

import numpy as np


def cluster(values: np.ndarray, weights: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Up to `count` centroids for distinct values in increasing order, and each one's cluster."""
    values, count = values.astype(np.float64), min(count, len(values))
    mass, first, second = (np.append(0, np.cumsum(weights * values**n)) for n in range(3))

    def cost(start: np.ndarray, end: np.ndarray) -> np.ndarray:
        spread = (first[end] - first[start]) ** 2 / np.maximum(mass[end] - mass[start], 1e-300)
        return second[end] - second[start] - spread

    # With `clusters` of them, the least error of each prefix, and where its last cluster starts.
    ends = np.arange(len(values) + 1)
    least, starts = cost(0 * ends, ends), np.zeros((count, len(ends) + 1), np.intp)
    for clusters in range(1, count):
        before, least, start = least, np.full(len(ends), np.inf), starts[clusters]
        start[: clusters + 1], start[-1] = clusters, len(values) - 1
        # A longer prefix never starts its last cluster earlier, so its neighbours bound the search.
        for level in reversed(range((len(values) - clusters).bit_length())):
            end = ends[clusters + (1 << level) :: 2 << level]
            low = start[end - (1 << level)]
            high = np.minimum(start[np.minimum(end + (1 << level), len(ends))], end - 1)
            offsets = np.append(0, np.cumsum(high - low + 1))
            owner = np.repeat(np.arange(len(end)), high - low + 1)
            tried = np.arange(offsets[-1]) - offsets[owner] + low[owner]
            errors = before[tried] + cost(tried, end[owner])
            least[end] = np.minimum.reduceat(errors, offsets[:-1])
            best = np.where(errors == least[end][owner], tried, len(ends))
            start[end] = np.minimum.reduceat(best, offsets[:-1])
    cuts = [len(values)]
    for start in starts[::-1]:
        cuts.insert(0, int(start[cuts[0]]))
    centroids = np.add.reduceat(weights * values, cuts[:-1]) / np.diff(mass[cuts])
    return centroids, np.repeat(np.arange(count), np.diff(cuts))
