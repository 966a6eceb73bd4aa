"""Picks one option for each item, for a small total loss within a total size."""

import numpy as np


def best_choices(sizes: np.ndarray, losses: np.ndarray, budget: int) -> np.ndarray:
    """Both tables are [items, options], and the smallest options must fit.

    Greedy steps can strand bytes, so they also start from each uniform choice that fits. No
    single option then has a smaller loss than the result.
    """
    items = np.arange(len(sizes))
    starts = [sizes.argmin(1), *(np.full(len(sizes), n) for n in range(sizes.shape[1]))]
    fitting = (start for start in starts if sizes[items, start].sum() <= budget)
    results = (_upgraded(start, sizes, losses, budget) for start in fitting)
    return min(results, key=lambda choices: losses[items, choices].sum())


def _upgraded(
    choices: np.ndarray, sizes: np.ndarray, losses: np.ndarray, budget: int
) -> np.ndarray:
    """Keeps taking the change that saves the most loss for each byte."""
    items = np.arange(len(sizes))
    while True:
        cost = sizes - sizes[items, choices, None]
        saving = losses[items, choices, None] - losses
        affordable = cost <= budget - sizes[items, choices].sum()
        value = np.where(affordable, saving / np.maximum(cost, 1), 0)
        if value.max() <= 0:
            return choices
        item, option = np.unravel_index(value.argmax(), value.shape)
        choices[item] = option
