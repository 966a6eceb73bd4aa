"""Damaged files, failing disks and kills."""

import contextlib
import itertools
import pathlib
import pickle
import shutil
import signal
import struct
import subprocess
import sys

import jax
import msgpack
import numpy as np
import pytest
from checkpoint_support import (
    CONTAINERS,
    DATA,
    PUBLISHED,
    assert_refused,
    convert,
    corrupt_json,
    edit_json,
    quantization_of,
    rewrite_header,
    run,
    save_model,
    save_tensors,
    snapshot,
)
from flax import serialization
from rich.progress import Progress
from support import is_qarray, normal, sampled

import jaxq
from jaxq._checkpoints.source import open_checkpoint
from jaxq._checkpoints.tensor import read_all
from jaxq._qarray.qarray import check_leaves

pytestmark = pytest.mark.unoptimized

GGUF = (PUBLISHED / "gguf-kquants" / "model.gguf").read_bytes()
MSGPACK = (DATA / "version1.msgpack").read_bytes()
WITH_CONFIGS = sorted(file.parent.name for file in PUBLISHED.glob("*/config.json"))
JUNK = [None, True, -1, 0, 1, 3, 8, 2**70, 2.5, "", "int", "re:(", [], [0], [1, 1], {}, {"a": 1}]
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX limits and signals")


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def gguf_with(value):
    return b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 1) + b"k" + value


def flax_array(shape, dtype, data):
    return msgpack.packb({"w": msgpack.ExtType(1, msgpack.packb((shape, dtype, data)))})


BAD_FILES = {
    "pickle": (pickle.dumps({"w": np.ones(2)}), "in is a pickle"),
    "huge header": (struct.pack("<Q", 1 << 40) + b"{}", "too large"),
    "deep header": (struct.pack("<Q", 9005) + b'{"a":' + b"[" * 9000, "not a valid safetensors"),
    "cut gguf": (GGUF[:-40], "in is not a valid GGUF file"),
    "longer gguf": (GGUF + bytes(64), "64 bytes follow its last tensor"),
    "one byte": (b"\x80", "cut short"),
    "newer gguf": (GGUF[:4] + b"\4" + GGUF[5:], "has version 4"),
    "long gguf array": (gguf_with(struct.pack("<IIQ", 9, 0, 1 << 60)), "2,000,000 values"),
    "cut gguf array": (gguf_with(struct.pack("<IIQ", 9, 0, 1 << 20)), "runs past its end"),
    "deep gguf": (gguf_with(struct.pack("<I", 9) + struct.pack("<IQ", 9, 1) * 999), "100 levels"),
    "cut msgpack": (MSGPACK[:-9], "in is not a valid Flax msgpack file"),
    "newer msgpack": (MSGPACK.replace(b'version": "1"', b'version": "9"'), "version '9'"),
    "longer msgpack": (MSGPACK + b"more", "4 bytes follow its end"),
    "deep msgpack": (b"\x81\xa1a" * 9000, "at most 100 deep"),
    "long msgpack list": (b"\x81\xa1a\xdd\xff\xff\xff\xff", "2,000,000 values"),
    "long msgpack text": (b"\x81\xa1a\xdb\xff\xff\xff\xff", "100,000,000 bytes"),
    "short array": (flax_array([1 << 40], "float32", bytes(4)), "lacks its bytes"),
    "objects": (flax_array([1], "object", bytes(8)), "unsupported dtype 'object'"),
    "many axes": (flax_array([1] * 99, "int8", bytes(1)), "32 axes"),
}


@pytest.mark.parametrize("case", BAD_FILES)
def test_a_bad_file(case):
    content, message = BAD_FILES[case]
    pathlib.Path("in").write_bytes(content)
    assert_refused("convert in out --format int8", message)


def test_gguf_tensors_that_overlap():
    record = GGUF.index(b"blk.1.ffn_up.weight") + len("blk.1.ffn_up.weight") + 4 + 16 + 4
    pathlib.Path("in").write_bytes(GGUF[:record] + bytes(8) + GGUF[record + 8 :])
    assert_refused("inspect in", "does not start where the last one ends")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", b"{", "config.json is not valid JSON"),
        ("config.json", b"[" * 99_999, "config.json is past the limit of 100 levels"),
        ("config.json", b'{"a":' * 101 + b"1" + b"}" * 101, "past the limit of 100 levels"),
        ("config.json", b"version https://git-lfs", "config.json is a Git LFS pointer"),
        ("model.safetensors", b"version https://git-lfs", "model.safetensors is a Git LFS pointer"),
    ],
    ids=["cut", "very deep", "deep", "config pointer", "pointer"],
)
def test_a_bad_file_in_a_folder(name, content, message):
    (save_model("model", {"a.weight": normal(2, 2)}) / name).write_bytes(content)
    assert_refused("convert model out --format int8", message)


def test_a_config_past_the_limit_is_not_read():
    with (save_model("model", {}) / "config.json").open("wb") as file:
        file.truncate(10**8 + 1)
    with pytest.raises(ValueError, match="past the limit of 100,000,000 bytes"):
        jaxq.load("model")


def test_a_folder_of_pickles():
    pathlib.Path("model").mkdir()
    pathlib.Path("model/pytorch_model.bin").write_bytes(b"PK\3\4")
    assert_refused("inspect model", "only in pytorch_model.bin, a pickle")


def test_a_source_that_changes_while_it_is_read():
    jaxq.save("in", normal(4))
    opened = open_checkpoint(pathlib.Path("in"))
    jaxq.save("in", normal(4, seed=1))
    with pytest.raises(ValueError, match="in changed while"):
        read_all(opened.tree)


def is_refused(path):
    """Otherwise, all of it can be read and is what it claims to be."""
    try:
        tree = open_checkpoint(pathlib.Path(path)).tree
        for stated, x in zip(*map(jax.tree.leaves, (tree, read_all(tree))), strict=True):
            assert np.shape(stated) == np.shape(x)
            assert getattr(stated, "dtype", None) == getattr(x, "dtype", None)
    except (ValueError, OSError) as error:
        assert str(path) in str(error)
        return True
    for q in filter(is_qarray, jax.tree.leaves(tree, is_leaf=is_qarray)):
        check_leaves(q)
    return False


@pytest.mark.parametrize("kind", ["safetensors", "msgpack", "flax", "gguf"])
def test_fuzzed_bytes(kind):
    tree = {"a": [normal(2), 1.5, "text"], "q": jaxq.quantize(normal(4, 8), "int4")}
    if kind in CONTAINERS:
        jaxq.save("fuzzed", tree, to=kind)
        original = pathlib.Path("fuzzed").read_bytes()
    else:
        original = GGUF if kind == "gguf" else serialization.to_bytes(tree)
    rng, refused = np.random.default_rng(0), 0
    for _ in range(400):
        data = bytearray(original)
        for at in rng.integers(min(len(data), 600), size=rng.integers(1, 4)):
            near = data[at] ^ 1 << rng.integers(8)
            data[at] = rng.choice([0, 255, near, near, rng.integers(256)])
        pathlib.Path("fuzzed").write_bytes(data[: rng.integers(10 * len(data))])
        refused += is_refused("fuzzed")
    assert 200 < refused < 400


@pytest.mark.parametrize("folder", sampled(WITH_CONFIGS, every=3))
def test_fuzzed_configs_and_headers(folder):
    rng, refused = np.random.default_rng(0), 0

    def reshape(header):
        entry = header[rng.choice([name for name in header if name != "__metadata__"])]
        size = int(np.prod(entry["shape"]))
        shapes = [[size], [1, size], [size, 1], [1, *entry["shape"]], entry["shape"][::-1]]
        entry["shape"] = shapes[rng.integers(len(shapes))]

    for turn in range(40):
        model = pathlib.Path(shutil.copytree(PUBLISHED / folder, "fuzzed", dirs_exist_ok=True))
        if turn % 4:
            edit_json(model / "config.json", lambda c: corrupt_json(quantization_of(c), JUNK, rng))
        else:
            rewrite_header(model / "model.safetensors", reshape)
        refused += is_refused(model)
    assert refused


# Orbax abandons the reads that are under way when one of them fails.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_fuzzed_orbax_metadata():
    rng, refused = np.random.default_rng(0), 0
    jaxq.save("whole", {"a": [normal(2), 1], "q": jaxq.quantize(normal(4, 8), "int4")}, to="orbax")
    for _ in range(60):
        folder = pathlib.Path(shutil.copytree("whole", "fuzzed", dirs_exist_ok=True))
        name = rng.choice(["_METADATA"] * 4 + ["_CHECKPOINT_METADATA", "_sharding"])
        edit_json(folder / name, lambda settings: corrupt_json(settings, JUNK, rng))
        refused += is_refused(folder)
    assert refused > 10


@contextlib.contextmanager
def a_disk_that_fills_at(nbytes):
    import resource

    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, usual[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)


@posix_only
@pytest.mark.parametrize("to", [*CONTAINERS, "compressed-tensors"])
def test_a_full_disk_leaves_the_old_checkpoint(to):
    save_model("model", {"a.weight": normal(4, 8), "embed.weight": normal(600, 1000)})
    convert(f"model out --format int8 --to {to}")
    with a_disk_that_fills_at(1 << 20):
        assert_refused(f"convert model out --format int8 --to {to} --force", "cannot write out")


@posix_only
@pytest.mark.parametrize(("to", "name"), [("safetensors", "SIGTERM"), ("orbax", "SIGINT")])
def test_a_signal_leaves_the_old_checkpoint_and_no_draft(to, name, monkeypatch):
    save_tensors("in", {f"w{i}": normal(512, 1024, seed=i) for i in range(8)})
    jaxq.save("out", {"old": 1}, to=to)
    before, number, turns = snapshot("."), getattr(signal, name), itertools.count()
    monkeypatch.setattr(
        Progress, "advance", lambda *_: next(turns) == 5 and signal.raise_signal(number)
    )
    usual = signal.signal(number, signal.default_int_handler)  # a shell may have it ignored
    try:
        result = run(f"convert in out --to {to} --force")
    finally:
        signal.signal(number, usual)
    assert (result.exit_code, result.stderr) == (128 + number, "")
    assert snapshot(".") == before


@posix_only
@pytest.mark.thorough
@pytest.mark.parametrize("number", ["SIGKILL", "SIGTERM"])
def test_a_kill_leaves_the_old_checkpoint(number):
    save_tensors("in", {"a": normal(4), "b": normal(4)})
    pathlib.Path("out").write_bytes(b"old")
    before = snapshot(".")
    # The signal arrives when the draft is half written.
    script = (
        "import os, signal; from jaxq import _cli; from rich.progress import Progress;"
        f"Progress.advance = lambda *given: given[-1] and os.kill(os.getpid(), signal.{number});"
        "_cli.app(['convert', 'in', 'out', '--force'])"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True)
    assert abs(result.returncode) % 128 == getattr(signal, number)
    assert before.items() <= snapshot(".").items()
    assert (snapshot(".") == before) == (number == "SIGTERM")


@posix_only
@pytest.mark.thorough
@pytest.mark.parametrize("cause", ["SIGINT", "SIGTERM", "full disk"])
def test_orbax_leaves_no_draft_and_no_noise(cause):
    save_tensors("in", {f"w{i}": normal(512, 1024, seed=i) for i in range(8)})
    before = snapshot(".")
    # Several tensors are being written when the signal arrives, or when the first of them fails.
    script = f"""
import itertools, os, resource, signal
from jaxq import _cli
from rich.progress import Progress
signal.signal(signal.SIGINT, signal.default_int_handler)
if {cause!r} == "full disk":
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
else:
    turns, number = itertools.count(), getattr(signal, {cause!r})
    Progress.advance = lambda *_: next(turns) == 5 and os.kill(os.getpid(), number)
_cli.app(["convert", "in", "out", "--to", "orbax"])
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == {"SIGINT": 130, "SIGTERM": 143, "full disk": 1}[cause]
    assert len(result.stderr.splitlines()) == (cause == "full disk"), result.stderr
    assert snapshot(".") == before
