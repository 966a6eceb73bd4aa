"""Writing a Hugging Face folder in the layouts of the compressed-tensors library.

The config quantizes no activations, so integers are always `pack-quantized`: vLLM takes
`int-quantized` only together with 8-bit activations.
"""

import collections
import dataclasses
import functools
import json
import pathlib
import re
import shutil
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxq._checkpoints.containers import safetensors_file
from jaxq._checkpoints.destination import drafting
from jaxq._checkpoints.layouts import bits
from jaxq._checkpoints.layouts.compressed_tensors import reciprocal
from jaxq._checkpoints.layouts.select import CONFIG_FILES, config_places
from jaxq._checkpoints.layouts.weights import E4M3, FLOATS
from jaxq._checkpoints.limits import read_json
from jaxq._checkpoints.plan import Plan
from jaxq._checkpoints.tensor import Checkpoint, Tensor, Tensors, in_memory
from jaxq._formats.format import element_of
from jaxq._numerics import blocks
from jaxq._qarray import structure
from jaxq._qarray.qarray import QArray
from jaxq._transforms.conventions import Role
from jaxq._transforms.quantize_tree import Step

CONFIG_FILE, WEIGHTS_FILE = "config.json", "model.safetensors"

_CARRIED = re.compile(r"(?i).*\.(json|txt|model|tiktoken|jinja|py|md|spm|vocab)|licen[cs]e|notice")
_ACTIVATION_SCALES = (".input_scale", ".input_global_scale", ".input_zero_point")
# Engines build these as plain layers, whatever the config says.
_KEPT_IN_FLOAT = re.compile(r"(^|\.)(lm_head|embed_out|gate|router|shared_expert_gate)\.weight$")
# vLLM joins the weights of each kind in a module, and keeps one NVFP4 tensor scale for them.
_FUSED = {
    **dict.fromkeys(["q_proj", "k_proj", "v_proj"], "attention"),
    **dict.fromkeys(["q_a_proj", "kv_a_proj_with_mqa"], "latent"),
    **dict.fromkeys(["gate_proj", "up_proj", "w1", "w3"], "gated"),
}
_MICROSCALED = {
    "mxfp4": ("mxfp4-pack-quantized", "group", "torch.uint8"),
    "mxfp8": ("mxfp8-quantized", "group", "torch.uint8"),
    "nvfp4": ("nvfp4-pack-quantized", "tensor_group", "torch.float8_e4m3fn"),
}
_CHOICES = "int2 to int8 by channel or -gN, fp8, fp8-tensor, fp8-gNxM, mxfp8, mxfp4 or nvfp4"


def is_carried(name: str) -> bool:
    """Whether a file beside the weights, such as a tokenizer's, is copied as it is."""
    replaced = name in CONFIG_FILES or name.endswith(".index.json")
    return bool(_CARRIED.fullmatch(name)) and not replaced and not name.startswith(".")


def exportable(source: Checkpoint, name: str) -> Checkpoint:
    tree, folder = source.tree, source.folder
    is_flat = isinstance(tree, dict) and all(
        isinstance(key, str) and isinstance(x, Tensor | QArray) for key, x in tree.items()
    )
    if not is_flat or folder is None or not (folder / CONFIG_FILE).is_file():
        raise ValueError(
            f"--to compressed-tensors needs a Hugging Face model, and {name} is not safetensors "
            "weights with their config.json beside them"
        )
    kept = {key: x for key, x in tree.items() if not key.endswith(_ACTIVATION_SCALES)}
    return dataclasses.replace(source, tree=kept)


def adapted(plan: Plan) -> Plan:
    """A bare format takes only the layers that engines can load quantized."""
    if plan.float_dtype is not None:
        raise ValueError(f"--to compressed-tensors takes {_CHOICES}, not {plan.float_dtype}")
    steps = []
    for step in plan.steps:
        path, rule = step.leaf.path, step.rule
        is_linear = (
            step.use.role is Role.WEIGHT
            and step.use.axes == (1,)
            and _is_matrix(path, step.leaf.value)
        )
        if step.quantizes and rule and rule.pattern == "*":
            keep = not is_linear or _KEPT_IN_FLOAT.search(path)
            step = dataclasses.replace(step, rule=None) if keep else step
        elif not is_linear and (step.quantizes or isinstance(step.leaf.value, QArray)):
            raise ValueError(
                f"--to compressed-tensors quantizes only Linear layers, and {path!r} is not the "
                "weight of one; leave it in floats"
            )
        steps.append(step)
    if any(step.quantizes for step in plan.steps) and not any(step.format for step in steps):
        raise ValueError(
            "--to compressed-tensors quantizes only Linear layers, with [out, in] weights, and "
            "this model has none to quantize"
        )
    return dataclasses.replace(plan, steps=_with_shared_scales(steps))


def _is_matrix(name: str, x: Any) -> bool:
    return name.endswith(".weight") and len(x.shape) == 2


@dataclasses.dataclass(frozen=True)
class _FusedStep(Step):
    peak: Callable[[], jax.Array] = dataclasses.field(kw_only=True)

    def apply(self, key: jax.Array | None = None) -> Any:
        """One more row, which holds the largest magnitude of them all, sets the tensor scale."""
        x = self.leaf.value
        if not isinstance(x, jax.core.Tracer):
            x = jnp.pad(x, [(0, 1), (0, 0)], constant_values=self.peak().astype(x.dtype))
        q = Step(dataclasses.replace(self.leaf, value=x), self.use, self.rule).apply(key)
        return structure.slice_axis(q, 0, 0, self.leaf.value.shape[0])


def _with_shared_scales(steps: list[Step]) -> list[Step]:
    families = collections.defaultdict(list)
    for index, step in enumerate(steps):
        parent, _, module = step.leaf.path.removesuffix(".weight").rpartition(".")
        if module in _FUSED and step.quantizes and step.format and step.format.two_level:
            families[parent, _FUSED[module]].append(index)
    shared = list(steps)
    for family in families.values():
        peak = functools.cache(functools.partial(_peak, [steps[i].leaf.value for i in family]))
        for i in family:
            shared[i] = _FusedStep(steps[i].leaf, steps[i].use, steps[i].rule, peak=peak)
    return shared


def _peak(weights: list[Tensor]) -> jax.Array:
    return jnp.asarray(max(float(jnp.abs(weight.read()).max(initial=0)) for weight in weights))


@dataclasses.dataclass(frozen=True)
class ModelFolder:
    tensors: Tensors
    metadata: dict[str, Any]
    config: bytes
    carried: list[pathlib.Path]

    def nbytes(self) -> int:
        others = len(self.config) + sum(file.stat().st_size for file in self.carried)
        return safetensors_file.file_size(self.tensors, self.metadata) + others

    def write(self, path: pathlib.Path, *, replace: bool) -> None:
        with drafting(path, WEIGHTS_FILE, replace=replace) as draft:
            draft.mkdir()
            for file in self.carried:
                shutil.copyfile(file, draft / file.name)
            (draft / CONFIG_FILE).write_bytes(self.config)
            safetensors_file.write_tensors(draft / WEIGHTS_FILE, self.tensors, self.metadata)


def model_folder(tree: dict[str, Any], source: Checkpoint) -> ModelFolder:
    assert source.folder is not None
    tensors: Tensors = {}
    modules: dict[str, list[str]] = {}  # by scheme
    for name, x in tree.items():
        if not isinstance(x, QArray):
            tensors[name] = x
            continue
        scheme = _scheme(name, x)
        modules.setdefault(json.dumps(scheme), []).append(name.removesuffix(".weight"))
        tensors |= {name + suffix: part for suffix, part in _parts(x, scheme["format"]).items()}
    if not modules:
        raise ValueError(f"--to compressed-tensors needs a --format: {_CHOICES}")
    in_floats = {
        name.removesuffix(".weight")
        for name, x in tree.items()
        if isinstance(x, Tensor) and _is_matrix(name, x)
    }
    if not isinstance(tree.get("lm_head.weight"), QArray):  # if tied, it has no tensor of its own
        in_floats.add("lm_head")
    config = read_json(source.folder / CONFIG_FILE)
    for level, key in config_places(config):
        del level[key]
    config["quantization_config"] = _config(modules, sorted(in_floats))
    return ModelFolder(
        tensors,
        {"format": "pt"} | source.metadata,
        (json.dumps(config, indent=2) + "\n").encode(),
        sorted(f for f in source.folder.iterdir() if is_carried(f.name) and f.is_file()),
    )


def _config(modules: dict[str, list[str]], ignored: list[str]) -> dict[str, Any]:
    # vLLM finds a layer by its class more surely than by a name, but not an output head.
    by_class = len(modules) == 1 and not any("lm_head" in names for names in modules.values())
    groups = [
        json.loads(scheme) | {"targets": ["Linear"] if by_class else names}
        for scheme, names in modules.items()
    ]
    formats = {group["format"] for group in groups}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": {f"group_{i}": group for i, group in enumerate(groups)},
        "ignore": ignored,
        "kv_cache_scheme": None,
        "version": "0.21.0",  # the release whose layouts these are
    }


def _scheme(name: str, q: QArray) -> dict[str, Any]:
    format, element = q.format, element_of(q.format)
    along, across = format.block
    weights: dict[str, Any] = {
        "num_bits": element.bits,
        "type": "int" if element.is_integer else "float",
        "symmetric": q._zero_point is None,
        "strategy": {(0, 1): "channel", (0, 0): "tensor"}.get(format.block, "group"),
        "group_size": along if across == 1 and along else None,
        "dynamic": False,
    }
    layout, is_plain = None, format.scale_dtype in FLOATS and q._offset is None
    if str(format) in _MICROSCALED:
        layout, weights["strategy"], weights["scale_dtype"] = _MICROSCALED[str(format)]
    elif is_plain and element.is_integer and element.bits > 1 and across == 1:
        layout = "pack-quantized"
    elif is_plain and element.name == E4M3 and (along > 0) == (across > 1):
        layout = "float-quantized"
        if along:
            weights |= {"strategy": "block", "block_structure": [across, along]}
    wide = q._zero_point is not None and q._zero_point.dtype.itemsize > 1
    uncentered = not element.signed and q._zero_point is None and not q._layout.centered
    if layout is None or wide or uncentered:
        raise ValueError(
            f"compressed-tensors has no layout for {name!r} in {format}; use {_CHOICES}"
        )
    if q._order is not None:
        raise ValueError(f"compressed-tensors no longer holds act-order weights, such as {name!r}")
    packed_axis = -1 if element.bits < 8 else None
    if (q.block_shape, q._layout.packed_axis) != (
        blocks.block_shape(q.shape, [1], format.block),
        packed_axis,
    ):
        raise ValueError(f"compressed-tensors needs the blocks of {name!r} along its last axis")
    if weights["group_size"] and q.shape[1] % along:
        raise ValueError(
            f"compressed-tensors needs whole groups, and {name!r} has {q.shape[1]} inputs, which "
            f"{along} does not divide; choose another group size, or pass --rule '{name}=none'"
        )
    return {"format": layout, "weights": weights, "input_activations": None}


def _parts(q: QArray, layout: str) -> Tensors:
    """By what follows the weight's name."""
    if layout == "pack-quantized":
        return _integer_parts(q)
    scale = q._scale.reshape((1,)) if q.format.block == (0, 0) else q._scale
    if element_of(q.format).bits == 8:
        return {"": q._data.view(E4M3), "_scale": scale}
    if q._tensor_scale is None:
        return {"_packed": q._data, "_scale": scale}
    divisor = q._tensor_scale.reshape((1,)).map(reciprocal, (1,), np.float32)
    return {"_packed": q._data, "_scale": scale.view(E4M3), "_global_scale": divisor}


def _integer_parts(q: QArray) -> Tensors:
    """Codes and zero points are stored plus 2**(bits - 1), which unsigned ones are already."""
    element, (rows, columns) = element_of(q.format), q.shape
    width = element.bits

    def codes(data: np.ndarray) -> np.ndarray:
        data = data.view(np.uint8)
        return bits.words(bits.flip_signs(data, width, columns) if element.signed else data)

    def zero_points(points: np.ndarray) -> np.ndarray:
        unsigned = points.view(np.uint8) + np.uint8(-element.lowest)
        return bits.words(bits.pack(unsigned.T, width)).T

    parts = {
        "_packed": q._data.map(codes, (rows, bits.word_count(columns, width)), np.int32),
        "_scale": q._scale,
        "_shape": in_memory(np.array(q.shape, np.int64)),
    }
    if q._zero_point is not None:
        shape = (bits.word_count(rows, width), q._scale.shape[1])
        parts["_zero_point"] = q._zero_point.map(zero_points, shape, np.int32)
    return parts
