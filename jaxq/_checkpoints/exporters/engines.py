"""What vLLM 0.36 needs of a model's schemes, and what it misreads, going by its source."""

import collections
import json
import warnings
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxq._checkpoints.exporters import hf_base, hf_modules
from jaxq._checkpoints.exporters.checks import checked
from jaxq._checkpoints.exporters.exporter import Inputs
from jaxq._checkpoints.exporters.hf_base import Base
from jaxq._checkpoints.exporters.hf_modules import Schemes
from jaxq._checkpoints.schemes.common import E4M3
from jaxq._checkpoints.schemes.compressed_tensors import activation_formats
from jaxq._formats.format import Format, is_mx, without_rotation
from jaxq._qarray.qarray import QArray, leaves_of, with_leaves
from jaxq._trees.conventions import joined_family


class Layers(NamedTuple):
    """All by the names of weights.

    Attributes:
        tree: Every tensor.
        linear: The weights that could be quantized.
        schemes: For those that are, their entry of `config_groups`.
        inputs: For those whose activations are quantized too.
        rotations: For those that are rotated, the size.
        base: The model's config.
    """

    tree: Mapping[str, Any]
    linear: Collection[str]
    schemes: Schemes
    inputs: Mapping[str, Inputs]
    rotations: Mapping[str, int]
    base: Base


class Objection(NamedTuple):
    """`problem` follows the engine's name."""

    problem: str
    fix: str


# Their Linear layers have other names in a checkpoint than in the model.
_RENAMED = """
audio-spectrogram-transformer axk2 bailing_hybrid beit cohere_asr cohere_asr_v2 cosmos3_edge
cosmos3_omni d_fine deepseek_v4 deit depth_pro dinov2 dinov2_with_registers dory dots3_note ergo
ernie4_5_vl_moe exaone glm5_next glm5_next_text gradium_phonon_tts grounding-dino gte hrm_text
hy_v3 hy_v4 hy_v4_vl hy_v4_vl_text ijepa inkling2 inkling2_loop inkling2_loop_text inkling2_text
inkling_mm_model jina_embeddings_v3 kimi_k25 kimi_linear laguna lara_mini lfm3 lfm3_vl
lfm3_vl_vision liquid_codec llava_onevision1_5 llava_onevision1_5_vision lw_detr mask2former
maskformer minicpm5_moe minimax_m3_vl mistral_large4 mistral_large4_text mm-grounding-dino
molmo2 molmo2_text molmo3 molmo3_text nemo_speechlm nomic_bert oneformer ovis2_5 param2moe
phimoe pixio pp_doclayout_v3 pp_doclayout_v4 qianfan_ocr radio rf_detr rt_detr rt_detr_v2
sam3_tracker_video sapiens2 sarvam_moe segformer step3p7 swin timesfm2_5 tipsv2
tipsv2_text_model tipsv2_vision_model unlimited_ocr vision-text-dual-encoder vit vit_mae vit_msn
vivit
"""
# They make several layers of one weight as they load.
_SPLIT = """
depth_pro dinov2 dinov2_with_registers ernie4_5_vl_moe gradium_phonon_tts hrm_text
inkling_mm_model molmo2 molmo2_text molmo3 molmo3_text nemo_speechlm qianfan_ocr rf_detr
sapiens2 step3p7 tipsv2 tipsv2_text_model tipsv2_vision_model unlimited_ocr
"""
# Their initializers read the `weight` that a packed layer lacks.
_NEED_FLOAT_WEIGHTS = """
align altclip apertus1p5 blt bridgetower chinese_clip chinese_clip_vision_model clap clipseg
clvp cohere2_vision cvt d_fine data2vec-audio deepseek_vl deepseek_vl_hybrid deimv2 depth_pro
dinov2 dinov2_with_registers dinov3_vit falcon falcon_mamba fastspeech2_conformer
fastspeech2_conformer_with_hifigan gemma3 gpt_bigcode grounding-dino groupvit hiera ijepa
kosmos-2 lfm2_vl llava_onevision longcat_flash longt5 lw_detr mamba mamba2 mask2former mgp-str
mlcd mlcd_vision_model mm-grounding-dino modernbert modernbert-decoder modernvbert mt5 nanochat
neomme neucodec oneformer owlv2 owlvit paligemma pe_audio phi4_multimodal pi0 pi05
pp_doclayout_v3 pp_doclayout_v4 pvt pvt_v2 radio recurrent_gemma rf_detr rt_detr rt_detr_v2 rwkv
sam3_lite_text sam3_lite_text_text_model sapiens2 seamless_m4t seamless_m4t_v2 seggpt siglip
siglip2 siglip2_vision_model siglip_vision_model swiftformer swin2sr switch_transformers t5
t5gemma2 timesformer tipsv2 tipsv2_vision_model udop ultravbert umt5 unispeech unispeech-sat
videoprism videoprism_vision_model vitdet vjepa2 wav2vec2 wav2vec2-bert wav2vec2-conformer wavlm
xclip xcodec xcodec2 xlstm
"""
RENAMED, SPLIT, NEED_FLOAT_WEIGHTS = (
    frozenset(kinds.split()) for kinds in (_RENAMED, _SPLIT, _NEED_FLOAT_WEIGHTS)
)


# transformers decodes a model's stacked experts by the first group that mentions experts, and only
# its FP8 decoder lets floats through. This group selects that decoder, and matches no module.
_FOR_FLOAT_EXPERTS = {
    "format": "float-quantized",
    "weights": {"num_bits": 8, "type": "float", "symmetric": True, "strategy": "channel"},
    "input_activations": None,
    "targets": ["re:experts_stay_in_floats$"],
}
_FOR_EXPERTS = "give the experts int4-g32 or int8 with float activations, or fp8"


def loadable(config: dict[str, Any], layers: Layers) -> dict[str, Any]:
    """The settings of config.json with which it loads. Other engines pass over the additions."""
    experts, dense = _experts(layers), _dense(layers)
    if experts and experts.isdisjoint(layers.schemes):
        groups = {"experts_in_floats": _FOR_FLOAT_EXPERTS} | config["config_groups"]
        config = config | {"config_groups": groups}
    if _decodes_on_loading(layers):
        return {"quantization_config": config | {"dequantize": True}}
    settings: dict[str, Any] = {"quantization_config": config}
    # Packed MX and NVFP4 layers decode to bfloat16, whatever the rest of the model is.
    if any(scheme["format"][:2] in ("mx", "nv") for scheme in dense.values()):
        keys = {"dtype"} | ({"torch_dtype"} & layers.base.config.keys())
        settings |= dict.fromkeys(sorted(keys), "bfloat16")
    return settings


def transformers_objections(layers: Layers) -> Iterator[Objection]:
    if split := SPLIT.intersection(layers.base.settings("model_type")):
        problem = f"splits a weight of {min(split)} as it loads, which fails in a quantized model"
        yield Objection(problem, "keep this model in floats there")
    for name in layers.rotations:
        yield Objection(f"ignores rotations, such as that of {name!r}", "use a format with no -hN")
    yield from _about_experts(_experts(layers), layers.schemes)
    if not _decodes_on_loading(layers):
        yield from _about_packed_modules(layers)


def _experts(layers: Layers) -> set[str]:
    """Those that it joins into stacks."""
    joins = hf_base.are_restacked(layers.base)
    return {name for name in layers.linear if joins and hf_modules.is_expert(name)}


def _dense(layers: Layers) -> Schemes:
    experts = _experts(layers)
    return {name: scheme for name, scheme in layers.schemes.items() if name not in experts}


def _is_mixed(schemes: Schemes) -> bool:
    return len({*map(json.dumps, schemes.values())}) > 1


def _decodes_on_loading(layers: Layers) -> bool:
    """That works for every model, but knows one format besides the experts', and no activations."""
    has_inputs = any(scheme["input_activations"] for scheme in layers.schemes.values())
    return not has_inputs and not _is_mixed(_dense(layers))


def _about_experts(experts: Collection[str], schemes: Schemes) -> Iterator[Objection]:
    used = {name: schemes[name] for name in experts if name in schemes}
    for scheme in used.values():
        weights = scheme["weights"]
        if weights["strategy"] == "tensor_group" or not weights["symmetric"]:
            yield Objection("misreads NVFP4 and asymmetric experts", _FOR_EXPERTS)
        elif scheme["format"] == "mxfp8-quantized" or weights["strategy"] == "block":
            yield Objection("cannot load experts in FP8 with groups or blocks", _FOR_EXPERTS)
        elif scheme["format"] == "int-quantized":
            yield Objection("cannot load int8 experts with int8 activations", _FOR_EXPERTS)
    is_packed = any(scheme["format"] != "float-quantized" for scheme in used.values())
    if _is_mixed(used) or (is_packed and len(used) < len(experts)):
        yield Objection("has one format for a model's experts", "quantize all the experts alike")


def _about_packed_modules(layers: Layers) -> Iterator[Objection]:
    kinds, dense = set(layers.base.settings("model_type")), _dense(layers)
    is_packed = any("pack" in scheme["format"] for scheme in dense.values())
    if is_packed and (needs_floats := kinds & NEED_FLOAT_WEIGHTS):
        yield Objection(
            f"cannot load {min(needs_floats)} with packed weights in several formats or beside "
            "quantized activations",
            "use fp8, int8 on both sides, or one format alone",
        )
    left = [n for n in layers.linear if n not in layers.schemes and not hf_modules.head_of(n)]
    if (left or _is_mixed(dense)) and (renamed := kinds & RENAMED):
        yield Objection(
            f"renames the layers of {min(renamed)}, and then misses the config's names for them",
            "give all the Linear layers one format, or leave activations in floats and use one "
            "format for some",
        )


def needed_inputs(weights: Mapping[str, QArray], given: Collection[str]) -> dict[str, Inputs]:
    """It has FP8 experts only with FP8 activations."""
    needed = {
        name: Inputs(Format.parse(activation_formats(q)[0]))
        for name, q in weights.items()
        if q.format.element == E4M3 and not is_mx(q.format)
        if hf_modules.is_expert(name) and name not in given
    }
    if needed:
        warnings.warn(
            f"vLLM needs quantized activations for experts such as {min(needed)!r}, so the config "
            f"asks for dynamic {needed[min(needed)].format} there; engine='transformers' does not",
            stacklevel=2,
        )
    return needed


def vllm_objections(layers: Layers) -> Iterator[Objection]:
    yield from _about_families(layers)
    for name, scheme in layers.schemes.items():
        yield from _about_scheme(name, layers.tree[name].format, scheme)
    for name in layers.rotations:
        if f"{hf_modules.module_of(name)}.bias" in layers.tree:
            problem = f"rotates only layers with no bias, and {name!r} has one"
            yield Objection(problem, "give it a format with no -hN")


def _about_scheme(name: str, format: Format, scheme: dict[str, Any]) -> Iterator[Objection]:
    layout, weights, inputs = scheme["format"], scheme["weights"], scheme["input_activations"]
    is_expert = hf_modules.is_expert(name)
    if inputs is None:
        if layout == "mxfp8-quantized" or (layout.startswith("mxfp4") and not is_expert):
            yield Objection(
                f"rounds the activations of {name!r} to {format} too, on a Blackwell GPU",
                f"ask for that with --activations {without_rotation(format)}, or use "
                + ("fp8" if layout == "mxfp8-quantized" else "nvfp4 or int4-g32"),
            )
    elif is_expert and weights["type"] == "int":
        kind = layout, weights["strategy"], inputs["strategy"], inputs["symmetric"]
        if kind != ("int-quantized", "channel", "token", True):
            yield Objection(
                f"has no kernel for the expert {name!r} in {format} with such activations",
                "leave the activations in floats, or use fp8 on both sides",
            )
    elif is_expert and layout == "float-quantized":
        if (weights["strategy"] == "tensor") != (inputs["strategy"] == "tensor"):
            yield Objection(
                f"has no kernel for the expert {name!r} in {format} with such activations",
                "use fp8 with dynamic fp8 activations, or fp8-tensor on both sides",
            )
    elif layout == "pack-quantized" and not inputs["symmetric"]:
        yield Objection(
            f"has no scheme for {name!r} in {format} with asymmetric activations",
            "use int8 activations, or int8 weights with no groups",
        )


def _about_families(layers: Layers) -> Iterator[Objection]:
    tree, linear, schemes, inputs, rotations, _ = layers

    def described(name: str) -> str:
        activations = f" with {inputs[name].format} activations" if name in inputs else ""
        return f"{name!r} is {tree[name].format if name in schemes else 'floats'}{activations}"

    for first, *others in _families(linear, hf_modules.layer_family):
        for name in others:
            if any(each.get(name) != each.get(first) for each in (schemes, rotations)):
                yield Objection(
                    f"runs layers that it joins in one format, but {described(first)} and "
                    f"{described(name)}",
                    "give them the same rule",
                )


def watching_tensor_scales(
    weights: Mapping[str, QArray], refuse: Callable[[Objection], Exception]
) -> dict[str, QArray]:
    """Raises as the scales are written, since reading one may mean quantizing its weight."""
    first: dict[Hashable, tuple[str, np.ndarray]] = {}

    def watched(name: str, q: QArray) -> QArray:
        def compare(scale: np.ndarray) -> None:
            other, known = first.setdefault(joined_family(name), (name, scale))
            if known != scale:
                raise refuse(
                    Objection(
                        f"keeps one tensor scale for layers that it joins, but {other!r} and "
                        f"{name!r} have their own",
                        "quantize the floats with quantize_tree(..., share_scales=True), with fit "
                        "or with `jaxq convert`",
                    )
                )

        scale = leaves_of(q).tensor_scale
        return q if scale is None else with_leaves(q, tensor_scale=checked(scale, compare))

    return {name: watched(name, q) for name, q in weights.items()}


def _families(names: Collection[str], family: Callable[[str], Hashable]) -> list[list[str]]:
    members = collections.defaultdict(list)
    for name in sorted(names):
        members[family(name)].append(name)
    return list(members.values())
