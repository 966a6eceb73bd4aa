"""Quantizing and running on eight devices."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType, NamedSharding
from support import assert_close, assert_same_bits, assert_stays_packed, normal, sampled

import jaxq

pytestmark = pytest.mark.usefixtures("unoptimized")

P = jax.P
AXIS_TYPES = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
WEIGHTS = {"up": {"kernel": normal(128, 256)}, "down": {"kernel": normal(256, 128, seed=1)}}
SPECS = {"up": {"kernel": P(None, "model")}, "down": {"kernel": P("model", None)}}
X = normal(2, 128, seed=2)


def mesh_of(kind):
    return jax.make_mesh((2, 4), ("data", "model"), (kind, kind), devices=jax.devices("cpu"))


def placed(tree, specs, mesh):
    return jax.tree.map(lambda x, spec: jax.device_put(x, NamedSharding(mesh, spec)), tree, specs)


def collectives(fn, *args):
    """(kind, result type) of each one in the compiled program."""
    text = jax.jit(fn).lower(*args).compile().as_text()
    pattern = r"= (\S+?)(?:\{\S*)? (all-gather|all-reduce|all-to-all|collective-permute)[-(]"
    assert len(re.findall(pattern, text)) == text.count("channel_id=")
    return {(kind, result) for result, kind in re.findall(pattern, text)}


def mlp(params, x, out_sharding=None):
    hidden = jax.nn.relu(x @ params["up"]["kernel"])
    return jnp.matmul(hidden, params["down"]["kernel"], out_sharding=out_sharding)


@AXIS_TYPES
@pytest.mark.parametrize("format", sampled(["int8", "uint4-g32-asym", "nvfp4"]))
def test_tensor_parallel_model(kind, format):
    mesh, expected = mesh_of(kind), jaxq.quantize_tree(WEIGHTS, format)
    params = placed(WEIGHTS, SPECS, mesh)
    q = jaxq.quantize_tree(params, format)
    assert_same_bits(q, expected)
    for name, spec in SPECS.items():
        data, sharding = jax.tree.leaves(q[name])[0], NamedSharding(mesh, spec["kernel"])
        assert data.sharding.is_equivalent_to(sharding, 2)
        assert jaxq.dequantize(q[name])["kernel"].sharding.is_equivalent_to(sharding, 2)
        assert q[name]["kernel"].values.sharding.is_equivalent_to(sharding, 2)
    for name in WEIGHTS:
        moved = collectives(lambda p: jaxq.quantize_tree(p, format), params[name])
        assert {kind for kind, _ in moved} <= {"all-reduce"}  # of a maximum

    out_sharding = P() if kind == AxisType.Explicit else None
    run = jaxq.with_qarrays(functools.partial(mlp, out_sharding=out_sharding))
    with jax.set_mesh(mesh):
        assert collectives(run, q, X) == {("all-reduce", "f32[2,128]")}
        assert_stays_packed(run, q, X)
        y = jax.jit(run)(q, X)
    assert_close(y, mlp(jaxq.dequantize(expected), X))


@AXIS_TYPES
@pytest.mark.parametrize(("format", "length"), [("mxfp4", 64), ("int3-g32", 76)])
def test_blocks_that_straddle_shards(kind, format, length):
    w, mesh = normal(length, 8), mesh_of(kind)
    q = jaxq.quantize(placed(w, P("model", "data"), mesh), format, axis=0)
    expected = jaxq.quantize(w, format, axis=0)
    assert_same_bits((q, jaxq.dequantize(q)), (expected, jaxq.dequantize(expected)))


def test_an_explicit_mesh_under_scan_lookup_and_reshard():
    mesh, tokens = mesh_of(AxisType.Explicit), jnp.array([3, 1])
    params = {"embedding": normal(16, 64), "kernel": normal(2, 64, 64, seed=1)}

    def model(params, split=lambda w: w):
        x = params["embedding"][tokens]
        return jax.lax.scan(lambda x, w: (x, x @ split(w)), x, params["kernel"])[1]

    rules = [jaxq.Rule("*", "mxfp4")]
    expected = model(jaxq.dequantize(jaxq.quantize_tree(params, rules)))
    specs = {"embedding": P(), "kernel": P(None, "data", "model")}
    q = jaxq.quantize_tree(placed(params, specs, mesh), rules)
    run = functools.partial(model, split=lambda w: jax.reshard(w, P(None, "model")))
    with jax.set_mesh(mesh):
        assert_close(jax.jit(jaxq.with_qarrays(run))(q), expected)


@AXIS_TYPES
@pytest.mark.parametrize("format", sampled(["int8", "mxfp4", "int4-g128"]))
def test_shard_map_inside_the_model(kind, format):
    mesh = mesh_of(kind)

    @jax.shard_map(mesh=mesh, in_specs=(SPECS, P()), out_specs=P())
    def model(params, x):
        return jax.lax.psum(mlp(params, x), "model")

    q, run = jaxq.quantize_tree(placed(WEIGHTS, SPECS, mesh), format), jaxq.with_qarrays(model)
    assert_close(jax.jit(run)(q, X), mlp(jaxq.dequantize(jaxq.quantize_tree(WEIGHTS, format)), X))
    assert_stays_packed(run, q, X)
    assert collectives(run, q, X) == {("all-reduce", "f32[2,128]")}


def test_a_model_inside_shard_map():
    mesh, columns = jax.sharding.Mesh(jax.devices("cpu")[:2], "model"), P(None, "model")
    x, q = normal(1, 2048), jaxq.quantize(normal(2048, 8192), "mxfp4", axis=0)
    for rows in (x, x.repeat(4, 0)):
        product = jaxq.with_qarrays(functools.partial(jnp.matmul, rows))
        sharded = jax.shard_map(product, mesh=mesh, in_specs=columns, out_specs=columns)
        assert_close(jax.jit(sharded)(q), rows @ q)


def test_a_sharding_constraint_reaches_the_leaves():
    sharding = NamedSharding(mesh_of(AxisType.Auto), P(None, "model"))
    q = jaxq.quantize(WEIGHTS["up"]["kernel"], "mxfp4", axis=0)
    run = jaxq.with_qarrays(lambda w: X @ jax.lax.with_sharding_constraint(w, sharding))
    y = jax.jit(run)(q)
    assert_close(y, X @ q)
    assert y.sharding.is_equivalent_to(sharding, 2)


@pytest.mark.thorough
@AXIS_TYPES
def test_calibrated_methods_give_what_one_device_does(kind):
    def fitted(params, model):
        calibration = jaxq.calibrate(model, params, [normal(512, 128)], progress=False)
        q = jaxq.quantize_tree(params, "int4-g32", method="gptq", calibration=calibration)
        static = jaxq.with_qarrays(model, activations="int8", calibration=calibration)
        return q, jax.jit(static)(q, X)

    _, expected = fitted(WEIGHTS, mlp)
    with jax.set_mesh(mesh := mesh_of(kind)):
        model = functools.partial(mlp, out_sharding=P() if kind == AxisType.Explicit else None)
        q, actual = fitted(placed(WEIGHTS, SPECS, mesh), model)
    data = jax.tree.leaves(q["up"])[0]
    assert data.sharding.is_equivalent_to(NamedSharding(mesh, P(None, "model")), 2)
    assert_close(actual, expected, 0.02)  # sums in another order can move a near tie
