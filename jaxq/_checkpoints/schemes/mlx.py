"""MLX: each row is a stream of codes in uint32 words, beside `scales` and perhaps `biases`."""

import re

import numpy as np

from jaxq._checkpoints.schemes import common
from jaxq._checkpoints.schemes.common import E4M3, E8M0, FLOATS, Config, setting, take_scale
from jaxq._checkpoints.tensor import Tensors
from jaxq._qarray.qarray import QArray

# The bits and group size of each mode. Only "affine" may have others.
_MODES = {"affine": (4, 64), "mxfp4": (4, 32), "mxfp8": (8, 32), "nvfp4": (4, 16)}
_BITS, _GROUPS = [1, 2, 3, 4, 5, 6, 8], [32, 64, 128]
_READS_HIDDEN = re.compile(
    r"(^|\.)((q|k|v|qkv|q_a|gate|up|gate_up)_proj|gate|router|embed_tokens|lm_head)$"
)
MODEL_KEY = "jaxq.model"  # the key under which the settings carry all of config.json
_NVFP4_PEAK = np.float32(6 * 448)


def take_weights(tensors: Tensors, config: Config) -> dict[str, QArray]:
    found, widths = {}, _Widths(tensors, config.get(MODEL_KEY, {}))
    for module in common.prefixes(tensors, ".scales", ".biases"):
        name = f"{module}.weight"
        if name in tensors and tensors[name].dtype.name in FLOATS:
            continue  # a float layer's own parameters
        # A layer's entry inherits nothing from the top level, not even the mode.
        own = config.get(module)
        own = own if isinstance(own, dict) else _inferred_settings(tensors, module, config, widths)
        found[name] = _take(tensors, module, own)
    return found


class _Widths:
    """How many inputs a layer may have, by the model's config and its other tensors."""

    def __init__(self, tensors: Tensors, model: Config) -> None:
        levels = [model, *(x for x in model.values() if isinstance(x, dict) and "bits" not in x)]
        sizes = [(key, n) for level in levels for key, n in level.items() if type(n) is int]
        self._hidden = {n for key, n in sizes if key == "hidden_size"}
        self._outputs = {
            name.removesuffix(".weight"): x.shape[-2:][0]
            for name, x in tensors.items()
            if name.endswith(".weight") and x.ndim
        }
        self._heads = {
            level["num_attention_heads"] * level[key]
            for level in levels
            for key in ("head_dim", "v_head_dim")
            if type(level.get("num_attention_heads")) is type(level.get(key)) is int
        }
        self.mentioned = {n for _, n in sizes} | {*self._outputs.values()} | self._heads

    def expected(self, module: str) -> set[int]:
        """The widths that a layer of this name has in a transformer."""
        if _READS_HIDDEN.search(module):
            return self._hidden
        if module.endswith("o_proj"):
            return self._heads or self._hidden
        up = self._outputs.get(module.removesuffix("down_proj") + "up_proj")
        return {up} if up and module.endswith("down_proj") else set()


def _inferred_settings(tensors: Tensors, module: str, config: Config, widths: _Widths) -> Config:
    """For a layer with no entry of its own in the config.

    8 bits in groups of 32 have the same shapes as 4 bits in groups of 64. As in mlx-lm, the
    layer's number of inputs decides.
    """
    words, scales = (tensors.get(f"{module}.{part}") for part in ("weight", "scales"))
    if not words or not scales or not words.ndim or not scales.ndim:
        return config
    modes: list[Config] = [{"bits": b, "group_size": g} for b in _BITS for g in _GROUPS]
    if scales.dtype == np.uint8:
        floats = (mode for mode in _MODES if mode != "affine")
        modes = [{"mode": m, "bits": _MODES[m][0], "group_size": _MODES[m][1]} for m in floats]
    fitting: dict[int, Config] = {}
    for each in modes:
        inputs = scales.shape[-1] * each["group_size"]
        fitting |= {inputs: each} if inputs * each["bits"] == 32 * words.shape[-1] else {}
    usual = next((n for n, each in fitting.items() if each["bits"] == config.get("bits")), None)
    expected = widths.expected(module) & fitting.keys()
    if len(expected) == 1 and usual not in expected:
        return fitting[expected.pop()]
    if usual and usual not in widths.mentioned and (others := widths.mentioned & fitting.keys()):
        raise ValueError(
            f"{module!r} has no entry, and could have {usual} inputs, as the config's bits imply, "
            f"or {min(others)}, which is one of the model's widths; add {module!r}: "
            f'{fitting[min(others)]} or {fitting[usual]} to "quantization"'
        )
    return config


def _take(tensors: Tensors, module: str, config: Config) -> QArray:
    mode = setting(config, "mode", _MODES, "affine")
    width, group = _MODES[mode]
    width = setting(config, "bits", _BITS if mode == "affine" else [width], width)
    if mode == "affine":
        group = common.group_size(config.get("group_size") or group)
    else:
        setting(config, "group_size", [group], group)
    words = common.take_matrix(tensors, f"{module}.weight", ["uint32"], stacked=True)
    inputs, spare = divmod(32 * words.shape[-1], width)
    if spare or not group or inputs % group:
        raise ValueError(
            f"the tensor '{module}.weight' is {words}, which is not rows of {width}-bit codes in "
            f"groups of {group}"
        )
    shape, block = (*words.shape[:-1], inputs), (group, 1)
    data = words.map(lambda x: x.view(np.uint8), common.packed_shape(shape, width), np.uint8)
    dtypes = FLOATS if mode == "affine" else ["uint8"]
    scale = take_scale(tensors, f"{module}.scales", dtypes, shape, block)
    if mode == "affine":
        offset = take_scale(tensors, f"{module}.biases", FLOATS, shape, block)
        return common.weight(f"uint{width}", block, shape, data, scale, offset=offset)
    multiplier = None
    if mode == "nvfp4" and (config.get("global_scale") or f"{module}.global_scale" in tensors):
        amax = take_scale(tensors, f"{module}.global_scale", ["float32"], shape, (0, 0))
        multiplier = amax.map(lambda x: x / _NVFP4_PEAK, amax.shape, np.float32)
    scale = scale.view(E4M3 if mode == "nvfp4" else E8M0)
    return common.weight(f"fp{width}", block, shape, data, scale, tensor_scale=multiplier)
