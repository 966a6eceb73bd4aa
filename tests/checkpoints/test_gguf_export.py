"""Exports to GGUF, read back with the gguf package's reader and dequantizers."""

import pathlib
import re
import struct

import gguf
import numpy as np
import pytest
from checkpoint_support import PUBLISHED, assert_refused, convert, save_model, save_tensors
from support import floats, normal, sampled

import jaxq
from jaxq._checkpoints.source import open_checkpoint
from jaxq._qarray.qarray import with_leaves

pytestmark = pytest.mark.unoptimized

Type = gguf.GGMLQuantizationType
Q, K, UP = (f"model.layers.0.{x}_proj.weight" for x in ("self_attn.q", "self_attn.k", "mlp.up"))
EMBEDDING, NORM = "model.embed_tokens.weight", "model.layers.0.post_attention_layernorm.weight"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_base(family, tensors, kind="F32", path="base.gguf", **options):
    writer = gguf.GGUFWriter(path, family, **options)
    writer.add_head_count(4)
    writer.add_head_count_kv(2)
    writer.add_token_list(["größe", "<s>"])
    writer.add_token_scores([0.5, -1.0])
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_K_M)
    writer.add_quantized_by("someone")
    writer.add_string("quantize.imatrix.file", "theirs.dat")
    for name, x in tensors.items():
        own = Type[kind if x.ndim > 1 else "F32"]
        rows = x if x.dtype == np.uint8 else gguf.quantize(np.ascontiguousarray(x), own)
        writer.add_tensor(name, rows, raw_dtype=own)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def read(path="out.gguf"):
    """The values, the types and the metadata."""
    reader = gguf.GGUFReader(path)
    values = {x.name: np.array(gguf.dequantize(x.data, x.tensor_type)) for x in reader.tensors}
    fields = {key: (field.contents(), field.types) for key, field in reader.fields.items()}
    return values, {x.name: x.tensor_type.name for x in reader.tensors}, fields


def export(tree, base="base.gguf"):
    jaxq.save("out.gguf", tree, to="gguf", base=base)
    return read()


def assert_not_exported(tree, message):
    before = {*pathlib.Path().iterdir()}
    with pytest.raises(ValueError, match=re.escape(message)):
        export(tree)
    assert {*pathlib.Path().iterdir()} == before


def assert_equal(actual, expected):
    assert actual.keys() == expected.keys()
    for name, x in expected.items():
        np.testing.assert_array_equal(actual[name], x, name, strict=True)


def interleaved(x, heads):
    """In each head of size d, row 2i + j is the old row j * d / 2 + i."""
    d = len(x) // heads
    return x[[h * d + j * d // 2 + i for h in range(heads) for i in range(d // 2) for j in (0, 1)]]


def decoder(family):
    """For each published name: its GGUF name, its shape, and what the converter does to it."""
    is_gemma = family.startswith("gemma")
    norm = (lambda x: x + 1) if is_gemma else np.copy
    q, k = ((lambda x, n=n: interleaved(x, n)) if family == "llama" else np.copy for n in (4, 2))
    after_attention = "post_attention_norm" if family in ("gemma2", "gemma3") else "ffn_norm"
    return {
        EMBEDDING: ("token_embd.weight", (40, 64), np.copy),
        "model.norm.weight": ("output_norm.weight", (64,), norm),
        NORM: (f"blk.0.{after_attention}.weight", (64,), norm),
        Q: ("blk.0.attn_q.weight", (64, 64), q),
        K: ("blk.0.attn_k.weight", (32, 64), k),
        K.replace("weight", "bias"): ("blk.0.attn_k.bias", (32,), k),
        UP: ("blk.0.ffn_up.weight", (32, 64), np.copy),
        "model.layers.0.mlp.down_proj.weight": ("blk.0.ffn_down.weight", (64, 40), np.copy),
    }


GPT2 = {
    "wte.weight": ("token_embd.weight", (40, 64), np.copy),
    "wpe.weight": ("position_embd.weight", (40, 64), np.copy),
    "h.0.ln_1.bias": ("blk.0.attn_norm.bias", (64,), np.copy),
    "h.0.attn.c_attn.weight": ("blk.0.attn_qkv.weight", (64, 192), np.transpose),
    "h.0.attn.c_proj.weight": ("blk.0.attn_output.weight", (64, 64), np.transpose),
}


def model(family="llama", **only_in_base):
    """Writes a base, and gives the published tree and a function from such trees to GGUF's."""
    table = GPT2 if family == "gpt2" else decoder(family)
    tree = {name: normal(*row[1], seed=i) for i, (name, row) in enumerate(table.items())}

    def converted(tree):
        return {new: change(floats(tree[name])) for name, (new, _, change) in table.items()}

    write_base(family, converted(tree) | only_in_base)
    return tree, converted


def with_offset(q):
    """The same codes, with a float16 minimum in place of the zero point."""
    offset = (-floats(q.scale) * floats(q.zero_point)).astype(np.float16)
    return with_leaves(q, zero_point=None, offset=offset)


@pytest.mark.optimized
@pytest.mark.parametrize(
    ("format", "kind"),
    [
        *[("int4-g32-f16", "Q4_0"), ("int5-g32-f16", "Q5_0"), ("int8-g32-f16", "Q8_0")],
        *[("uint4-g32-asym-f16", "Q4_1"), ("uint5-g32-asym-f16", "Q5_1"), ("mxfp4", "MXFP4")],
        *sampled(
            [
                *[
                    ("uint4-g64-bf16", "Q4_0"),
                    ("uint8-g32-f16", "Q8_0"),
                    ("int3-g32x3-f16", "Q4_0"),
                ],
                *[("mxint8", "Q8_0"), ("int6-f16", "Q8_0"), ("int8-tensor-f16", "Q8_0")],
                *[("int4-g32-e4m3", "Q4_0"), ("uint2-g96-asym-f16", "Q4_1")],
            ],
            every=3,
        ),
    ],
)
def test_codes_are_packed_unchanged(format, kind):
    w = normal(10, 160)
    w[3] = 0
    q = jaxq.quantize(w, format)
    if q.format.scale_dtype in ("float16", "bfloat16"):  # a scale search gives both signs
        q = with_leaves(
            q, scale=np.asarray(q.scale) * np.sign(normal(*q.scale.shape)).astype(q.scale.dtype)
        )
    q = with_offset(q) if q.format.asymmetric else q
    write_base("any", {"w.weight": floats(q)}, "F16")
    values, kinds, fields = export({"w.weight": q})
    assert kinds == {"w.weight": kind}
    assert_equal(values, {"w.weight": floats(q)})
    assert kind in gguf.LlamaFileType(fields["general.file_type"][0]).name


@pytest.mark.parametrize(
    ("format", "kind"), sampled([("int4-g32-asym-f16", "Q5_0"), ("uint5-g32-asym-f16", "Q8_0")])
)
def test_zero_points_widen_the_codes(format, kind):
    write_base("any", {"w": (w := normal(10, 160))}, "F16")
    with pytest.warns(UserWarning, match=rf"zero points make wider codes of 'w' \({kind}\)"):
        values, kinds, _ = export({"w": (q := jaxq.quantize(w, format))})
    assert (kinds["w"], values["w"].tolist()) == (kind, floats(q).tolist())


def test_what_no_type_holds_exactly_is_refused():
    write_base("any", {"w": normal(2, 64)}, "F16")

    def weight(format, scale=1.0, grid=(2, 2), **parts):
        parts = {k: np.full(grid, v) if np.isscalar(v) else v for k, v in parts.items()}
        return jaxq.QArray.from_parts(np.ones((2, 64)), np.full(grid, scale), format, **parts)

    for q, why in [
        (weight("int4-g32", np.float32(0.1)), "float16 cannot hold its scale 0.1"),
        (weight("int4-g32-bf16", 2.0**20), "float16 cannot hold its scale 1048576"),
        (weight("uint4-g32-asym-f16", offset=0.1), "float16 cannot hold its minimum 0.1"),
        (weight("int4-g16-f16", grid=(2, 4)), "each scale covers 16 of a row's inputs"),
        (weight("int4-g32-f16", grid=(1, 64), block_shape=(2, 1)), "each scale covers 1 of"),
        (weight("uint8-g32-asym-f16", zero_point=3), "no block type has its values"),
        (weight("nf4-g32-f16"), "no block type has its values"),
        (weight("fp4-g32-f16"), "no block type has its values"),
    ]:
        assert_not_exported({"w": q}, f"'w' in {q.format} exactly: {why}")
    for q, what in [
        (weight("int4-g32-f16", group_index=np.arange(64) % 2), "in act-order"),
        (weight("int4-g32-f16", input_scale=np.ones((1, 64))), "smoothed"),
        (weight("int4-g32-f16-h32"), "rotated"),
    ]:
        assert_not_exported({"w": q}, f"'w' is {what}, which GGUF cannot hold")
    with pytest.warns(UserWarning, match="zero points"):
        assert_not_exported({"w": weight("uint4-g32-asym-f16", zero_point=40)}, "outside the range")
    assert_not_exported({"w": normal(2, 64).astype("float8_e4m3fn")}, "GGUF has no type for 'w'")
    assert_not_exported({"w": weight("int4-g32-f16", np.nan)}, "'w' holds NaN or Inf")
    assert_not_exported({"w": normal(2, 64) * np.inf}, "'w' holds NaN or Inf")


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "gemma", "gemma2", "gemma3", "gpt2"])
def test_published_names(family):
    tree, converted = model(family, **(computed := {"rope_freqs.weight": normal(8)}))
    for name in ["h.0.attn.c_attn.weight", "wpe.weight"] if family == "gpt2" else [Q, K]:
        tree[name] = jaxq.quantize(tree[name], "int4-g32-f16", axis=int("c_attn" not in name))
    ignored = {
        "h.0.attn.bias": np.ones((1, 1, 4, 4), bool),
        "lm_head.weight": next(iter(tree.values())),
    }
    values, kinds, _ = export(tree | ignored)
    assert_equal(values, converted(tree) | computed)
    assert list(kinds.values()).count("Q4_0") == (1 if family == "gpt2" else 2)
    assert_equal(export(converted(tree))[0], values)


def test_gemma_3_loses_its_padding_and_its_vision_tower():
    tree, converted = model("gemma3")
    padded = tree | {EMBEDDING: np.pad(tree[EMBEDDING], [(0, 24), (0, 0)])}
    multimodal = {f"language_model.{name}": x for name, x in padded.items()}
    tower = {"vision_tower.x.weight": normal(2)}
    with pytest.warns(UserWarning, match="leaving out 'vision_tower.x.weight'"):
        assert_equal(export(multimodal | tower)[0], converted(tree))
    assert_not_exported(tree | tower, "no place for 'vision_tower.x.weight'")


def test_heads():
    tree, converted = model()
    own = {"lm_head.weight": (head := normal(40, 64, seed=99))}
    assert_equal(export(tree | own)[0], converted(tree) | {"output.weight": head})
    model(**{"output.weight": tree[EMBEDDING]})
    assert_equal(export(tree)[0], converted(tree))
    pathlib.Path("out.gguf").unlink()
    model(**{"output.weight": head})
    assert_not_exported(tree, "the tree has nothing for 'output.weight'")
    assert_not_exported(model("gemma2")[0] | own, "ties the head of gemma2 to its embedding")


def test_experts():
    router, experts = normal(11, 64), {"gate": normal(11, 4, 64), "up": normal(11, 4, 64, seed=1)}
    stacks = {f"blk.0.ffn_{part}_exps.weight": x for part, x in experts.items()}
    write_base("llama", stacks | {"blk.0.ffn_gate_inp.weight": router})
    fused = jaxq.quantize(np.concatenate([*experts.values()], axis=1), "mxfp4")
    expected = dict(zip(stacks, np.split(floats(fused), 2, axis=1), strict=True))
    expected["blk.0.ffn_gate_inp.weight"] = floats(router := router.astype("bfloat16"))
    layer = "model.layers.0.block_sparse_moe"
    tree = {f"{layer}.gate.weight": router}
    values, kinds, _ = export(tree | {f"{layer}.experts.gate_up_proj": fused})
    assert_equal(values, expected)
    assert kinds == dict.fromkeys(stacks, "MXFP4") | {"blk.0.ffn_gate_inp.weight": "F32"}
    for name, stack in zip(("w1", "w3"), experts.values(), strict=True):
        for i, x in enumerate(stack):
            tree[f"{layer}.experts.{i}.{name}.weight"] = jaxq.quantize(x, "mxfp4")
    assert_equal(export(tree)[0], expected)
    last = f"{layer}.experts.10.w3.weight"
    assert_not_exported(tree | {last: normal(4, 64)}, "experts in one type")
    del tree[last]
    assert_not_exported(tree, "has 11 experts")


def test_a_tree_that_does_not_fit_its_base():
    tree, converted = model()
    theirs, bias = converted(tree), K.replace("weight", "bias")
    for wrong, message in [
        ({k: x for k, x in tree.items() if k != UP}, "has nothing for 'blk.0.ffn_up.weight'"),
        (tree | {UP.replace("0", "1"): tree[UP]}, "no place for 'model.layers.1.mlp.up_proj"),
        (tree | {"blk.0.ffn_up.weight": tree[UP]}, "are all 'blk.0.ffn_up.weight'"),
        (tree | {UP: tree[UP].T}, "has shape [64, 32], and 'blk.0.ffn_up.weight' in base.gguf"),
        (tree | {EMBEDDING: normal(41, 64)}, "calls for [40, 64]"),
        (tree | {Q: tree[Q].T}, f"{Q!r} is unrelated to 'blk.0.attn_q.weight'"),
        (tree | {UP: normal(32, 64, seed=99)}, "is unrelated"),
        (
            tree | {K: theirs["blk.0.attn_k.weight"]},
            f"{K!r} has the rows of each head in the wrong",
        ),
        (tree | {bias: theirs["blk.0.attn_k.bias"]}, "wrong rotary order"),
        (theirs | {"blk.0.attn_q.weight": tree[Q]}, "wrong rotary order"),
    ]:
        assert_not_exported(wrong, message)
    tree, converted = model("gemma")
    assert_not_exported(tree | {NORM: tree[NORM] + 1}, "is off by +1")
    assert_not_exported(converted(tree) | {"blk.0.ffn_norm.weight": tree[NORM]}, "is off by -1")
    assert_not_exported(tree | {EMBEDDING: 8 * tree[EMBEDDING]}, "is 8 times 'token_embd.weight'")
    assert_not_exported(model("olmo2")[0], "but not of olmo2; give the tree the base's names")


def test_a_fine_tune_that_moved_further_than_its_weights_is_exported():
    tree, converted = model()
    tuned = {name: x + 2 * normal(*x.shape, seed=99) for name, x in tree.items()}
    assert_equal(export(tuned)[0], converted(tuned))


def test_metadata_of_a_split_base_in_a_type_that_no_qarray_holds():
    tree = {name: normal(8, 256, seed=i) for i, name in enumerate("abc")}
    write_base("any", tree, "TQ2_0", "m.gguf", split_max_tensors=2)
    tree["a"], tree["b"] = tree["a"].astype("bfloat16"), tree["b"].astype("float16")
    tree["c"] = tree["c"].astype("bfloat16")
    values, kinds, ours = export(tree, "m-00002-of-00002.gguf")
    assert_equal(values, {name: floats(x) for name, x in tree.items()})
    assert kinds == {"a": "BF16", "b": "F16", "c": "BF16"}
    theirs, number = read("m-00001-of-00002.gguf")[2], [gguf.GGUFValueType.UINT32]
    assert ours.pop("general.file_type") == (gguf.LlamaFileType.MOSTLY_BF16, number)
    assert ours.pop("general.quantization_version") == (2, number)
    stale = "GGUF.", "split.", "quantize.", "general.file_type", "general.quantized_by"
    kept = {key: field for key, field in theirs.items() if not key.startswith(stale)}
    assert len(kept) == 5
    assert {key: field for key, field in ours.items() if not key.startswith("GGUF.")} == kept


@pytest.mark.parametrize("folder", ["gguf-basic", "gguf-kquants"])
def test_a_gguf_is_its_own_base(folder):
    source = PUBLISHED / folder / "model.gguf"
    convert(f"{source} out.gguf --to gguf")
    assert_equal(read()[0], read(source)[0])


def test_a_k_quant_that_was_changed_is_refused():
    tree = jaxq.load(source := PUBLISHED / "gguf-kquants" / "model.gguf")
    name = next(name for name, x in tree.items() if str(x.format) == "uint6-g16")
    tree[name] = jaxq.quantize(floats(tree[name]), "uint6-g16")
    with pytest.raises(ValueError, match="writes Q6_K only as the base has it"):
        export(tree, source)


@pytest.mark.parametrize(
    ("family", "format", "kind"),
    [("llama", "int4-g32-asym-f16", "Q4_1"), ("gpt2", "int4-g32-f16", "Q4_0")],
)
def test_convert(family, format, kind):
    tree, converted = model(family)
    save_model("model", tree | {"lm_head.weight": next(iter(tree.values()))})
    convert(f"model out.gguf --to gguf --base base.gguf --format {format}")
    taken = [name for name, x in tree.items() if re.search("(proj|attn).weight", name)]
    for name in (taken := [name for name in taken if "down" not in name]):  # 40 inputs
        q = jaxq.quantize(tree[name], format.replace("int", "uint"), axis=int(family != "gpt2"))
        tree[name] = with_offset(q) if q.format.asymmetric else q
    values, kinds, _ = read()
    assert_equal(values, converted(tree))
    assert list(kinds.values()).count(kind) == len(taken)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--format int8-g32-f16", "with --base or base="),
        ("--base model --format int8-g32-f16", "model has no "),
        ("--base empty.gguf", "lacks general.architecture or tensors"),
        ("--base base.gguf --format int4-g32", "scales of int4-g32 exactly; use int4-g32-f16"),
        ("--base base.gguf --format mxfp8", "no block type has its values; quantize the floats to"),
        ("--base base.gguf --rule '*down*=mxfp4'", "has 40 inputs; leave it in floats"),
        (
            "--base base.gguf --rule 'model.norm.weight=mxfp4'",
            "needs 'model.norm.weight' in floats",
        ),
        ("--base base.gguf --rule 'lm_head*=mxfp4'", "GGUF stores only the embedding"),
    ],
)
def test_convert_refuses(options, message):
    tree, _ = model()
    save_model("model", tree | {"lm_head.weight": tree[EMBEDDING]})
    write_base("llama", {}, path="empty.gguf")
    assert_refused(f"convert model out.gguf --to gguf {options}", message)


def test_every_kind_of_metadata_is_read_as_the_package_reads_it():
    writer = gguf.GGUFWriter("m.gguf", "llama")
    for kind in gguf.GGUFValueType:
        value = {"BOOL": True, "STRING": "größe", "FLOAT32": 0.1, "FLOAT64": 0.1}.get(kind.name)
        if kind != gguf.GGUFValueType.ARRAY:
            value = value or (200 if "UINT" in kind.name else -100)
            writer.add_key_value(kind.name, value, kind)
            writer.add_key_value(f"{kind.name}s", [value] * 3, gguf.GGUFValueType.ARRAY, kind)
    writer.add_custom_alignment(256)
    for name in "ab":
        writer.add_tensor(name, normal(3, seed=ord(name)))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    values, _, fields = read(path := pathlib.Path("m.gguf"))
    expected = {key: value for key, (value, _) in fields.items() if not key.startswith("GGUF.")}
    assert open_checkpoint(path).metadata == expected
    assert_equal(export(jaxq.load(path), path)[0], values)
    aligned = b"general.alignment" + struct.pack("<I", 4)
    path.write_bytes(path.read_bytes().replace(aligned + b"\0\1", aligned + b"\3\0"))
    assert_refused("inspect m.gguf", "alignment is not a power of two")


def test_nvfp4_is_written_with_its_scale_and_serves_as_a_base():
    tree, converted = model()
    tree |= {name: jaxq.quantize(tree[name], "nvfp4") for name in (Q, UP)}
    values, kinds, _ = export(tree)
    assert (kinds["blk.0.attn_q.weight"], kinds["blk.0.attn_q.scale"]) == ("NVFP4", "F32")
    for name in ("blk.0.attn_q", "blk.0.ffn_up"):
        scaled = values[f"{name}.weight"] * values[f"{name}.scale"]
        np.testing.assert_allclose(scaled, converted(tree)[f"{name}.weight"], rtol=3e-7)
    pathlib.Path("out.gguf").rename("nvfp4.gguf")
    assert export(jaxq.dequantize(tree), "nvfp4.gguf")[0].keys() == converted(tree).keys()
    convert("nvfp4.gguf again.gguf")
    assert_equal(read("again.gguf")[0], values)
    embedding = {EMBEDDING: jaxq.quantize(tree[EMBEDDING], "nvfp4")}
    assert_not_exported(
        tree | embedding, "not known to apply a tensor scale to 'token_embd.weight'"
    )


@pytest.mark.parametrize(("peak", "cause"), [(-1e6, "too large for"), (-1e5, "float16 minimum")])
def test_a_finite_weight_that_float16_cannot_reach(peak, cause):
    w = normal(2, 64)
    write_base("any", {"w.weight": w}, "F16")
    w[0, 0] = peak
    save_tensors("in", {"w.weight": w})
    assert_refused("convert in out.gguf --base base.gguf --format uint4-g32-asym-f16", cause)


def test_only_jaxqs_own_gguf_is_replaced():
    tree, _ = model()
    export(tree)
    export(tree)
    pathlib.Path("out.gguf").write_bytes(pathlib.Path("base.gguf").read_bytes())
    with pytest.raises(FileExistsError, match="force=True"):
        export(tree)
