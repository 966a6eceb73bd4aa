"""A tiny Llama, exported to GGUF, has the perplexity in llama.cpp that it has in JAX."""

import pathlib

import gguf
import jax
import llama_model
import numpy as np
import pytest
from checkpoint_support import convert, save_model
from llama_cpp_support import log_probabilities
from support import floats, normal

import jaxq

pytestmark = [pytest.mark.llama_cpp, pytest.mark.unoptimized]

CONFIG = llama_model.Config(vocabulary=259, width=64, hidden=128, heads=4, kv_heads=2, layers=1)
SPECIAL = ["<unk>", "<s>", "</s>"]
WINDOW = 256
TEXT = np.random.default_rng(0).integers(ord("a"), ord("z") + 1, 2 * WINDOW, dtype=np.uint8)
# By published name: the GGUF name and the shape.
TENSORS = {
    "embed_tokens": ("token_embd", (259, 64)),
    "norm": ("output_norm", (64,)),
    "layers.0.input_layernorm": ("blk.0.attn_norm", (64,)),
    "layers.0.self_attn.q_proj": ("blk.0.attn_q", (64, 64)),
    "layers.0.self_attn.k_proj": ("blk.0.attn_k", (32, 64)),
    "layers.0.self_attn.v_proj": ("blk.0.attn_v", (32, 64)),
    "layers.0.self_attn.o_proj": ("blk.0.attn_output", (64, 64)),
    "layers.0.post_attention_layernorm": ("blk.0.ffn_norm", (64,)),
    "layers.0.mlp.gate_proj": ("blk.0.ffn_gate", (128, 64)),
    "layers.0.mlp.up_proj": ("blk.0.ffn_up", (128, 64)),
    "layers.0.mlp.down_proj": ("blk.0.ffn_down", (64, 128)),
}


def base_writer(family):
    writer = gguf.GGUFWriter("base.gguf", family)
    llama_model.describe_in_gguf(writer, CONFIG, WINDOW)
    writer.add_tokenizer_model("llama")
    writer.add_token_list([*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256))])
    writer.add_token_types([gguf.TokenType.CONTROL] * 3 + [gguf.TokenType.BYTE] * 256)
    writer.add_add_bos_token(False)
    writer.add_add_space_prefix(False)
    return writer


def write_base(writer, tensors):
    for name, x in tensors.items():
        writer.add_tensor(name, x)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.fixture(autouse=True)
def folder_with_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pathlib.Path("text").write_bytes(TEXT.tobytes())


@pytest.fixture
def tree():
    """The published model, which is also written as a folder and as base.gguf."""
    tree, tensors = {}, {}
    for seed, (name, (theirs, shape)) in enumerate(TENSORS.items()):
        x = tree[f"model.{name}.weight"] = normal(*shape, seed=seed) / 5 + (len(shape) == 1)
        if theirs.endswith(("attn_q", "attn_k")):
            x = x.reshape(-1, 2, 8, 64).swapaxes(1, 2).reshape(shape)
        tensors[f"{theirs}.weight"] = x
    write_base(base_writer("llama"), tensors)
    save_model("model", tree)
    return tree


@jax.jit
def losses(tree, tokens):
    logits = llama_model.Llama(CONFIG).apply(llama_model.variables_from_tensors(tree), tokens)
    return -jax.nn.log_softmax(logits)[np.arange(WINDOW - 1), tokens[1:]]


def loss_in_jax(tree):
    """llama.cpp scores the second half of each window."""
    tree = {name: floats(x) for name, x in tree.items()}
    windows = TEXT.astype(np.int32).reshape(-1, WINDOW) + len(SPECIAL)
    return np.mean([losses(tree, tokens)[WINDOW // 2 :] for tokens in windows])


def loss_in_llama_cpp(path):
    _, scores = log_probabilities(path, "text", WINDOW)
    targets = TEXT.reshape(-1, WINDOW, 1)[:, WINDOW // 2 + 1 :].astype(int) + len(SPECIAL)
    return -np.take_along_axis(scores, targets, -1).mean()


@pytest.mark.parametrize(
    ("format", "kind"),
    [
        *[("int4-g32-f16", "Q4_0"), ("int5-g32-f16", "Q5_0"), ("int8-g32-f16", "Q8_0")],
        *[("uint4-g32-asym-f16", "Q4_1"), ("uint5-g32-asym-f16", "Q5_1"), ("mxfp4", "MXFP4")],
        ("nvfp4", "NVFP4"),
    ],
)
def test_each_type_from_python_and_from_the_command_line(tree, format, kind):
    for name in [name for name in tree if "_proj" in name]:
        q = tree[name] = jaxq.quantize(tree[name], format)
        if q.format.asymmetric:
            offset = (-floats(q.scale) * floats(q.zero_point)).astype(np.float16)
            tree[name] = jaxq.QArray.from_parts(q.values, q.scale, format, offset=offset)
    jaxq.save("saved.gguf", tree, base="base.gguf")
    convert(f"model converted.gguf --to gguf --base base.gguf --format {format}")
    for path in ("saved.gguf", "converted.gguf"):
        assert {x.tensor_type.name for x in gguf.GGUFReader(path).tensors} == {"F32", kind}
        # llama.cpp rounds activations to 8 bits.
        assert loss_in_llama_cpp(path) == pytest.approx(loss_in_jax(tree), abs=0.005)


HEAD_NORMS = {"attn_q_norm.weight": (16,), "attn_k_norm.weight": (16,)}
EXPERTS = {
    "ffn_gate_inp.weight": (2, 64),
    **{f"ffn_{name}_exps.weight": (2, 128, 64) for name in ("gate", "up")},
    "ffn_down_exps.weight": (2, 64, 128),
}


@pytest.mark.parametrize(
    ("family", "extra"),
    [
        ("llama", EXPERTS),
        ("qwen3", HEAD_NORMS),
    ],
)
def test_tensor_scales_are_applied_in_each_architecture_that_takes_them(family, extra):
    shapes = {f"{name}.weight": shape for name, shape in TENSORS.values()}
    if has_experts := EXPERTS.keys() <= extra.keys():
        shapes = {n: s for n, s in shapes.items() if "ffn" not in n or "norm" in n}
    shapes |= {f"blk.0.{name}": shape for name, shape in extra.items()}
    tree = {n: normal(*s, seed=i) / 5 + (len(s) == 1) for i, (n, s) in enumerate(shapes.items())}
    for name, x in tree.items():
        if x.ndim > 1 and name.startswith("blk") and "gate_inp" not in name:
            tree[name] = jaxq.quantize(x, "nvfp4")
    writer = base_writer(family)
    if has_experts:
        writer.add_expert_count(2)
        writer.add_expert_used_count(2)
    write_base(writer, {name: floats(x) for name, x in tree.items()})
    jaxq.save("saved.gguf", tree, base="base.gguf")
    expected = loss_in_llama_cpp("base.gguf")
    assert loss_in_llama_cpp("saved.gguf") == pytest.approx(expected, abs=0.01)
