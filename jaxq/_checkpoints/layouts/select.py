"""Which layout a folder's config names, and the flat dict that it makes of the tensors."""

import pathlib
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jaxq._checkpoints.layouts import awq, compressed_tensors, fp8, gpt_oss, gptq, modelopt
from jaxq._checkpoints.layouts.weights import Config, setting
from jaxq._checkpoints.limits import read_json
from jaxq._checkpoints.tensor import Tensor, Tensors
from jaxq._qarray.parts import WIDE_FLOATS
from jaxq._qarray.qarray import QArray

_LAYOUTS: dict[str, Callable[[Tensors, Config], dict[str, QArray]]] = {
    "awq": awq.take_weights,
    "compressed-tensors": compressed_tensors.take_weights,
    "fp8": fp8.take_weights,
    "gptq": gptq.take_weights,
    "modelopt": modelopt.take_weights,
    "mxfp4": gpt_oss.take_weights,
}
# Older exports keep their settings in a file of their own, whose name tells the method.
OWN_FILES = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
}
CONFIG_FILES = ("config.json", *OWN_FILES)
_CONFIG_KEYS = ("quantization_config", "compression_config")

_PART = re.compile(
    r"(\.qweight|\.qzeros|weight_packed|(?P<scale>_scale_inv|(?<=weight)_(global_)?scale(_2)?))$"
)
_PLAIN = (*WIDE_FLOATS, "int64", "bool")  # no layout keeps codes in these


def join_weights(tensors: Tensors, path: pathlib.Path) -> dict[str, Any]:
    """The tensors of the file or index at `path`, with the parts of each weight as one QArray."""
    if (found := _find_config(path.parent)) is None:
        return dict(tensors)
    file, config = found
    others = dict(tensors)
    try:
        joined = _LAYOUTS[setting(config, "quant_method", _LAYOUTS)](others, config)
        if twice := joined.keys() & others.keys():
            raise ValueError(f"the tensor {min(twice)!r} is stored both quantized and not")
        for name, x in others.items():
            is_codes = name.endswith(".weight") and x.ndim > 1 and x.dtype.itemsize == 1
            if is_codes or _is_part(name, others):
                raise ValueError(f"the tensor {name!r} lacks the other parts of its weight")
    except (TypeError, ValueError) as error:
        raise ValueError(f"cannot load {path} as {file.name} describes it: {error}") from None
    return dict(sorted((others | joined).items()))


def refuse_loose_parts(tree: Mapping[str, Any], path: object) -> None:
    """Without a config, codes and scales would pass for ordinary tensors."""
    for name, x in tree.items():
        if isinstance(x, Tensor) and _is_part(name, tree):
            raise ValueError(
                f"{path} has {name!r}, a part of a quantized weight, but no quantization_config "
                "says how to read it; put the model's own config.json beside the weights"
            )


def might_be_quantized(tensors: Tensors) -> bool:
    return any(x.ndim > 1 and x.dtype.name not in _PLAIN for x in tensors.values())


def _is_part(name: str, tensors: Mapping[str, Any]) -> bool:
    if name.endswith("blocks"):
        return tensors[name].dtype == np.uint8 and name.removesuffix("blocks") + "scales" in tensors
    if not (match := _PART.search(name)):
        return False
    codes = tensors.get(name[: match.start()] if match["scale"] else name)
    return codes is None or codes.dtype.name not in _PLAIN


def config_places(model: dict[str, Any]) -> list[tuple[dict[str, Any], str]]:
    """Each object in a config.json that has quantization settings, and their key."""
    levels = [x for x in (model, model.get("text_config")) if isinstance(x, dict)]
    return [(level, key) for level in levels for key in _CONFIG_KEYS if key in level]


def _find_config(folder: pathlib.Path) -> tuple[pathlib.Path, Config] | None:
    if (file := folder / "config.json").exists() or file.is_symlink():
        for level, key in config_places(read_json(file)):
            if config := level[key]:
                if not isinstance(config, dict):
                    raise ValueError(f"{file}: {key} must be an object, not {config!r:.80}")
                return file, _completed(config, folder)
    for name in OWN_FILES:
        if (folder / name).exists():
            return folder / name, _completed({}, folder)
    return None


def _completed(config: Config, folder: pathlib.Path) -> Config:
    for name, method in OWN_FILES.items():
        if (folder / name).exists() and config.get("quant_method", method) == method:
            own = read_json(folder / name)
            own = own["quantization"] if isinstance(own.get("quantization"), dict) else own
            return {"quant_method": method, **own, **config}
    return config
