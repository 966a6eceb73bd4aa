"""A model from `quantize_model(cache=...)` goes on to be scored, saved and exported."""

import jax
import numpy as np
import pytest
from support import assert_close, assert_same_bits, is_qarray, normal

import jaxq

pytestmark = pytest.mark.unoptimized

X = normal(2, 4, 32)


def score(model, x):
    return model(x, decode=False)


@pytest.fixture
def model(nnx):
    return nnx.MultiHeadAttention(2, 32, decode=True, rngs=nnx.Rngs(0))


def test_compare_scores_it_without_its_cache(model):
    plain, cached = (jaxq.quantize_model(model, "int8", cache=each) for each in (None, "int8"))
    with pytest.warns(UserWarning, match="as it should be in training or scoring"):
        found = jaxq.compare(score, model, cached, [X], shares=False)
    assert found.sqnr_db == jaxq.compare(score, model, plain, [X], shares=False).sqnr_db


def test_none_takes_an_option_away(model, nnx):
    both = jaxq.quantize_model(model, "int8", activations="int4", cache="int8")
    both.init_cache(X.shape)
    both(X[:, :1])
    neither = jaxq.quantize_model(both, activations="none", cache="none")
    assert not any(map(is_qarray, jax.tree.leaves(nnx.state(neither, nnx.Cache), is_qarray)))
    assert_same_bits(neither.cached_key[...], jaxq.dequantize(both.cached_key.get_value()))
    assert_close(score(neither, X), score(jaxq.quantize_model(model, "int8"), X))
    rounding = jaxq.quantize_model(both, cache="none")
    assert np.abs(score(rounding, X) - score(neither, X)).max() > 0.01


def test_the_advice_of_a_refused_export_works(model, tmp_path):
    cached, path = jaxq.quantize_model(model, "int8", cache="int8"), tmp_path / "model.onnx"
    with pytest.raises(ValueError, match=r"export quantize_model\(model, cache='none'\)"):
        jaxq.export_model(path, score, cached, X)
    plain = jaxq.quantize_model(cached, cache="none")
    assert jaxq.export_model(path, score, plain, X).sqnr_db > 100


def test_the_advice_of_a_refused_load_works(model, nnx, tmp_path):
    used, path = jaxq.quantize_model(model, "int8"), tmp_path / "model.safetensors"
    used.init_cache(X.shape)
    jaxq.save(path, used)
    with pytest.raises(ValueError, match=r"Save nnx.state\(model, nnx.Not\(nnx.Cache\)\)"):
        jaxq.load(path, like=model)
    jaxq.save(path, nnx.state(used, nnx.Not(nnx.Cache)))
    assert_same_bits(score(jaxq.quantize_model(jaxq.load(path, like=model)), X), score(used, X))
