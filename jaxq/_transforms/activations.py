"""Quantizing the activations that meet each quantized weight."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxq._formats.format import Format
from jaxq._kernels.derivatives import with_derivative_of
from jaxq._ops.matmul import dot_general
from jaxq._ops.quantize import dequantize, quantize
from jaxq._qarray.qarray import QArray
from jaxq._transforms.conventions import Role
from jaxq._transforms.paths import Leaf
from jaxq._transforms.primitives import Product
from jaxq._transforms.rules import Rule, Rules, as_entries, assign_rules, format_of
from jaxq._transforms.statistics import Calibration, statistics_for
from jaxq._transforms.taps import Tap, Tapped


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class _ActivationTap(Tap):
    rule: Rule
    format: Format
    # For static scales, the least and the greatest input of each matrix: [matrices, 2].
    ranges: np.ndarray | None = None

    def dot(self, x: Any, w: Tapped, product: Product) -> jax.Array:
        def unrounded(x: jax.Array, weight: QArray, _: jax.Array) -> jax.Array:
            return dot_general(x, weight, *product, self.pallas)

        def rounded(x: jax.Array, weight: QArray, matrix: jax.Array) -> jax.Array:
            q = self._quantized(x, product.dims.x_contracted, matrix)
            return dot_general(q, weight, *product, self.pallas)

        x = dequantize(x)  # such as rows from a quantized embedding
        if not jnp.issubdtype(x.dtype, jnp.floating) or not product.dims.x_contracted:
            return super().dot(x, w, product)
        return with_derivative_of(unrounded, rounded)(x, w.weight, w.matrix)

    def _quantized(self, x: jax.Array, axes: tuple[int, ...], matrix: jax.Array) -> QArray:
        rule, format = self.rule, self.format
        if self.ranges is None:
            return quantize(x, format, axis=axes, scaling=rule.scaling, rounding=rule.rounding)
        format = dataclasses.replace(format, block=(0, 0))
        ends = quantize(jnp.asarray(self.ranges)[matrix.ravel()], format, scaling="range")
        scale, zero_point = jax.tree.map(jnp.squeeze, (ends.scale, ends.zero_point))
        return quantize(
            x, format, axis=axes, rounding=rule.rounding, scale=scale, zero_point=zero_point
        )


def check_activations(activations: Rules | None, calibration: Calibration | None) -> None:
    if activations is None:
        if calibration is not None:
            raise ValueError("a calibration only sets activations' scales; pass activations too")
        return
    for entry in as_entries(activations):
        rule = entry if isinstance(entry, Rule) else Rule("*", entry)
        if (format := format_of(rule)) is None:
            continue
        if rule.axis is not None or rule.rounding == "stochastic":
            raise ValueError(
                f"rule {rule.pattern!r}: activations take their axis from each product, and have "
                "no key for stochastic rounding; leave those out"
            )
        if calibration is not None and (format.block[0] or format.two_level or rule.scaling):
            raise ValueError(
                f"a calibration gives each weight's activations one static scale, from their "
                f"range, which does not suit '{format}' with scaling={rule.scaling!r}; use a "
                "format such as 'int8' or 'fp8', or drop the calibration for dynamic scales"
            )


def activation_taps(
    weights: Sequence[Leaf], rules: Rules, calibration: Calibration | None, pallas: bool
) -> list[Tap]:
    """A tap for each QArray, by the first rule that matches its path."""
    if not weights:
        raise ValueError(
            "activations are quantized where they meet a QArray, but the arguments hold none; "
            "quantize the weights first"
        )
    assigned = assign_rules(rules, weights, [Role.WEIGHT] * len(weights))
    return [
        _tap(leaf, rule, calibration, pallas) for leaf, rule in zip(weights, assigned, strict=True)
    ]


def _tap(leaf: Leaf, rule: Rule | None, calibration: Calibration | None, pallas: bool) -> Tap:
    if rule is None or (format := format_of(rule)) is None:
        return Tap(pallas=pallas)
    tap = _ActivationTap(rule=rule, format=format, pallas=pallas)
    if calibration is None:
        return tap
    statistics = statistics_for(calibration, leaf.path, leaf.value.shape)
    if statistics is None or not np.asarray(statistics.count).all():
        return _UncalibratedTap(path=leaf.path)
    low, high = np.asarray(statistics.minimum).min(-1), np.asarray(statistics.maximum).max(-1)
    ranges = np.stack([low, high], -1).reshape(-1, 2)
    return dataclasses.replace(tap, stack=statistics.stack, ranges=ranges)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class _UncalibratedTap(Tap):
    """Harmless on a weight that no product uses, such as an embedding."""

    path: str

    def dot(self, x: Any, w: Tapped, product: Product) -> jax.Array:
        raise ValueError(
            f"{self.path!r}, or part of it, saw no data in the calibration, so its activations "
            "have no static scale; calibrate on batches that reach it, with the same paths, or "
            "give it an activation rule of format None"
        )
