"""Draws the tutorial's picture: `python docs/blocks.py`."""

import pathlib

import matplotlib.pyplot as plt
import numpy as np

import jaxq

weights = np.random.default_rng(3).normal(0, 0.1, 96).astype("f4")
weights[45] = 1
q = jaxq.quantize(weights, "int4-g32")
figure, panel = plt.subplots(figsize=(8, 3.2), layout="constrained")
for block, scale in enumerate(np.asarray(q.scale)):
    panel.hlines(scale * np.arange(-7, 8), 32 * block, 32 * block + 31, "0.8", linewidth=0.7)
    panel.text(32 * block + 15.5, 1.1, f"block {block}: scale {scale:.3f}", ha="center")
panel.plot(weights, "o", fillstyle="none", markersize=5, label="float")
panel.plot(np.asarray(q), ".", markersize=5, label="int4-g32")
panel.set(xlabel="place in a row of weights", ylabel="weight", ylim=(-1.1, 1.3))
panel.legend(loc="lower right", frameon=False)
figure.savefig(pathlib.Path(__file__).with_suffix(".png"), dpi=110)
