"""What the tests of checkpoints share."""

import json
import pathlib
import shlex

import numpy as np
import safetensors.numpy
from typer.testing import CliRunner

from jaxq._cli import app

DATA = pathlib.Path(__file__).parent / "data"
PUBLISHED = DATA / "checkpoints"
CONTAINERS = ["safetensors", "orbax", "msgpack"]


def run(command):
    return CliRunner().invoke(app, shlex.split(command), catch_exceptions=False)


def convert(arguments):
    result = run(f"convert {arguments}")
    assert result.exit_code == 0, result.stderr
    return result.stdout


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in pathlib.Path(folder).rglob("*")}


def assert_refused(command, message):
    """With one line, and with nothing in the current folder changed."""
    before, result = snapshot("."), run(command)
    assert result.exit_code == 1
    (line,) = result.stderr.splitlines()
    assert line.startswith("error: ")
    assert message in line
    assert snapshot(".") == before


def save_tensors(path, tensors, metadata=None):
    """Through the safetensors library, FP8 included."""
    arrays = {name: np.require(x, requirements="C") for name, x in tensors.items()}
    safetensors.numpy.save_file(arrays, path, metadata)


def save_model(folder, tensors, quantization_config=None, **config):
    folder = pathlib.Path(folder)
    folder.mkdir()
    save_tensors(folder / "model.safetensors", tensors, {"format": "pt"})
    config |= {"quantization_config": quantization_config} if quantization_config else {}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def quantization_of(config):
    return config.get("quantization") or config["quantization_config"]


def edit_json(path, change):
    value = json.loads(path.read_bytes())
    change(value)
    path.write_text(json.dumps(value))


def rewrite_header(path, change):
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    change(header)
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data[end:])


def corrupt_json(root, junk, rng):
    """Replaces one value, usually a deep one."""
    node = root
    while isinstance(node, dict | list) and node:
        parent, keys = node, list(node) if isinstance(node, dict) else range(len(node))
        key = keys[rng.integers(len(keys))] if rng.random() < 0.7 else keys[-1]
        node = node[key] if rng.random() < 0.9 else None
    parent[key] = junk[rng.integers(len(junk))]
