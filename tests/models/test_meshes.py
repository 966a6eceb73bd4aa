"""Quantizing and running on eight devices."""

import functools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from mesh_support import SPECS, mesh_of, mlp
from support import (
    assert_close,
    assert_same_bits,
    assert_stays_packed,
    collectives,
    floats,
    kernels_solving,
    needs_native,
    normal,
    sampled,
)

import jaxq

pytestmark = pytest.mark.unoptimized

P = jax.P
AXIS_TYPES = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
WEIGHTS = {"up": {"kernel": normal(128, 256)}, "down": {"kernel": normal(256, 128, seed=1)}}
X = normal(2, 128, seed=2)


def placed(tree, specs, mesh):
    return jax.tree.map(lambda x, spec: jax.device_put(x, NamedSharding(mesh, spec)), tree, specs)


@AXIS_TYPES
@pytest.mark.parametrize("format", sampled(["nvfp4", "int8", "uint4-g32-asym"], 3))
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
@pytest.mark.parametrize(
    ("format", "activations"),
    sampled([("int4-g32", "int8"), ("fp8-g128x128", "fp8-g128"), ("mxfp4", "mxfp8")], every=3),
)
def test_tensor_parallel_activations_gather_no_weight(kind, format, activations):
    mesh = jax.make_mesh((8,), ("model",), (kind,), devices=jax.devices("cpu"))
    weights = {"up": {"kernel": normal(128, 1024)}, "down": {"kernel": normal(1024, 128, seed=1)}}
    model = functools.partial(mlp, out_sharding=P() if kind == AxisType.Explicit else None)
    expected = jaxq.with_qarrays(mlp, activations=activations)(
        jaxq.quantize_tree(weights, format), X
    )
    q = jaxq.quantize_tree(placed(weights, SPECS, mesh), format)
    run = jaxq.with_qarrays(model, activations=activations)
    with jax.set_mesh(mesh):
        moved = collectives(run, q, X)
        assert_close(jax.jit(run)(q, X), expected, 1e-3)
    assert moved - {("all-reduce", "s32[2,1]")} == {("all-reduce", "f32[2,128]")}  # each row's peak


@AXIS_TYPES
@pytest.mark.parametrize("spec", sampled([P("data"), P(None, "data")]), ids=str)
def test_fsdp_gathers_packed_bytes(kind, spec):
    mesh = jax.make_mesh((8,), ("data",), (kind,), devices=jax.devices("cpu"))
    w, x = normal(256, 64), normal(16, 256, seed=1)
    q = jaxq.quantize(placed(w, spec, mesh), "int4-g32-f16", axis=0)
    rows = placed(x, P("data"), mesh)

    @jaxq.with_qarrays
    def layer(x, w):
        if kind == AxisType.Explicit:
            return jnp.matmul(x, w, out_sharding=P("data"))
        return jax.lax.with_sharding_constraint(x @ w, P("data"))

    with jax.set_mesh(mesh):
        moved, y = collectives(layer, rows, q), jax.jit(layer)(rows, q)
    assert moved == {("all-gather", "u8[128,64]"), ("all-gather", "f16[8,64]")}
    assert_close(y, x @ floats(q))


@pytest.mark.parametrize(
    ("implementation", "kernel"),
    [
        pytest.param(None, "native", marks=needs_native),
        ("xla", "cpu_tiled"),
        pytest.param("pallas", "fused_matmul", marks=pytest.mark.thorough),
    ],
)
@pytest.mark.parametrize("format", sampled(["int4-g128", "nvfp4"]))
def test_kernels_run_on_each_shard(implementation, kernel, format):
    """The groups of 128 straddle the down projection's shards."""
    q = jaxq.quantize_tree(placed(WEIGHTS, SPECS, mesh_of(AxisType.Auto)), format)
    run = jaxq.with_qarrays(mlp, implementation=implementation)
    with kernels_solving() as solved:
        compiled = jax.jit(run).lower(q, X).compile()
    assert {(kernel, (128, 64)), (kernel, (64, 128))} <= solved
    assert collectives(run, q, X) == {("all-reduce", "f32[2,128]")}
    assert_close(compiled(q, X), mlp(jaxq.dequantize(jax.device_get(q)), X))


@pytest.mark.thorough
def test_a_new_process_runs_a_product_from_the_persistent_cache(tmp_path):
    script = f"""if True:
        import jax, jaxq, numpy as np
        jax.config.update("jax_num_cpu_devices", 2)
        jax.config.update("jax_compilation_cache_dir", {str(tmp_path)!r})
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        jax.config.update("jax_remove_custom_partitioning_ptr_from_cache_key", True)
        rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices("cpu"), "m"), jax.P("m"))
        q = jaxq.quantize(jax.device_put(np.ones((64, 8), "f4"), rows), "mxfp4", axis=0)
        print(np.asarray(jax.jit(jaxq.matmul)(np.ones(64, "f4"), q))[0])
    """
    entries = []
    for _ in range(2):
        command = [sys.executable, "-W", "error::UserWarning", "-c", script]
        assert subprocess.check_output(command, text=True) == "64.0\n"
        entries.append(sorted(tmp_path.iterdir()))
    assert entries[0] == entries[1] != []


def test_a_sharded_product_has_derivatives_batches_and_exports():
    q = jaxq.quantize_tree(placed(WEIGHTS, SPECS, mesh_of(AxisType.Auto)), "int4-g32")

    def results(model, params):
        return jax.vmap(jax.value_and_grad(lambda x: (model(params, x) ** 2).sum()))(X)

    run = jax.jit(functools.partial(results, jaxq.with_qarrays(mlp)))
    assert_close(run(q), results(mlp, jaxq.dequantize(jax.device_get(q))))
    exported = jax.export.export(run)(q)
    assert_close(exported.call(q), run(q))


@pytest.mark.parametrize("kind", sampled([AxisType.Explicit, AxisType.Auto]), ids=str)
@pytest.mark.parametrize("length", sampled([256, 64]))
def test_mx_kernels_run_on_each_shard(kind, length):
    """Blocks straddle the shards of the shorter array, which is then not cut along them."""
    w, mesh = normal(length, 8), mesh_of(kind)
    sharded, expected = placed(w, P("model", "data"), mesh), jaxq.quantize(w, "mxfp4", axis=0)

    def both_ways(w):
        q = jaxq.quantize(w, "mxfp4", axis=0, implementation="pallas")
        return q, jaxq.dequantize(q, implementation="pallas")

    assert_same_bits(both_ways(sharded), (expected, jaxq.dequantize(expected)))
    assert bool(collectives(both_ways, sharded)) == (length == 64)
    assert_same_bits(jax.vmap(both_ways)(sharded[None])[1][0], jaxq.dequantize(expected))


@AXIS_TYPES
@pytest.mark.parametrize(("format", "length"), sampled([("int3-g32", 76), ("mxfp4", 64)]))
@pytest.mark.optimized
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
@pytest.mark.parametrize("format", sampled(["int4-g128", "int8", "mxfp4"], 3))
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


def halves(fn, in_specs, out_specs):
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], "m")
    return jax.shard_map(fn, mesh=mesh, in_specs=in_specs, out_specs=out_specs)


def test_a_short_last_block_cannot_be_split_unseen():
    x, q = normal(2, 960), jaxq.quantize(normal(960, 8), "int4-g128", axis=0)
    specs = (P(None, "m"), P("m")), P()

    def summed(x, w):
        return jax.lax.psum(x @ w, "m")

    for fn in (jaxq.with_qarrays(summed), summed, lambda x, w: summed(x, jaxq.dequantize(w))):
        with pytest.raises(ValueError, match="split or joined along axis 0"):
            halves(fn, *specs)(x, q)
    assert_close(jax.jit(jaxq.with_qarrays(halves(summed, *specs)))(x, q), x @ q)


def test_short_last_blocks_cannot_be_joined_unseen(tmp_path):
    w, decode = normal(960, 8), jax.jit(jaxq.dequantize)
    quantize = functools.partial(jaxq.quantize, format="int4-g128", axis=0)
    joined = jax.device_get(jax.jit(halves(quantize, P("m"), P("m")))(w))
    decode(jax.device_get(quantize(w)))  # a sound array of the same shapes is compiled first
    for use in (decode, lambda q: q.T, functools.partial(jaxq.save, tmp_path / "w")):
        with pytest.raises(ValueError, match="split or joined along axis 0"):
            use(joined)
    whole_blocks = jax.jit(halves(quantize, P("m"), P("m")))(w[:768])
    assert_same_bits(whole_blocks, quantize(w[:768]))


def test_scattered_blocks_cannot_be_split_unseen():
    groups = np.arange(64) % 4
    q = jaxq.QArray.from_parts(np.ones((2, 64)), normal(2, 4), "int4-g16", group_index=groups)
    with pytest.raises(ValueError, match="split or joined along axis 1"):
        halves(jaxq.dequantize, P(None, "m"), P(None, "m"))(q)


@pytest.mark.parametrize("format", sampled(["mxfp4", "int8"]))
def test_a_weight_inside_auto_axes(format):
    model = jax.sharding.auto_axes(mlp, out_sharding=P())
    with jax.set_mesh(mesh := mesh_of(AxisType.Explicit)):
        q, x = jaxq.quantize_tree(placed(WEIGHTS, SPECS, mesh), format), placed(X, P(), mesh)
        run = jaxq.with_qarrays(model)
        assert_close(jax.jit(run)(q, x), jax.jit(model)(jaxq.dequantize(q), x))
        assert_stays_packed(run, q, x)
