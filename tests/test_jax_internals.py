"""One test for each thing that jaxq assumes about JAX. Run these first on a new version."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.custom_partitioning import custom_partitioning
from jax.extend import core
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func
from jax.interpreters import mlir

from jaxq import _jax_internals as internals

X = np.arange(4, dtype=np.float32)
MESH = jax.sharding.Mesh(jax.devices("cpu")[:2], "m")
SHARDED = jax.NamedSharding(MESH, jax.P("m"))


def equations(fn, *args):
    return jax.make_jaxpr(fn)(*args or [X]).eqns


def primitives_in(jaxpr):
    return [eqn.primitive.name for eqn in internals.open_jaxpr(jaxpr)[0].eqns]


def with_custom_jvp(fn):
    wrapped = jax.custom_jvp(fn)
    wrapped.defjvp(lambda x, dx: (fn(*x), dx[0]))
    return wrapped


def with_custom_vjp(fn):
    wrapped = jax.custom_vjp(fn)
    wrapped.defvjp(lambda x: (fn(x), None), lambda _, dy: (dy,))
    return wrapped


def on_shards(fn):
    return jax.shard_map(fn, mesh=MESH, in_specs=SHARDED.spec, out_specs=SHARDED.spec)


@pytest.mark.parametrize("wrap", [jax.jit, jax.checkpoint, with_custom_jvp, with_custom_vjp])
def test_a_call_has_one_body_and_can_be_bound_again(wrap):
    (eqn,) = equations(wrap(lax.sin))
    assert eqn.primitive.name in internals.INLINABLE
    assert primitives_in(internals.body_of(eqn)) == ["sin"]
    assert internals.operand_of(eqn).shape == internals.result_of(eqn).shape == X.shape
    (again,) = equations(lambda x: internals.bind(eqn, [x]))
    assert str(again) == str(eqn)


def test_the_names_of_calls_that_cannot_be_followed():
    like = jax.ShapeDtypeStruct(X.shape, X.dtype)
    partitioned = custom_partitioning(lambda x: x)
    partitioned.def_partition(None, sharding_rule="i -> i")
    calls = [
        lambda x: jax.pure_callback(np.sin, like, x),
        jax.ffi.ffi_call("kernel", like),
        pl.pallas_call(lambda x, y: None, like),
        partitioned,
    ]
    assert {equations(call)[-1].primitive.name for call in calls} < internals.OPAQUE_CALLS


def test_a_jaxpr_opens_into_its_constants():
    jaxpr, consts = internals.open_jaxpr(jax.make_jaxpr(lambda x: x * X)(X))
    np.testing.assert_array_equal(jax.core.eval_jaxpr(jaxpr, consts, X)[0], X * X)


def test_the_operands_of_a_scan():
    def scan(x):
        return lax.scan(lambda carry, y: ((lax.sin(x), carry[0]), y), (x, x), x)

    (eqn,) = equations(scan)
    assert internals.scan_counts(eqn) == (1, 2)
    assert [primitives_in(body) for _, body in internals.bodies_of(eqn)] == [["sin"]]


def test_the_operands_of_a_while_loop():
    def loop(a, b, c):
        return lax.while_loop(lambda x: x < a, lambda x: x * b + c, a)

    (eqn,) = equations(loop, *X[:3])
    assert internals.while_bounds(eqn) == (1, 3)
    assert [primitives_in(body) for _, body in internals.bodies_of(eqn)] == [["mul", "add"]]


def test_the_branches_of_a_switch():
    eqn = equations(lambda i, x: lax.switch(i, [lax.sin, lax.cos], x), 0, X)[-1]
    found = [(path, primitives_in(body)) for path, body in internals.bodies_of(eqn)]
    assert found == [((0,), ["sin"]), ((1,), ["cos"])]
    assert internals.branch_platforms(eqn) is None


def test_the_branches_for_each_platform():
    eqn = equations(lambda x: lax.platform_dependent(x, cpu=lax.sin, default=lax.cos))[-1]
    assert list(internals.branch_platforms(eqn)) == [("cpu",), None]


def test_a_shard_map_can_be_made_again():
    (eqn,) = equations(on_shards(lax.sin))
    again = jax.shard_map(lambda x: (lax.sin(x),), **internals.shard_map_options(eqn))
    assert str(equations(again)[0]) == str(eqn)


def test_the_name_stack_shows_the_backward_pass():
    eqns = equations(jax.grad(lambda x: lax.sin(x).sum()))
    assert internals.transformations_of(eqns[0]) == ["jvp"]
    assert internals.transformations_of(eqns[-1]) == ["transpose", "jvp"]


def test_the_name_stack_shows_recomputation():
    eqn = equations(jax.grad(lambda x: jax.checkpoint(lax.sin)(x).sum()))[-1]
    assert internals.is_backward_checkpoint(eqn)
    assert not internals.is_backward_checkpoint(equations(jax.checkpoint(lax.sin))[0])
    body = internals.open_jaxpr(internals.body_of(eqn))[0]
    assert [e.primitive.name for e in body.eqns if internals.is_recomputed(e)] == ["cos"]


def test_an_equation_keeps_its_line_and_scope_when_it_is_bound_again():
    line = inspect.currentframe().f_lineno + 1
    (eqn,) = equations(jax.named_scope("layer")(lambda x: lax.sin(x)))

    def replay(x):
        with internals.context_of(eqn):
            return internals.bind(eqn, [x])

    (again,) = equations(replay)
    assert f"test_jax_internals.py:{line}" in internals.call_stack_of(again)
    assert str(again.source_info.name_stack) == "layer"
    with pytest.warns(UserWarning, match="look") as caught:
        internals.warn_at(again, "look")
    assert (caught[0].filename, caught[0].lineno) == (__file__, line)


def test_what_a_tracer_shows():
    seen = []

    def look(x):
        seen.append((internals.mapped_axis(x), internals.is_differentiated(x)))
        return x.sum()

    for fn in (look, jax.vmap(look, 1), jax.grad(look)):
        jax.eval_shape(fn, X[None])
    assert seen == [(None, False), (1, False), (None, True)]


def lowered_by(rule):
    """A function of one array, whose lowering is `rule(ctx, x)`."""
    primitive = core.Primitive("probe")
    primitive.def_abstract_eval(lambda x: x)
    internals.register_uncached_lowering(primitive, rule)
    return lambda x: primitive.bind(x)


def test_what_a_lowering_rule_is_told():
    seen = []

    def rule(ctx, x):
        facts = internals.is_exporting, internals.platforms_of, internals.device_count
        seen.append([fact(ctx) for fact in facts])
        return [x]

    probe = lowered_by(rule)
    jax.jit(probe).trace(X).lower(lowering_platforms=("tpu",))
    jax.export.export(jax.jit(probe), platforms=["cpu", "cuda"])(X)
    jax.jit(probe, in_shardings=SHARDED).lower(X)
    jax.jit(on_shards(probe)).lower(X)
    assert [(exporting, list(names), count) for exporting, names, count in seen] == [
        (False, ["tpu"], 1),
        (True, ["cpu", "cuda"], 1),
        (False, ["cpu"], 2),
        (False, ["cpu"], 1),
    ]


def test_an_uncached_rule_sees_a_constant():
    producers = []
    probe = lowered_by(lambda ctx, x: producers.append(x.owner.operation.name) or [x])
    jax.export.export(jax.jit(lambda: probe(X)))()
    assert producers == ["stablehlo.constant"]


def test_a_rule_can_lower_custom_partitioning():
    def partition(mesh, inputs, output):
        return mesh, lambda shard: shard[::-1], SHARDED, (SHARDED,)

    reverse_shards = custom_partitioning(lambda x: x)
    reverse_shards.def_partition(partition, sharding_rule="i -> i")
    lower = mlir.lower_fun(reverse_shards, multiple_results=False)
    probe = lowered_by(lambda ctx, x: lower(internals.with_device_assignment(ctx), x))
    np.testing.assert_array_equal(jax.jit(probe, in_shardings=SHARDED)(X), [1, 0, 3, 2])


def test_a_rule_can_add_a_concrete_function_to_a_module_with_symbolic_shapes():
    def rule(ctx, x):
        function, inner = internals.add_function(ctx, "added", [x.type])
        with ir.InsertionPoint(block := function.add_entry_block()):
            jaxpr = jax.make_jaxpr(jnp.sinc)(X)
            func.ReturnOp(list(internals.lower_jaxpr(inner, jaxpr, block.arguments)))
        function.attributes["function_type"] = ir.TypeAttr.get(
            ir.FunctionType.get([x.type], [x.type])
        )
        return func.CallOp(function, [x]).results

    probe = lowered_by(rule)
    fn = jax.jit(lambda x, rows: probe(jnp.sinc(x)) + 0 * rows.sum())
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows"), X.dtype)
    np.testing.assert_allclose(jax.export.export(fn)(X, rows).call(X, X), [0, 1, 1, 1], atol=1e-6)


def test_a_loops_state_is_among_its_operands():
    def scan(x):
        return lax.scan(lambda c, y: (c + x.sum() * y, None), x[:2], x[:3])

    def loop(x):
        return lax.while_loop(lambda c: c[0] < x[0], lambda c: c + x[1], x[:2])

    for fn in scan, loop:
        eqn = equations(fn)[-1]
        assert [internals.operand_of(eqn, i).shape for i in internals.carried(eqn)] == [(2,)]
    assert not internals.carried(equations(lax.sin)[0])
