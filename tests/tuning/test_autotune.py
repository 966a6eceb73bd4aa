import json

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import VARIED, assert_close, floats, kernels_of, kernels_solving, normal, sampled

import jaxq
from jaxq._kernels import cpu_tiled, registry, xla
from jaxq._numerics.meshes import shape_of
from jaxq._tuning import trials
from jaxq._tuning.trials import sample

pytestmark = pytest.mark.unoptimized

X = normal(3, 64)
PARAMS = jaxq.quantize_tree({name: {"kernel": normal(64, 64)} for name in "ab"}, "int4-g32")


def model(params, x, twice=False):
    y = jnp.tanh(x @ params["a"]["kernel"]) @ params["b"]["kernel"]
    return y[:1] @ params["a"]["kernel"] if twice else y


def products(tuning):
    return json.loads(tuning.to_json())["products"]


def pretend_times(monkeypatch, **ms):
    """By kernel. No test depends on which is really the fastest."""

    def race(runs):
        return {key: ms.get(key.kernel.name, 1.0) if key else 2.0 for key in runs}

    monkeypatch.setattr(trials, "race", race)


@pytest.fixture(scope="module")
def tuning():
    with pytest.MonkeyPatch.context() as patch:
        pretend_times(patch, portable=0.5)
        return jaxq.autotune(model, PARAMS, X, progress=False)


def test_each_distinct_product_is_timed_once(capsys):
    tuning = jaxq.autotune(model, *shape_of((PARAMS, X)), twice=True, progress=False)
    assert [p["product"].split()[0] for p in products(tuning)] == ["float32[3,64]", "float32[1,64]"]
    assert all(p["ms"] <= p["default_ms"] and not p["discarded"] for p in products(tuning))
    run = jaxq.with_qarrays(model, implementation=tuning)
    assert_close(run(PARAMS, X, twice=True), model(jaxq.dequantize(PARAMS), X, twice=True))
    assert capsys.readouterr() == ("", "")


def test_the_winner_is_used_and_shown_beside_dense(tuning):
    assert kernels_of(jaxq.with_qarrays(model, implementation=tuning), PARAMS, X) == {"portable"}
    assert str(tuning).splitlines()[2].split()[-5:] == [
        "portable",
        "0.500",
        "1.000",
        "2.000",
        "4.00x",
    ]
    assert "4.00x" in tuning._repr_html_()


def test_a_gain_within_noise_keeps_the_default(monkeypatch):
    pretend_times(monkeypatch, portable=0.97)
    tuning = jaxq.autotune(model, PARAMS, X, progress=False)
    assert {products(tuning)[0]["kernel"]} == kernels_of(jaxq.with_qarrays(model), PARAMS, X)


def test_kernels_that_fail_or_disagree_are_discarded(monkeypatch):
    def run(*args):
        return xla.PORTABLE.run(*args)

    def fail(*_):
        raise RuntimeError("out of shared memory")

    bad = {
        "wrong": lambda *args: run(*args).at[2, 5].add(0.01),
        "nan": lambda *args: run(*args).at[0, 0].set(jnp.nan),
        "failing": fail,
    }
    kernels = [xla.PORTABLE._replace(name=name, run=fn) for name, fn in bad.items()]
    monkeypatch.setattr(registry, "KERNELS", (*kernels[:2], cpu_tiled.TILED_DOT, kernels[2]))
    pretend_times(monkeypatch, **dict.fromkeys(bad, 0.1))
    tuning = jaxq.autotune(model, PARAMS, X, progress=False)
    assert (products(tuning)[0]["kernel"], products(tuning)[0]["default_ms"]) == ("cpu_tiled", None)
    for text in ("wrong, since it is off by 0.01", "off by nan", "out of shared memory"):
        assert text in str(tuning)
    assert jaxq.Tuning.from_json(tuning.to_json()) == tuning
    monkeypatch.setattr(registry, "KERNELS", kernels)
    with pytest.raises(RuntimeError, match="no kernel gives"):
        jaxq.autotune(model, PARAMS, X, progress=False)


def test_every_tiling_is_tried_and_the_best_is_kept(monkeypatch):
    tried, x = [], normal(1, 1024)
    w = jax.eval_shape(lambda: jaxq.quantize(jnp.ones((1024, 4096)), "int8", axis=0))

    def race(runs):
        tried.extend(key.tiling.weights for key in runs if key and key.tiling)
        return {key: 0.5 if key and key.tiling == (1 << 18,) else 1.0 for key in runs}

    monkeypatch.setattr(trials, "race", race)
    tuning = jaxq.Tuning.from_json(jaxq.autotune(jnp.matmul, x, w, progress=False).to_json())
    assert tried == [1 << 20, 1 << 18]
    text = jax.jit(jaxq.with_qarrays(jnp.matmul, implementation=tuning)).lower(x, w).as_text()
    assert "1024x256xi8" in text


def test_json_survives_an_editor(tuning):
    text = tuning.to_json()
    for saved in (text, "\ufeff" + text.replace("\n", "\r\n"), text.encode("utf-16")):
        assert jaxq.Tuning.from_json(saved) == tuning


def test_a_stored_tuning_still_finds_its_product(tuning):
    product = "float32[3,64] x float32[64,64] (int4-g32, 32x1) over [1][0]"
    entry = {"product": product, "kernel": "portable", "tiling": "", "discarded": []}
    entry |= {"ms": 1, "default_ms": 2, "dense_ms": 3}
    text = json.dumps({"version": 1, "device": tuning.device, "products": [entry]})
    run = jaxq.with_qarrays(model, implementation=jaxq.Tuning.from_json(text))
    assert kernels_of(run, PARAMS, X) == {"portable"}


@pytest.mark.parametrize(
    ("text", "message"),
    [("tuning.json", "Expecting value"), ("{}", "lacks 'version'"), ('{"version": 2}', "newer")],
)
def test_other_text_is_refused(text, message):
    with pytest.raises(ValueError, match=f"cannot read a Tuning: .*{message}"):
        jaxq.Tuning.from_json(text)


def test_where_it_does_not_apply_it_warns_and_takes_the_default(tuning):
    def edited(old, new):
        return jaxq.Tuning.from_json(tuning.to_json().replace(old, new))

    for other, x, message in [
        (edited(tuning.device, "NVIDIA L4"), X, "measured on NVIDIA L4, and this is cpu"),
        (edited("portable", "mosaic_matmul"), X, "mosaic_matmul that is not available"),
        (tuning, X[:2], r"has not seen float32\[2,64\]"),
    ]:
        with pytest.warns(UserWarning, match=message):
            chosen = kernels_of(jaxq.with_qarrays(model, implementation=other), PARAMS, x)
        assert chosen == kernels_of(jaxq.with_qarrays(model), PARAMS, x)
    with pytest.warns(UserWarning, match="must stay portable"):
        jax.export.export(jax.jit(jaxq.with_qarrays(model, implementation=tuning)))(PARAMS, X)


def test_misuse_is_named(tuning):
    with pytest.raises(ValueError, match="no product with a QArray"):
        jaxq.autotune(model, jaxq.dequantize(PARAMS), X)
    with pytest.raises(TypeError, match="needs a function"):
        jaxq.autotune(PARAMS, X)
    with pytest.raises(ValueError, match="a Tuning has only products"):
        jaxq.quantize(X, "mxfp4", implementation=tuning)


def test_shards_are_tuned(monkeypatch):
    pretend_times(monkeypatch, cpu_tiled=0.5)
    columns = jax.NamedSharding(jax.sharding.Mesh(jax.devices("cpu")[:2], "m"), jax.P(None, "m"))
    w = jax.device_put(PARAMS["a"]["kernel"], columns)
    tuning = jaxq.autotune(jnp.matmul, X, w, progress=False)
    with kernels_solving() as solved:
        assert_close(jaxq.matmul(X, w, implementation=tuning), X @ floats(w))
    assert ("cpu_tiled", (64, 32)) in solved


@pytest.mark.thorough
def test_convolutions_activations_and_gradients():
    net, x = nn.Sequential([nn.Conv(32, (3,)), nn.Dense(32), nn.Dense(8)]), normal(2, 5, 32)
    params = jaxq.quantize_tree(net.init(jax.random.key(0), x), "int8")
    step = jax.value_and_grad(lambda params, x: net.apply(params, x).sum(), 1)
    options = {"activations": [jaxq.Rule("*layers_2*", "int8")]}
    tuning = jaxq.autotune(step, params, x, progress=False, **options)
    assert any("conv" in p["product"] for p in products(tuning))
    assert not any(p["discarded"] for p in products(tuning))
    actual, expected = (
        jax.jit(jaxq.with_qarrays(step, implementation=each, **options))(params, x)
        for each in (tuning, None)
    )
    assert_close(actual, expected, 1e-3)


def test_an_nnx_module(nnx):
    layer = jaxq.quantize_tree(nnx.Linear(64, 8, rngs=nnx.Rngs(0)), "mxfp4")
    tuning = jaxq.autotune(layer, X, progress=False)
    assert_close(jaxq.with_qarrays(layer, implementation=tuning)(X), jaxq.dequantize(layer)(X))


@pytest.mark.parametrize("format", sampled([*VARIED, "float8_e4m3fnuz", "mxfp8"], every=8))
def test_samples_are_finite_and_varied(format):
    like = jax.eval_shape(lambda: jaxq.quantize(jnp.ones((64, 64), jnp.float16), format))
    q = sample(like, np.random.default_rng(0))
    assert jax.tree.flatten(shape_of(q)) == jax.tree.flatten(shape_of(like))
    assert 0.01 < floats(q).std() < 100


def test_text_from_a_file_stays_text():
    names = dict.fromkeys(["product", "kernel", "tiling"], "\x1b[2J")
    product = names | {"ms": 1, "default_ms": 1, "dense_ms": 1, "discarded": ["\x1b"]}
    stored = {"version": 1, "device": "\x1b[31m", "products": [product]}
    tuning = jaxq.Tuning.from_json(json.dumps(stored))
    with pytest.warns(UserWarning, match="was measured on") as caught:
        jaxq.matmul(normal(8), jaxq.quantize(normal(8, 2), "int8", axis=0), implementation=tuning)
    assert "\x1b" not in f"{tuning}{tuning._repr_html_()}{caught[0].message}"
