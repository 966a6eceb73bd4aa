import json
import pathlib
import sys
import weakref

import numpy as np
import pytest
import safetensors.numpy
from checkpoint_support import CONTAINERS, assert_refused, convert, edit_json, run, save_tensors
from flax import serialization
from support import PRESETS, assert_same_bits, normal, sqnr_db

import jaxq
from jaxq import _cli
from jaxq._checkpoints import tensor
from jaxq._cli import app
from jaxq._qarray.qarray import with_leaves

pytestmark = pytest.mark.unoptimized

TENSORS = {
    "h.0.attn.c_attn.weight": normal(32, 96),
    "h.0.attn.c_attn.bias": np.float32([np.nan, -0.0, 1e-40] * 32),
    "h.0.mlp.c_fc.weight": normal(32, 128).astype("bfloat16"),
    "h.0.mlp.c_proj.weight": normal(128, 32).astype("float16"),
    "wte.weight": normal(10, 32),
    "position_ids": np.arange(4, dtype=np.int64) << 40,
}


@pytest.fixture(autouse=True)
def source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    safetensors.numpy.save_file(TENSORS, "in", metadata={"format": "pt"})
    return tmp_path / "in"


def test_convert_and_inspect(source):
    before = source.read_bytes()
    result = run("convert in out --format mxfp4 --rule *c_fc*=none --rule wte.*=int8")
    assert result.exit_code == 0
    assert "3 quantized" in result.stdout
    expected = {
        **TENSORS,
        "h.0.attn.c_attn.weight": jaxq.quantize(TENSORS["h.0.attn.c_attn.weight"], "mxfp4", axis=0),
        "h.0.mlp.c_proj.weight": jaxq.quantize(TENSORS["h.0.mlp.c_proj.weight"], "mxfp4", axis=0),
        "wte.weight": jaxq.quantize(TENSORS["wte.weight"], "int8"),
    }
    assert_same_bits(jaxq.load("out"), expected)
    assert safetensors.safe_open("out", "numpy").metadata()["format"] == "pt"
    assert source.read_bytes() == before
    lines = [line.split() for line in run("inspect out").stdout.splitlines()]
    assert ["h.0.attn.c_attn.weight", "32x96", "mxfp4", "1,632", "4.25"] in lines
    assert run("convert in out --format int8 --force").exit_code == 0


def test_the_report_and_the_progress():
    result = run("convert in out --format mxfp4")
    w = TENSORS["h.0.attn.c_attn.weight"]
    (line,) = (line for line in result.stdout.splitlines() if "c_attn.weight" in line)
    assert line.split()[5] == f"{sqnr_db(w, jaxq.quantize(w, 'mxfp4', axis=0)):.1f}"
    assert "100%" in result.stderr


def test_a_large_checkpoint_says_that_its_sqnr_is_estimated(monkeypatch):
    assert "estimated" not in convert("in out --format mxfp4")
    monkeypatch.setattr(_cli, "_MAX_VALUES_MEASURED", 100)
    assert "SQNR is estimated" in convert("in out --format mxfp4 --force")


def test_a_file_of_floats_ignores_a_strangers_config():
    pathlib.Path("config.json").write_text("[1, 2] // not a model's")
    assert_same_bits(jaxq.load("in"), TENSORS)


def test_every_container_keeps_tensors_and_metadata():
    convert("in 0 --format int8")
    for step, to in enumerate([*reversed(CONTAINERS)]):
        convert(f"{step} {step + 1} --to {to}")
        assert_same_bits(jaxq.load(str(step + 1)), jaxq.load("0"))
    assert pathlib.Path("3").read_bytes() == pathlib.Path("0").read_bytes()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64"])
def test_back_to_floats(dtype):
    convert("in q --format int8")
    assert "from int8" in convert(f"q out --format {dtype} --rule *c_fc*=none")
    quantized, result = jaxq.load("q"), jaxq.load("out")
    for name in ("h.0.attn.c_attn.weight", "h.0.mlp.c_proj.weight"):
        exact = jaxq.dequantize(quantized[name], dtype="float32")
        quantized[name] = np.asarray(exact).astype(dtype)
    assert_same_bits(result, quantized)


def test_floats_that_would_be_wrong_are_refused():
    jaxq.save("large", {"w": (q := jaxq.quantize(np.float32([1e5, 1]), "fp8"))})
    assert_refused("convert large out --format float16", "'w' reaches 100000")
    jaxq.save("nan", {"w": with_leaves(q, data=np.uint8([0x7F, 0]))})  # FP8's NaN
    assert_refused("convert nan out --format float32", "'w' holds NaN")


@pytest.fixture
def buffers(monkeypatch):
    """For each read of a tensor, how many buffers of earlier ones were still in memory."""
    alive, counts, allocate = [], [], tensor.aligned_empty

    def counting(shape, dtype):
        counts.append(sum(buffer() is not None for buffer in alive))
        x = allocate(shape, dtype)
        alive.append(weakref.ref(x.base))
        return x

    monkeypatch.setattr(tensor, "aligned_empty", counting)
    return counts


@pytest.mark.parametrize("to", ["safetensors", "msgpack"])
def test_a_dry_run_reads_nothing_and_knows_the_size(buffers, to):
    plan = convert(f"in out --format mxfp4 --to {to} --dry-run")
    assert "3 quantized" in plan
    assert run("inspect in").exit_code == 0
    assert not buffers
    assert not pathlib.Path("out").exists()
    convert(f"in out --format mxfp4 --to {to}")
    assert f"Would write {pathlib.Path('out').stat().st_size:,} bytes to out" in plan


@pytest.mark.parametrize("to", CONTAINERS)
def test_only_a_few_tensors_are_held(buffers, to):
    save_tensors("many", {f"{i}.weight": normal(32, 96) for i in range(20)})
    convert(f"many out --format int8 --to {to}")
    assert len(buffers) == 20
    assert max(buffers) <= 4


@pytest.fixture
def shards(tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    places = {name: f"model-0000{1 + i % 2}-of-00002.safetensors" for i, name in enumerate(TENSORS)}
    for file in set(places.values()):
        save_tensors(folder / file, {n: x for n, x in TENSORS.items() if places[n] == file})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return folder


def test_shards_as_users_hold_them(shards):
    index = shards / "model.safetensors.index.json"
    index.write_text(
        json.dumps(json.loads(index.read_text()), indent=1), "utf-8-sig", newline="\r\n"
    )
    links = pathlib.Path("snapshot")
    links.mkdir()
    for file in shards.iterdir():
        (links / file.name).symlink_to(file)
    for path in (shards, index, "model/", links):
        assert_same_bits(jaxq.load(path), TENSORS)


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("../in", "points outside its folder, at '../in'"),
        ("/in", "points outside its folder"),
        ("..\\in", "points outside its folder"),
        (7, "points outside its folder"),
        ("gone.safetensors", "gone.safetensors is missing"),
        ("model-00002-of-00002.safetensors", "lacks 'wte.weight'"),
    ],
)
def test_an_index_that_lies(shards, file, message):
    index = shards / "model.safetensors.index.json"
    edit_json(index, lambda index: index["weight_map"].update({"wte.weight": file}))
    assert_refused("convert model out --format int8", message)


def test_shards_need_their_index_and_are_never_replaced(shards):
    first = "model/model-00001-of-00002.safetensors"
    index = "model/model.safetensors.index.json"
    assert_refused(f"convert {index} {first} --force", "is the source")
    assert_refused("convert model model/out", "is inside the source")
    pathlib.Path(index).unlink()
    assert_refused("inspect model", "lacks their model.safetensors.index.json")


def test_force_replaces_a_folder_but_not_the_sources():
    convert("in out --format int8 --to orbax")
    assert_refused("convert in out --format int4 --to orbax", "pass --force")
    convert("in out --format mxfp4 --to orbax --force")
    assert str(jaxq.load("out")["h.0.mlp.c_fc.weight"].format) == "mxfp4"
    assert_refused("convert out out/ --to orbax --force", "is the source")
    pathlib.Path("in").rename("out/in")
    assert_refused("convert out/in out --to orbax --force", "a part of the source")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("convert in out --format int44", "unknown format 'int44'"),
        ("convert in out --format int8 --rule mlp", "not PATTERN=FORMAT"),
        ("convert in out --format int8 --rule mlp=int4", "Nearest paths: 'h.0.mlp."),
        ("convert in out --format int8 --rule *=none", "no weight that these rules quantize"),
        ("convert in bad --format int8", "pass --force"),
        ("convert in in --format int8 --force", "is the source"),
        ("convert in missing/out --format int8", "create the folder missing"),
        ("convert in . --format int8", "is a folder"),
        ("convert in . --format int8 --to orbax --force", "holds the current folder"),
        ("convert . out --format int8", "is a folder with no safetensors"),
        ("convert in out --format bfloat16", "no quantized weight"),
        ("convert bad out --format int8 --to orbax", "tensor 'fc.weight' holds NaN or Inf"),
        ("convert bad out --format mxfp4 --to msgpack", "tensor 'fc.weight' holds NaN or Inf"),
        ("convert missing out --format int8", "missing"),
        ("convert bad out --format nvfp4", "tensor 'fc.weight' holds NaN or Inf"),
        ("convert hf://gpt2 out --format int8", "hf://OWNER/MODEL"),
        ("inspect missing", "missing"),
    ],
)
def test_errors_are_one_line_and_lose_nothing(command, message):
    safetensors.numpy.save_file({"fc.weight": np.float32([[1, np.nan]])}, "bad")
    assert_refused(command, message)


@pytest.mark.thorough
def test_a_bit_budget_and_its_rules(monkeypatch):
    monkeypatch.setattr(_cli, "DEFAULT_FORMATS", ["int3-g32", "int5-g32"])
    assert (
        run("convert in planned --bits 5.5 --rule *c_fc*=none --save-rules r.json").exit_code == 0
    )
    rows = [row for row in jaxq.report(jaxq.load("planned")).rows if row.quantized]
    assert {row.format for row in rows} == {"int3-g32", "int5-g32"}
    assert 8 * sum(row.nbytes for row in rows) <= 5.5 * sum(row.size for row in rows)

    rules = pathlib.Path("r.json")
    rules.write_text(rules.read_text().replace("int3-g32", "mxfp4"))
    assert run("convert in edited --rules r.json").exit_code == 0
    formats = {row.format for row in jaxq.report(jaxq.load("edited")).rows if row.quantized}
    assert formats == {"mxfp4", "int5-g32"}

    for options, message in {
        "--bits 1": "too few",
        "--bits 4 --format int8": "drop --format",
        "--bits 5 --save-rules in": "in exists",
        "--bits 5 --save-rules out": "is the destination",
        "--rules missing.json": "missing.json",
    }.items():
        assert_refused(f"convert in out {options}", message)


def test_json_reports():
    planned = json.loads(convert("in out --format mxfp4 --dry-run --json"))
    done = json.loads(convert("in out --format mxfp4 --json"))
    listed = json.loads(run("inspect out --json").stdout)
    assert planned["would_write_nbytes"] == pathlib.Path("out").stat().st_size
    assert planned["nbytes"] == done["nbytes"] == listed["nbytes"]
    (row,) = (row for row in done["rows"] if row["path"] == "h.0.attn.c_attn.weight")
    w = TENSORS[row["path"]]
    assert row["sqnr_db"] == pytest.approx(sqnr_db(w, jaxq.quantize(w, "mxfp4", axis=0)))
    assert row | {"sqnr_db": None} in listed["rows"]
    assert done["sqnr_estimated"] is False


def test_a_terminal_gets_a_short_table_and_a_pipe_every_tensor(capsys, monkeypatch):
    save_tensors("many", {f"h.{i}.weight": normal(2, 2) for i in range(200)})
    assert run("inspect many").stdout.count(".weight") == 200
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    app(["inspect", "many"], standalone_mode=False)
    assert capsys.readouterr().out.count(".weight") == 1


def test_formats():
    listed = json.loads(run("formats --json").stdout)
    bits = {format["name"]: format["bits_per_weight"] for format in listed["formats"]}
    assert (bits["mxfp4"], bits["mxfp6"], bits["int4-g32-bf16"]) == (4.25, 6.25, 4.5)
    assert set(PRESETS) <= bits.keys()
    text = run("formats").stdout
    assert all(name in text for name in bits)
    for element in listed["elements"]:
        assert {jaxq.Format(name).element for name in element["aliases"]} <= {element["name"]}


def test_version():
    assert run("--version").stdout == f"jaxq {jaxq.__version__}\n"


def test_paths_as_people_type_them(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    convert("~/in ~/MODEL.SAFETENSORS")
    convert("MODEL.SAFETENSORS new/")
    convert("new folder --to Orbax")
    convert("folder m.msgpack")
    assert pathlib.Path("new/model.safetensors").is_file()
    assert serialization.msgpack_restore(pathlib.Path("m.msgpack").read_bytes()).keys() >= {
        *TENSORS
    }
    assert_refused("convert in m.gguf --format int8-g32-f16", "GGUF")
    assert_refused("convert in gs://bucket/m", "local paths, not gs:// URLs")
    assert_refused("convert in out --activations int8", "applies only when writing")


def test_a_large_embedding_left_in_floats_gets_advice():
    save_tensors("small", {"embeddings.weight": normal(256, 32), "fc.weight": normal(32, 32)})
    advice = convert("small out --format int8").splitlines()[-1]
    assert advice.endswith("add --rule embeddings.weight=int8")
    assert "--rule" not in convert(f"small out --format int8 --force {advice.split('add')[1]}")
