"""Reads a decoder's `config.json` as transformers does, and refuses one with anything left over."""

import dataclasses
import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxq._trees.paths import listed

# Keys that do not change the logits of a text.
_IRRELEVANT = re.compile(
    r"_.*|.*(_token_(id|index)|dropout|pdrop|version)|summary_.*|unsloth_.*|transformers\.js_config"
    r"|architectures|(torch_)?dtype|initializer_range|use_cache|cache_implementation|model_type"
    r"|pretraining_tp|is_llama_config|task_specific_params|(quantization|compression)(_config)?"
    r"|n_ctx|reorder_and_upcast_attn|gradient_checkpointing|id2label|label2id|do_sample|max_length"
    r"|n_special|predict_special_tokens|output_(past|attentions|hidden_states)|max_sequence_length"
    # A config that was saved whole has those of transformers' base class, and of generating.
    r"|return_dict(_in_generate)?|chunk_size_feed_forward|problem_type|is_decoder|finetuning_task"
    r"|torchscript|use_bfloat16|tf_legacy_loss|tie_encoder_decoder|cross_attention_hidden_size"
    r"|tokenizer_class|prefix|min_length|early_stopping|num_(beams|beam_groups|return_sequences)"
    r"|.*_penalty|temperature|top_[kp]|typical_p|.*ngram_size|bad_words_ids|.*suppress_tokens"
    r"|output_scores|remove_invalid_values"
)
_GEMMA = {
    **{"head_dim": 256, "tie_word_embeddings": True, "hidden_activation": "gelu_pytorch_tanh"},
    **{"num_attention_heads": 8, "num_key_value_heads": 4, "num_hidden_layers": 26},
    **{"hidden_size": 2304, "intermediate_size": 9216, "vocab_size": 256000},
    **{"query_pre_attn_scalar": 256, "sliding_window": 4096, "max_position_embeddings": 8192},
}
_QWEN = {"use_sliding_window": False, "sliding_window": 4096, "max_window_layers": 28}
_QWEN |= {"num_key_value_heads": 32, "max_position_embeddings": 32768}
# By model type, transformers' defaults where they are not Llama's.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {},
    "mistral": {
        "sliding_window": 4096,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
    },
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
    "gemma": {
        **{"head_dim": 256, "tie_word_embeddings": True, "hidden_act": "gelu_pytorch_tanh"},
        **{"num_key_value_heads": 16, "max_position_embeddings": 8192},
    },
    "gemma2": _GEMMA | {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
    "gemma3_text": _GEMMA
    | {"vocab_size": 262208, "rope_theta": 1e6, "max_position_embeddings": 131072},
    "gpt2": {"tie_word_embeddings": True},
}
ACTIVATIONS = "silu", "swish", "relu", "gelu", "gelu_new", "gelu_pytorch_tanh"


@dataclasses.dataclass(frozen=True, eq=False)
class Rope:
    """`base`, `kind` and `factor` are the config's. `gain` multiplies what `frequencies` turn."""

    base: float
    kind: str
    factor: float
    original_positions: int | None
    frequencies: np.ndarray
    gain: float


@dataclasses.dataclass(frozen=True, eq=False)
class Layer:
    """One layer's attention."""

    scale: float
    window: int | None = None
    rope: Rope | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Config:
    """A decoder. `biased` names the projections that have a bias."""

    family: str
    vocabulary: int
    positions: int
    width: int
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    layers: tuple[Layer, ...]
    activation: str
    epsilon: float
    is_tied: bool
    biased: tuple[str, ...] = ()
    attention_cap: float | None = None
    logit_cap: float | None = None


class _Keys:
    """Hands out each key of a config, and knows which were never asked for."""

    def __init__(self, given: Mapping[str, Any], defaults: Mapping[str, Any] = {}) -> None:
        self._values, self._unread = {**defaults, **given}, set(given)

    def get(self, key: str, kind: Any, default: Any = ...) -> Any:
        self._unread.discard(key)
        value: Any = self._values.get(key)
        if value is None and default is not ...:
            return default
        kinds = (int, float) if kind is float else (kind,)
        if type(value) not in kinds or (kind in (int, float) and not 0 <= value < math.inf):
            raise ValueError(f"{key} is {value!r:.60}, where {kind.__name__} is needed")
        return value

    def size(self, key: str, default: Any = ...) -> Any:
        if (value := self.get(key, int, default)) is not None and not 0 < value < 1 << 31:
            raise ValueError(f"{key} is {value}, which is no size")
        return value

    def require(self, **usual: Any) -> None:
        """These keys may be absent or null, or have their usual values."""
        for key, value in usual.items():
            self._unread.discard(key)
            if self._values.get(key) not in (None, value):
                raise ValueError(f"{key} is {self._values[key]!r:.60}, and only {value!r} is known")

    def ignore(self, *keys: str) -> None:
        self._unread -= set(keys)

    def finish(self) -> None:
        self.require(add_cross_attention=False, is_encoder_decoder=False, pruned_heads={})
        if unknown := sorted(key for key in self._unread if not _IRRELEVANT.fullmatch(key)):
            raise ValueError(f"the meaning of {listed(list(map(repr, unknown)))} is not known")


def read_config(settings: Mapping[str, Any]) -> Config:
    if settings.get("model_type") == "gemma3":  # only its language model is run
        outer = _Keys(settings)
        inner = outer.get("text_config", dict)
        outer.ignore("vision_config", "mm_tokens_per_image")
        tied = {"tie_word_embeddings": outer.get("tie_word_embeddings", bool, True)}
        outer.finish()
        settings = {"model_type": "gemma3_text"} | inner | tied
    if not isinstance(family := settings.get("model_type"), str) or family not in _DEFAULTS:
        raise ValueError(f"model_type is {family!r:.60}, not one of {', '.join(_DEFAULTS)}, gemma3")
    keys = _Keys(settings, _DEFAULTS[family])
    config = _gpt2(keys) if family == "gpt2" else _llama_like(keys, family)
    keys.finish()
    if config.activation not in ACTIVATIONS:
        raise ValueError(
            f"the activation {config.activation!r} is not one of {listed(ACTIVATIONS)}"
        )
    if config.heads % config.kv_heads:
        raise ValueError(f"{config.heads} heads cannot share {config.kv_heads} keys and values")
    return config


def _gpt2(keys: _Keys) -> Config:
    width, heads = keys.size("n_embd", 768), keys.size("n_head", 12)
    scale = (width // heads) ** -0.5 if keys.get("scale_attn_weights", bool, True) else 1.0
    shrinks = keys.get("scale_attn_by_inverse_layer_idx", bool, False)
    return Config(
        *("gpt2", keys.size("vocab_size", 50257), keys.size("n_positions", 1024), width),
        *(keys.size("n_inner", 4 * width), heads, heads, width // heads),
        tuple(Layer(scale / (i * shrinks + 1)) for i in range(_depth(keys.size("n_layer", 12)))),
        keys.get("activation_function", str, "gelu_new"),
        keys.get("layer_norm_epsilon", float, 1e-5),
        keys.get("tie_word_embeddings", bool),
    )


def _depth(count: int) -> int:
    if count > 1000:
        raise ValueError(f"{count:,} layers are over the limit of 1,000")
    return count


def _llama_like(keys: _Keys, family: str) -> Config:
    width, heads = keys.size("hidden_size"), keys.size("num_attention_heads")
    size, positions = (
        keys.size("head_dim", width // heads),
        keys.size("max_position_embeddings", 2048),
    )
    is_later_gemma = family in ("gemma2", "gemma3_text")
    names = "hidden_activation", "hidden_act"
    activation = keys.get(names[not is_later_gemma], str, "silu")
    if family == "gemma" and activation == "gelu":  # as its published configs misname it
        activation = "gelu_pytorch_tanh"
    keys.ignore(*names * family.startswith("gemma"))  # each has both, and reads one
    keys.require(rope_interleaved=False, use_mrope=False, use_bidirectional_attention=False)
    keys.require(partial_rotary_factor=1)

    biased: tuple[str, ...] = ("q_proj", "k_proj", "v_proj") * (family == "qwen2")
    if family not in ("qwen2", "mistral") and keys.get("attention_bias", bool, False):
        biased += ("q_proj", "k_proj", "v_proj", "o_proj")
    if family == "llama" and keys.get("mlp_bias", bool, False):
        biased += ("gate_proj", "up_proj", "down_proj")
    keys.require(**{key: False for key in ("attention_bias", "mlp_bias") if not biased})
    caps = [None, None]
    if is_later_gemma:
        caps = [keys.get(f"{each}_logit_softcapping", float, None) for each in ("attn", "final")]
    if family == "gemma3_text":
        keys.require(attn_logit_softcapping=None)

    scale = (keys.get("query_pre_attn_scalar", float) if is_later_gemma else size) ** -0.5
    layers = [
        Layer(scale, window, _rope(keys, family, window, size, positions))
        for window in _windows(keys, family, _depth(keys.size("num_hidden_layers")))
    ]
    return Config(
        *(family, keys.size("vocab_size"), positions, width, keys.size("intermediate_size")),
        *(heads, keys.size("num_key_value_heads", heads), size, tuple(layers), activation),
        keys.get("rms_norm_eps", float, 1e-6),
        keys.get("tie_word_embeddings", bool, False),
        biased,
        *caps,
    )


def _windows(keys: _Keys, family: str, count: int) -> list[int | None]:
    """How many tokens each layer attends to, if not all."""
    if family in ("llama", "gemma"):
        return [None] * count
    window, slides = keys.size("sliding_window", None), [True] * count
    if family == "mistral":
        return [window] * count
    if family.startswith("qwen"):
        first, is_used = keys.get("max_window_layers", int), keys.get("use_sliding_window", bool)
        window, slides = window if is_used else None, [i >= first for i in range(count)]
    else:
        keys.ignore("sliding_window_size")
        period = 2 if family == "gemma2" else keys.size("sliding_window_pattern", 6)
        slides = [(i + 1) % period > 0 for i in range(count)]
    if (kinds := keys.get("layer_types", list, None)) is not None:
        slides = [kind == "sliding_attention" for kind in kinds]
        if sum(slides) + kinds.count("full_attention") != count or len(kinds) != count:
            raise ValueError("layer_types must give each layer full_attention or sliding_attention")
    return [window if each else None for each in slides]


def _rope(keys: _Keys, family: str, window: int | None, size: int, positions: int) -> Rope:
    given = keys.get("rope_scaling", dict, {}) | keys.get("rope_parameters", dict, {})
    theta = keys.get("rope_theta", float, 1e4)
    if family == "gemma3_text":
        local_theta = keys.get("rope_local_base_freq", float, 1e4)
        if "full_attention" in given:
            given = _Keys(given).get("sliding_attention" if window else "full_attention", dict)
        elif window:
            given = {}
        theta = local_theta if window else theta
    rope = _Keys(given)
    rope.require(partial_rotary_factor=1)
    theta, kind = rope.get("rope_theta", float, theta), rope.get("type", str, "default")
    kind, gain, length = rope.get("rope_type", str, kind), 1.0, None
    if size % 2 or size > 1 << 16 or theta <= 1:
        raise ValueError(f"RoPE cannot turn heads of {size} with a base of {theta}")
    frequencies = unscaled(theta, size)
    factor = 1 if kind == "default" else rope.get("factor", float)
    if kind == "linear":
        frequencies /= factor
    elif kind == "llama3":
        low, high = (rope.get(f"{end}_freq_factor", float) for end in ("low", "high"))
        turns = rope.size("original_max_position_embeddings") * frequencies / (2 * math.pi)
        frequencies *= np.interp(turns, [low, high], [1 / factor, 1])
    elif kind == "yarn":
        length = rope.size("original_max_position_embeddings", positions)
        turns = rope.get("beta_fast", float, 32), rope.get("beta_slow", float, 1)
        frequencies, gain = yarn(
            theta, size, factor, length, turns, rope.get("truncate", bool, True)
        )
        gain = rope.get("attention_factor", float, gain)
    elif kind not in ("default", "dynamic"):  # which differs only past the model's last position
        raise ValueError(f"the RoPE scaling {kind!r} is not linear, dynamic, yarn or llama3")
    rope.finish()
    return Rope(theta, kind, factor, length, frequencies.astype(np.float32), gain)


def unscaled(base: float, size: int) -> np.ndarray:
    """RoPE's frequencies for heads of `size`."""
    return base ** -(np.arange(0, size, 2) / size)


def yarn(
    base: float,
    size: int,
    factor: float,
    length: int,
    turns: tuple[float, float] = (32, 1),
    truncate: bool = True,
) -> tuple[np.ndarray, float]:
    """YaRN's frequencies and gain."""
    low, high = size * np.log(length / (2 * math.pi * np.array(turns))) / (2 * math.log(base))
    if truncate:
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, size - 1)
    slowing = np.interp(range(size // 2), [low, max(high, low + 1e-3)], [1, 1 / factor])
    return unscaled(base, size) * slowing, 1 + 0.1 * math.log(max(factor, 1))
