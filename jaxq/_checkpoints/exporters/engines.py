"""What transformers and vLLM need of a compressed-tensors model, and what each would misread.

The facts about vLLM come from the source of its release 0.36. Those about transformers are tested.
"""

import json
import warnings
from collections.abc import Collection, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxq._checkpoints.exporters import hf_base, hf_modules
from jaxq._checkpoints.exporters.exporter import checked
from jaxq._checkpoints.exporters.hf_base import Base
from jaxq._checkpoints.exporters.hf_modules import Schemes
from jaxq._checkpoints.schemes.common import E4M3
from jaxq._checkpoints.schemes.compressed_tensors import Activations, activation_formats
from jaxq._formats.format import Format, is_mx
from jaxq._qarray.qarray import QArray, leaves_of, split, with_leaves
from jaxq._qarray.transforms import Transform
from jaxq._trees.conventions import joined_family

# Model types of transformers, as benchmarks/survey_transformers.py prints them.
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

# transformers decodes a model's stacked experts by the first group that mentions experts, and only
# its FP8 decoder lets floats through. This group selects that decoder, and matches no module.
_FOR_FLOAT_EXPERTS = {
    "format": "float-quantized",
    "weights": {"num_bits": 8, "type": "float", "symmetric": True, "strategy": "channel"},
    "input_activations": None,
    "targets": ["re:experts_stay_in_floats$"],
}
_FOR_EXPERTS = "give the experts int4-g32 or int8 with float activations, or fp8"
_FOR_TRANSFORMS = "give it a format with no -hN"
_FOR_TENSOR_SCALES = "quantize with quantize_tree(..., share_scales=True), fit or `jaxq convert`"


class Layers(NamedTuple):
    """The model that is to be written. Everything is keyed by the names of weights.

    Attributes:
        tree: Every tensor.
        linear: The weights that could be quantized.
        schemes: For those that are, their entry of `config_groups`.
        inputs: For those whose activations are quantized too.
        transforms: For those that have any, their transforms.
        base: The model's config.
    """

    tree: Mapping[str, Any]
    linear: Collection[str]
    schemes: Schemes
    inputs: Mapping[str, Activations]
    transforms: Mapping[str, list[Transform]]
    base: Base


class Objection(NamedTuple):
    """Why an engine would misread a model. In a message, `problem` follows the engine's name."""

    problem: str
    fix: str


def check(layers: Layers, engine: str | None) -> None:
    """Refuses what the engine, or with None any engine, would misread."""
    for each, objections in ENGINES.items():
        if engine in (None, each) and (objection := next(objections(layers), None)):
            raise _refusal(layers, each, objection)


def _refusal(layers: Layers, engine: str, objection: Objection) -> Exception:
    (other,) = ENGINES.keys() - {engine}
    other_reads_it = next(ENGINES[other](layers), None) is None
    return ValueError(
        f"{'vLLM' if engine == 'vllm' else engine} {objection.problem}; {objection.fix}"
        + f". For {other} alone, pass engine={other!r} or --engine {other}" * other_reads_it
    )


def config_settings(config: dict[str, Any], layers: Layers) -> dict[str, Any]:
    """What transformers needs in config.json to load the model. vLLM ignores the additions."""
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


def _transformers_objections(layers: Layers) -> Iterator[Objection]:
    if kinds := _model_types(layers, _SPLIT):
        problem = f"splits a weight of {min(kinds)} as it loads, which fails in a quantized model"
        yield Objection(problem, "keep this model in floats there")
    for name, (transform, *_) in layers.transforms.items():
        problem = f"ignores transforms of a layer's input, and {name!r} is {transform.name}"
        yield Objection(problem, _FOR_TRANSFORMS)
    yield from _objections_to_experts(_experts(layers), layers.schemes)
    if not _decodes_on_loading(layers):
        yield from _objections_to_packed_layers(layers)


def _model_types(layers: Layers, among: str) -> set[str]:
    return {*layers.base.settings("model_type")} & {*among.split()}


def _experts(layers: Layers) -> set[str]:
    """The weights that transformers joins into stacks."""
    joins = hf_base.joins_experts(layers.base)
    return {name for name in layers.linear if joins and hf_modules.is_expert(name)}


def _dense(layers: Layers) -> Schemes:
    experts = _experts(layers)
    return {name: scheme for name, scheme in layers.schemes.items() if name not in experts}


def _is_mixed(schemes: Schemes) -> bool:
    return len({*map(json.dumps, schemes.values())}) > 1


def _decodes_on_loading(layers: Layers) -> bool:
    """Whether transformers can dequantize as it loads, which works for every model type.

    It can with one format besides the experts', and no quantized activations.
    """
    has_inputs = any(scheme["input_activations"] for scheme in layers.schemes.values())
    return not has_inputs and not _is_mixed(_dense(layers))


def _objections_to_experts(experts: Collection[str], schemes: Schemes) -> Iterator[Objection]:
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


def _objections_to_packed_layers(layers: Layers) -> Iterator[Objection]:
    dense = _dense(layers)
    is_packed = any("pack" in scheme["format"] for scheme in dense.values())
    if is_packed and (needs_floats := _model_types(layers, _NEED_FLOAT_WEIGHTS)):
        yield Objection(
            f"cannot load {min(needs_floats)} with packed weights in several formats or beside "
            "quantized activations",
            "use fp8, int8 on both sides, or one format alone",
        )
    left = [n for n in layers.linear if n not in layers.schemes and not hf_modules.head_of(n)]
    if (left or _is_mixed(dense)) and (renamed := _model_types(layers, _RENAMED)):
        yield Objection(
            f"renames the layers of {min(renamed)}, and then misses the config's names for them",
            "give all the Linear layers one format, or leave activations in floats and use one "
            "format for some",
        )


def vllm_expert_activations(
    weights: Mapping[str, QArray], given: Collection[str]
) -> dict[str, Activations]:
    """vLLM runs FP8 experts only on FP8 activations, so this adds those that are not `given`."""
    needed = {
        name: Activations(Format.parse(activation_formats(q)[0]))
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


def _vllm_objections(layers: Layers) -> Iterator[Objection]:
    yield from _objections_to_joined_layers(layers)
    for name, scheme in layers.schemes.items():
        yield from _objections_to_scheme(name, split(layers.tree[name])[0].format, scheme)
    for name, transforms in layers.transforms.items():
        has_bias = f"{hf_modules.module_of(name)}.bias" in layers.tree
        mixes_outputs = any(each.run and each.run[0] != -1 for each in transforms)
        if has_bias or mixes_outputs or hf_modules.is_expert(name):
            yield Objection(
                "transforms only the inputs of Linear layers that have no bias and are no experts, "
                f"so {name!r} cannot be {transforms[0].name} as it is",
                _FOR_TRANSFORMS,
            )


def _objections_to_scheme(name: str, format: Format, scheme: dict[str, Any]) -> Iterator[Objection]:
    layout, weights, inputs = scheme["format"], scheme["weights"], scheme["input_activations"]
    is_expert = hf_modules.is_expert(name)
    if inputs is None:
        if layout == "mxfp8-quantized" or (layout.startswith("mxfp4") and not is_expert):
            yield Objection(
                f"rounds the activations of {name!r} to {format} too, on a Blackwell GPU",
                f"ask for that with --activations {format}, or use "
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


def _objections_to_joined_layers(layers: Layers) -> Iterator[Objection]:
    tree, linear, schemes, inputs, transforms, _ = layers

    def described(name: str) -> str:
        activations = f" with {inputs[name].format} activations" if name in inputs else ""
        return f"{name!r} is {tree[name].format if name in schemes else 'floats'}{activations}"

    firsts: dict[Hashable, str] = {}
    for name in sorted(linear):
        first = firsts.setdefault(hf_modules.vllm_layer(name), name)
        if any(each.get(name) != each.get(first) for each in (schemes, transforms)):
            yield Objection(
                f"runs layers that it joins in one format, but {described(first)} and "
                f"{described(name)}",
                "give them the same rule",
            )


def with_tensor_scales_checked(weights: Mapping[str, QArray], layers: Layers) -> dict[str, QArray]:
    """vLLM keeps one tensor scale for layers that it joins.

    They are compared as they are written, since reading one may mean quantizing its weight.
    """
    first: dict[Hashable, tuple[str, np.ndarray]] = {}

    def watched(name: str, q: QArray) -> QArray:
        def compare(scale: np.ndarray) -> None:
            other, known = first.setdefault(joined_family(name), (name, scale))
            if known != scale:
                problem = (
                    f"keeps one tensor scale for layers that it joins, but {other!r} and {name!r} "
                    "have their own"
                )
                raise _refusal(layers, "vllm", Objection(problem, _FOR_TENSOR_SCALES))

        scale = leaves_of(q).tensor_scale
        return q if scale is None else with_leaves(q, tensor_scale=checked(scale, compare))

    return {name: watched(name, q) for name, q in weights.items()}


ENGINES = {"transformers": _transformers_objections, "vllm": _vllm_objections}
