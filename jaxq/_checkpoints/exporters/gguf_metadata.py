"""A Hugging Face model's config and tokenizer, as the metadata that llama.cpp reads.

llama.cpp fixes much that a config can vary, so a model that it would run differently is refused.
"""

import json
import math
import pathlib
import re
import tempfile
from typing import Any

import numpy as np

from jaxq._checkpoints.containers import gguf_file
from jaxq._checkpoints.containers.gguf_file import Entry, Field
from jaxq._checkpoints.hub import model_files
from jaxq._checkpoints.limits import read_json
from jaxq._checkpoints.tensor import in_memory
from jaxq._decoder.config import Config, Rope, read_config, unscaled, yarn

_NEEDED = "config.json", "tokenizer.json"
_FILES = re.compile(
    r"(config|tokenizer|tokenizer_config)\.json|chat_template\.(json|jinja)"
    r"|additional_chat_templates/[^/]+\.jinja"
)
_ARCHITECTURES = {"mistral": "llama", "gemma3_text": "gemma3"}
# Every so many layers, one attends to all the tokens.
_WINDOW_PERIODS = {"gemma2": 2, "gemma3": 6}
# llama.cpp knows the 27B models by their depth, and scales their attention by width over heads.
_LARGEST_DEPTHS = {"gemma2": 46, "gemma3": 62}

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_MARKS = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
# By the patterns that split a text, and whether a whole word in the vocabulary skips the merges.
_PRE_TOKENIZERS = {
    ((_GPT2,), False): "gpt-2",
    ((r"\p{N}", _GPT2), False): "smollm",
    ((_WORDS + r"\p{N}{1,3}" + _MARKS,), True): "llama-bpe",
    ((_WORDS + r"\p{N}" + _MARKS,), False): "qwen2",
}
_SPACE = "▁"
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")


def describe(
    name: str, pinned: str
) -> tuple[dict[str, Field], dict[str, Entry], tuple[pathlib.Path, ...], Config]:
    """The fields, any tensors that the config implies, the files that were read, and the config.

    Args:
        name: The model, as the user named it.
        pinned: Its name once it was opened, which gives the files of the same commit.
    """
    gguf, folder = gguf_file.package(), model_files(pinned, lambda n: bool(_FILES.fullmatch(n)))
    fix = "name the model's folder, or a GGUF of it in any quantization, with --base or base="
    if missing := [file for file in _NEEDED if not (folder / file).is_file()]:
        raise ValueError(
            f"a GGUF needs a config and a tokenizer, and {name} has no {missing[0]}; {fix}"
        )
    files = (*folder.iterdir(), *folder.glob("additional_chat_templates/*"))
    files = tuple(f for f in files if _FILES.fullmatch(f.relative_to(folder).as_posix()))
    with tempfile.TemporaryDirectory() as scratch:
        copies = pathlib.Path(scratch)
        for file in files:
            _copy_as_utf8(file, copies / file.relative_to(folder))
        try:
            config = read_config(read_json(copies / "config.json"))
            family = _ARCHITECTURES.get(config.family, config.family)
            writer = gguf.GGUFWriter(copies / "metadata.gguf", family)
            writer.add_name(pathlib.PurePath(name).name.partition("@")[0] or family)
            entries = _add_config(writer, config, family)
            _add_tokenizer(writer, copies, config.vocabulary)
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            why = error if isinstance(error, ValueError) else f"a file is malformed ({error!r})"
            raise ValueError(
                f"cannot describe {name} to llama.cpp: {why}; name a GGUF of it with --base or "
                "base=, in any quantization, as llama.cpp's convert_hf_to_gguf.py makes"
            ) from None
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.close()
        return gguf_file.read_model(copies / "metadata.gguf").fields, entries, files, config


def _copy_as_utf8(source: pathlib.Path, copy: pathlib.Path) -> None:
    """The gguf package reads the special tokens and chat templates, but only from plain UTF-8."""
    is_json = source.suffix == ".json"
    copy.parent.mkdir(exist_ok=True)
    text = json.dumps(read_json(source)) if is_json else source.read_text("utf-8-sig")
    copy.write_text(text, "utf-8")


def _require(is_so: object, what: str) -> None:
    if not is_so:
        raise ValueError(f"jaxq knows no metadata for {what}")


def _add_config(writer: Any, config: Config, family: str) -> dict[str, Entry]:
    is_gated_by_silu = not family.startswith(("gemma", "gpt2"))
    usual = ("silu", "swish") if is_gated_by_silu else ("gelu_new", "gelu_pytorch_tanh")
    _require(config.activation in usual, f"its activation, {config.activation}")
    _require(not config.biased or family in ("llama", "qwen2"), "the biases in its attention")
    _require(config.is_tied or family not in ("gemma", "gemma2"), "its untied head")
    is_largest = len(config.layers) == _LARGEST_DEPTHS.get(family)
    scale = (config.width // config.heads if is_largest else config.head_size) ** -0.5
    _require(all(math.isclose(x.scale, scale) for x in config.layers), "the scale of its attention")
    has_whole_heads = config.heads * config.head_size == config.width
    _require(has_whole_heads or family != "qwen2", "its head_dim")

    windows, positions = [layer.window for layer in config.layers], config.positions
    if period := _WINDOW_PERIODS.get(family):
        expected = [windows[0] if (i + 1) % period else None for i in range(len(windows))]
        _require(windows[0] and windows == expected, "the pattern of its sliding windows")
        writer.add_sliding_window(windows[0])
    else:  # there llama.cpp has no window, and agrees only as far as one reaches
        positions = min([positions, *filter(None, windows)])
    writer.add_context_length(positions)
    writer.add_block_count(len(config.layers))
    writer.add_embedding_length(config.width)
    writer.add_feed_forward_length(config.hidden)
    writer.add_head_count(config.heads)
    writer.add_head_count_kv(config.kv_heads)
    writer.add_key_length(config.head_size)
    writer.add_value_length(config.head_size)
    if family == "gpt2":
        writer.add_layer_norm_eps(config.epsilon)
        return {}
    writer.add_layer_norm_rms_eps(config.epsilon)
    if family == "gemma2":
        _require(config.attention_cap and config.logit_cap, "Gemma 2 without soft caps")
        writer.add_attn_logit_softcapping(config.attention_cap)
    if config.logit_cap:
        writer.add_final_logit_softcapping(config.logit_cap)
    ropes = {bool(x.window) and family == "gemma3": x.rope for x in config.layers if x.rope}
    if local := ropes.get(True):
        _require(local.kind == "default", "RoPE scaling in its sliding windows")
        writer.add_rope_freq_base_swa(local.base)
    return _add_rope(writer, ropes[False], config.head_size, family) if False in ropes else {}


def _add_rope(writer: Any, rope: Rope, size: int, family: str) -> dict[str, Entry]:
    writer.add_rope_freq_base(rope.base)
    if rope.kind in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf_file.package().RopeScalingType(rope.kind))
        writer.add_rope_scaling_factor(rope.factor)
    if rope.original_positions:
        frequencies, gain = yarn(rope.base, size, rope.factor, rope.original_positions)
        is_usual = np.allclose([gain, *frequencies], [rope.gain, *rope.frequencies], atol=0)
        _require(is_usual, "its settings of YaRN")
        writer.add_rope_scaling_orig_ctx_len(rope.original_positions)
    if rope.kind != "llama3":
        return {}
    _require(family == "llama", "Llama 3's RoPE scaling in another model")
    factors = (unscaled(rope.base, size) / rope.frequencies).astype(np.float32)
    return {"rope_freqs.weight": Entry("F32", factors.shape, in_memory(factors))}


def _add_tokenizer(writer: Any, folder: pathlib.Path, count: int) -> None:
    gguf, settings = gguf_file.package(), read_json(folder / "tokenizer.json")
    model, kinds = settings["model"], gguf.TokenType
    _require(model.get("type", "BPE") == "BPE", f"a {model.get('type')} tokenizer")
    has_affixes = model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
    _require(not has_affixes, "a tokenizer that marks parts of words")
    if max(model["vocab"].values()) >= count:
        raise ValueError(f"its tokenizer has more than the {count:,} tokens of its config")
    steps = _steps(settings.get("normalizer")) + _steps(settings.get("pre_tokenizer"))
    is_sentencepiece = bool(model.get("byte_fallback"))

    tokens = {i: (f"[PAD{i}]", kinds.UNUSED) for i in range(count)}
    for text, i in model["vocab"].items():
        tokens[i] = text, kinds.BYTE if is_sentencepiece and _BYTE.fullmatch(text) else kinds.NORMAL
    for added in settings.get("added_tokens") or ():
        text = added["content"]
        # llama.cpp stops only at control tokens, and some chat models leave theirs unmarked.
        if added.get("special") or re.fullmatch(r"<[|｜].*[|｜]>", text):  # noqa: RUF001
            tokens[added["id"]] = text, kinds.CONTROL
        else:
            tokens[added["id"]] = text.replace(_SPACE, " "), kinds.USER_DEFINED
    texts, types = zip(*(tokens[i] for i in range(count)), strict=True)
    writer.add_tokenizer_model("llama" if is_sentencepiece else "gpt2")
    writer.add_token_list(texts)
    writer.add_token_types(types)

    if is_sentencepiece:
        writer.add_add_space_prefix(_prefixes_space(steps))
        # It joins the neighbours whose result has the highest score, so an earlier merge gets more.
        merges = [x.split(" ") if isinstance(x, str) else x for x in model["merges"]]
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
        writer.add_token_scores([-float(ranks.get(text, len(merges))) for text in texts])
    else:
        _require(model["merges"], "a tokenizer without merges")
        key = _split_patterns(steps), bool(model.get("ignore_merges"))
        _require(key in _PRE_TOKENIZERS, "the way that its tokenizer splits words")
        writer.add_tokenizer_pre(_PRE_TOKENIZERS[key])
    special = gguf.SpecialVocab(folder, load_merges=not is_sentencepiece, n_vocab=count)
    special.add_special_token.setdefault("bos", False)
    special.add_to_gguf(writer, quiet=True)


def _steps(stage: dict[str, Any] | None) -> list[dict[str, Any]]:
    if stage and stage["type"] == "Sequence":
        parts = stage.get("normalizers") or stage.get("pretokenizers") or ()
        return [step for part in parts for step in _steps(part)]
    return [stage] if stage else []


def _split_patterns(steps: list[dict[str, Any]]) -> tuple[str, ...]:
    """Those of a byte-level tokenizer."""
    patterns = []
    _require(steps and steps[-1]["type"] == "ByteLevel", "a tokenizer that is not over bytes")
    for step in steps:
        match step:
            case {"type": "NFC"}:  # llama.cpp leaves that to whoever gives it text
                pass
            case {"type": "Digits", "individual_digits": True}:
                patterns.append(r"\p{N}")
            case {
                "type": "Split",
                "pattern": {"Regex": x},
                "behavior": "Isolated",
                "invert": False,
            }:
                patterns.append(x)
            case {"type": "ByteLevel", "add_prefix_space": False}:
                patterns += [_GPT2] * step.get("use_regex", True)
            case _:
                _require(False, f"the step {step!r:.100} of its tokenizer")
    return tuple(patterns)


def _prefixes_space(steps: list[dict[str, Any]]) -> bool:
    """Whether a tokenizer that was converted from SentencePiece puts a space before a text."""
    prefixes = marks_spaces = False
    for step in steps:
        match step:
            case {"type": "Prepend", "prepend": "▁"}:
                prefixes = True
            case {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}:
                marks_spaces = True
            case {"type": "Metaspace", "replacement": "▁", "split": False}:
                prefixes, marks_spaces = prefixes or step["prepend_scheme"] != "never", True
            case {"type": "Split", "pattern": {"String": " "}} if marks_spaces:  # none is left
                pass
            case _:
                _require(False, f"the step {step!r:.100} of its tokenizer")
    _require(marks_spaces, "a tokenizer that does not mark spaces")
    return prefixes
