"""Finds a model's quantization config, and joins its tensors into QArrays by the scheme named."""

import pathlib
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jaxq._checkpoints.limits import read_json
from jaxq._checkpoints.schemes import bitsandbytes, compressed_tensors, gptq_awq, mlx, narrow_floats
from jaxq._checkpoints.schemes.common import Config, setting
from jaxq._checkpoints.tensor import Tensor, Tensors
from jaxq._qarray.leaves import WIDE_FLOATS
from jaxq._qarray.qarray import QArray

_SCHEMES: dict[str, Callable[[Tensors, Config], dict[str, QArray]]] = {
    "awq": gptq_awq.take_awq_weights,
    "bitsandbytes": bitsandbytes.take_weights,
    "compressed-tensors": compressed_tensors.take_weights,
    "fp8": narrow_floats.take_fp8_weights,
    "gptq": gptq_awq.take_gptq_weights,
    "mistral": narrow_floats.take_mistral_weights,
    "mlx": mlx.take_weights,
    "modelopt": narrow_floats.take_modelopt_weights,
    "mxfp4": narrow_floats.take_gpt_oss_weights,
}
# Older exports keep their settings in a file of their own, whose name tells the method.
_METHOD_FILES = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
}
_MISTRAL_FILE = "params.json"
CONFIG_FILES = ("config.json", *_METHOD_FILES, _MISTRAL_FILE)
_CONFIG_KEYS = ("quantization_config", "compression_config")
# Settings under "quantization" name no method, but one of their keys shows which it is.
_METHOD_KEYS = {"qformat_weight": "mistral", "bits": "mlx", "quant_method": None}

_PART = re.compile(
    r"(\.qweight|\.qzeros|weight_packed|(?P<scale>_scale_inv|(?<=weight)_(global_)?scale(_2)?))$"
)
# Float models use some of these names too, so they count only beside a `weight` of codes.
_SIBLING = re.compile(r"\.(scales?|biases|qscale_weight|SCB)$")
_NEVER_CODES = (*WIDE_FLOATS, "int64", "bool")


def join_weights(tensors: Tensors, path: pathlib.Path) -> tuple[dict[str, Any], Config]:
    """The tensors at `path`, with the parts of each weight as one QArray, and their settings."""
    if (found := _find_config(path.parent, tensors)) is None:
        return dict(tensors), {}
    file, config = found
    # Mistral's own format has another name for the scales of any scheme.
    others = {re.sub(r"\.qscale_weight$", ".weight_scale", name): x for name, x in tensors.items()}
    try:
        if len(others) < len(tensors):
            raise ValueError("a weight has both a qscale_weight and a weight_scale")
        joined = _SCHEMES[setting(config, "quant_method", _SCHEMES)](others, config)
        if twice := joined.keys() & others.keys():
            raise ValueError(f"the tensor {min(twice)!r} is stored both quantized and not")
        for name, x in others.items():
            is_codes = name.endswith((".weight", "_proj")) and _could_be_codes(x)
            if is_codes or _is_part(name, others):
                raise ValueError(f"the tensor {name!r} lacks the other parts of its weight")
    except (TypeError, ValueError) as error:
        raise ValueError(f"cannot load {path} as {file.name} describes it: {error}") from None
    return dict(sorted((others | joined).items())), config


def refuse_loose_parts(tree: Mapping[str, Any], path: object) -> None:
    """Without a config, codes and scales would pass for ordinary tensors."""
    for name, x in tree.items():
        if isinstance(x, Tensor) and _is_part(name, tree):
            raise ValueError(
                f"{path} has {name!r}, a part of a quantized weight, but no quantization_config "
                "says how to read it; put the model's own config.json beside the weights"
            )


def might_be_quantized(tensors: Tensors) -> bool:
    return any(_could_be_codes(x) or bitsandbytes.is_part(name) for name, x in tensors.items())


def _could_be_codes(x: object) -> bool:
    return isinstance(x, Tensor) and x.ndim > 1 and x.dtype.name not in _NEVER_CODES


def _is_part(name: str, tensors: Mapping[str, Any]) -> bool:
    if name.endswith("blocks"):
        return tensors[name].dtype == np.uint8 and name.removesuffix("blocks") + "scales" in tensors
    if bitsandbytes.is_part(name):
        return True
    if match := _SIBLING.search(name):
        return _could_be_codes(tensors.get(f"{name[: match.start()]}.weight"))
    if not (match := _PART.search(name)):
        return False
    codes = tensors.get(name[: match.start()] if match["scale"] else name)
    return codes is None or codes.dtype.name not in _NEVER_CODES


def config_places(model: dict[str, Any]) -> list[tuple[dict[str, Any], str]]:
    """Each object in a config.json that has quantization settings, and their key."""
    levels = [x for x in (model, model.get("text_config")) if isinstance(x, dict)]
    # MLX's "quantization" comes first, as the others may be left from the model that it converted.
    own = [(level, "quantization") for level in levels if _method_key(level.get("quantization"))]
    return own + [(level, key) for level in levels for key in _CONFIG_KEYS if key in level]


def _method_key(config: object) -> str | None:
    return next((key for key in _METHOD_KEYS if isinstance(config, dict) and key in config), None)


def _find_config(folder: pathlib.Path, tensors: Tensors) -> tuple[pathlib.Path, Config] | None:
    if config := _config_in(file := folder / "config.json"):
        return file, _with_method_file(config, folder)
    for name in _METHOD_FILES:
        if (folder / name).exists():
            return folder / name, _with_method_file({}, folder)
    # Beside a float model, a file of so common a name may be anything.
    if might_be_quantized(tensors) and (config := _config_in(file := folder / _MISTRAL_FILE)):
        return file, config
    return None


def _config_in(file: pathlib.Path) -> Config | None:
    if not file.exists() and not file.is_symlink():
        return None
    for level, key in config_places(model := read_json(file)):
        if config := level[key]:
            if not isinstance(config, dict):
                raise ValueError(f"{file}: {key} must be an object, not {config!r:.80}")
            if key == "quantization":
                method = _METHOD_KEYS[str(_method_key(config))]
                return {"quant_method": method, **config, mlx.MODEL_KEY: model}
            return config
    return None


def _with_method_file(config: Config, folder: pathlib.Path) -> Config:
    for name, method in _METHOD_FILES.items():
        if (folder / name).exists() and config.get("quant_method", method) == method:
            own = read_json(folder / name)
            own = own["quantization"] if isinstance(own.get("quantization"), dict) else own
            return {"quant_method": method, **own, **config}
    return config
