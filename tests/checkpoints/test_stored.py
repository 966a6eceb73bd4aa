"""What users stored with earlier releases. The samples in `data/version4` are never regenerated."""

import pickle

import jax
import numpy as np
import pytest
from checkpoint_support import DATA
from flax import serialization
from support import assert_close, assert_same_bits

import jaxq

STORED = DATA / "version4"
WEIGHTS = dict(np.load(STORED / "expected.npz"))
X, STATIC = WEIGHTS.pop("x"), WEIGHTS.pop("static")


@pytest.fixture(scope="module")
def tree():
    return jaxq.load(STORED / "tree.orbax")


def test_jaxqs_orbax_checkpoint(tree):
    assert_same_bits(jaxq.dequantize(tree), WEIGHTS)


def test_a_pickle(tree):
    assert_same_bits(pickle.loads((STORED / "tree.pickle").read_bytes()), tree)


def test_flaxs_bytes(tree):
    assert_same_bits(serialization.from_bytes(tree, (STORED / "tree.msgpack").read_bytes()), tree)


def test_a_users_own_orbax_checkpoint(tree):
    assert_same_bits(jaxq.load(STORED / "own.orbax", like=tree), tree)


def test_an_exported_function(tree):
    exported = jax.export.deserialize(bytearray((STORED / "products.export").read_bytes()))
    assert_close(exported.call(tree, X), {name: X @ w for name, w in WEIGHTS.items()})


def test_a_calibration(tree):
    ranges = jaxq.load_calibration(STORED / "calibration.safetensors")
    static = jaxq.with_qarrays(lambda p: X @ p["kernel"], activations="int8", calibration=ranges)
    assert_close(jax.jit(static)({"kernel": tree["smoothed"]}), STATIC)


def test_rules():
    assert jaxq.load_rules(STORED / "rules.json") == [
        jaxq.Rule("*/head/*", None),
        jaxq.Rule("*mlp*", "lut4-g64-f16-h64", axis=(0, 1), scaling="mse"),
        jaxq.Format.parse("mxfp4"),
    ]


def test_a_tuning():
    text = (STORED / "tuning.json").read_text()
    assert jaxq.Tuning.from_json(text).to_json() == text
