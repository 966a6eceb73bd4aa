"""KV caches. The reference is the float model, with each new entry rounded before it is written."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import (
    assert_close,
    assert_same_bits,
    assert_stays_packed,
    floats,
    is_qarray,
    normal,
    sampled,
)

import jaxq

pytestmark = pytest.mark.unoptimized

SHAPE = 2, 6, 3, 32  # batch, tokens, heads, head size
OLD, NEW = jnp.asarray(normal(*SHAPE)), jnp.asarray(normal(2, 1, 3, 32, seed=1))
FORMATS = ["uint4-g16-asym-f16-h32", "int8", "fp8", "mxfp4", "int3-g24"]


def in_stack(cache, new, at):
    stack = jnp.stack([cache, cache])
    return stack.at[at % 2].set(lax.dynamic_update_slice(stack[0], new, (0, at, 0, 0)))[1]


def heads_first(cache, new, at):
    return cache.swapaxes(1, 3).at[..., at].set(new[:, 0].mT).swapaxes(1, 3)


def in_shards(cache, new, at):
    mesh, batch = jax.make_mesh((2,), ("b",), (jax.sharding.AxisType.Auto,)), jax.P("b")
    specs = {"in_specs": (batch, batch, jax.P()), "out_specs": batch}
    return jax.shard_map(WRITES["update_slice"], mesh=mesh, **specs)(cache, new, at)


def until(cache, new, stop):
    def step(state):
        return state[0] + 1, state[1].at[state[0]].set(new[0])

    return lax.while_loop(lambda state: state[0] < stop, step, (0, cache))[1]


WRITES = {
    "update_slice": lambda c, new, at: lax.dynamic_update_slice(c, new, (0, at, 0, 0)),
    "at": lambda c, new, at: c.at[:, at].set(new[:, 0]),
    "at, by example": lambda c, new, at: c.at[jnp.arange(2), at + jnp.array([-1, 9])].set(
        new[:, 0]
    ),
    "vmap": lambda c, new, at: jax.vmap(
        lambda c, new, at: lax.dynamic_update_slice(c, new, (at, 0, 0))
    )(c, new, at + jnp.arange(2)),
    "where": lambda c, new, at: jnp.where((jnp.arange(6) == at)[:, None, None], new, c),
    "iota": lambda c, new, at: jnp.where(lax.broadcasted_iota("int32", SHAPE, 1) != at, c, new),
    "cleared": lambda c, new, at: jnp.where(at > 1, 0, c),
    "grown": lambda c, new, at: jnp.concatenate([c[:, 1:], new], 1),
    "rolled": lambda c, new, at: jnp.roll(c, -1, 1).at[:, -1:].set(new),
    "overwritten": lambda c, new, at: c.at[...].set(new),
    "in a stack": in_stack,
    "transposed": heads_first,
    "scan": lambda c, new, at: lax.scan(
        lambda c, i: (c.at[:, i].set(new[:, 0]), 0), c, at + jnp.arange(2)
    )[0],
    "by layer": lambda c, new, at: lax.map(lambda x: x[0].at[at].set(x[1][0]), (c, new)),
    "while": lambda c, new, at: jax.vmap(until)(c, new, at + jnp.arange(2)),
    "cond": lambda c, new, at: lax.cond(at > 1, lambda: c.at[:, :1].set(new), lambda: c),
    "remat": jax.checkpoint(lambda c, new, at: c.at[:, at].set(new[:, 0])),
    "shard_map": in_shards,
}


@pytest.mark.parametrize("format", sampled(FORMATS, 5))
@pytest.mark.parametrize("name", WRITES)
def test_a_write_rounds_only_the_new_entries(name, format):
    cache, run = jaxq.quantize_cache(OLD, format), jaxq.with_qarrays(WRITES[name])
    written = jax.jit(run)(cache, NEW, 3)
    assert jax.tree.structure(written) == jax.tree.structure(cache)
    new = jaxq.fake_quantize(NEW, format)
    expected = jax.jit(WRITES[name])(jaxq.dequantize(cache), new, 3)
    assert_close(floats(written), expected, 1e-6)
    assert_stays_packed(run, cache, NEW, 3)


@pytest.mark.optimized
def test_a_write_is_in_place_under_donation():
    shape = 1, 4096, 8, 64
    cache = jax.eval_shape(lambda: jaxq.quantize_cache(jnp.zeros(shape), "int4-g32"))
    for name in ("update_slice", "at"):
        run = jax.jit(jaxq.with_qarrays(WRITES[name]), donate_argnums=0)
        memory = run.lower(cache, jnp.ones((1, 1, 8, 64)), 3).compile().memory_analysis()
        assert memory.alias_size_in_bytes == cache.nbytes > 100 * memory.temp_size_in_bytes


@pytest.mark.parametrize(
    ("name", "axis", "advice"),
    [("update_slice", 1, -1), ("at", (1, 3), -1), ("where", 1, -1), ("grown", 1, -1)],
)
def test_a_write_within_a_block_is_refused_with_the_axis_to_use(name, axis, advice):
    with pytest.raises(ValueError, match=rf"part of axis -3 .* old ones again.*axis={advice}\)"):
        jaxq.with_qarrays(WRITES[name])(jaxq.quantize_cache(OLD, "int8", axis=axis), NEW, 3)


def test_whatever_else_would_round_old_entries_says_so():
    cache = jaxq.quantize_cache(OLD, "int8")
    for change in (
        lambda c: c.at[:, 0].add(1),
        lambda c: c.at[:, 0].mul(2),
        lambda c: c.at[:, 0].apply(jnp.sin),
        lambda c: jnp.where(OLD > 0, NEW, c),
        lambda c: lax.fori_loop(0, 2, lambda _, c: jnp.ones_like(c), c),
    ):
        with pytest.raises(ValueError, match="round old"):
            jaxq.with_qarrays(change)(cache)
    with pytest.warns(match="mul turns all of .*cache.* into floats"):
        assert_close(jaxq.with_qarrays(lambda c: c * 2)(cache), 2 * floats(cache))
    with pytest.warns(match="add turns all of"):  # one layer of a stack
        jaxq.with_qarrays(lambda c: c.at[0].set(c[0] + NEW[0]))(cache)
    assert_close(jaxq.with_qarrays(lambda c: c[:, 2] + 1)(cache), floats(cache)[:, 2] + 1)
    with pytest.warns(match="cond turns all of"):
        either = jaxq.with_qarrays(lambda c, i: lax.cond(i, lambda: c, lambda: OLD))
        assert_same_bits(jax.jit(either)(cache, True), floats(cache))
    write = jaxq.with_qarrays(lambda x, c: c.at[:, :1].set(x))
    with pytest.raises(TypeError, match="no derivative"):
        jax.grad(lambda x: jaxq.dequantize(write(x, cache)).sum())(NEW)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint])
def test_what_is_only_read_is_not_rounded(wrap):
    cache = jaxq.quantize_cache(OLD, "int4")
    valid = (np.arange(OLD.shape[1]) < 3).reshape(-1, *[1] * (OLD.ndim - 2))

    def step(cache):
        joined = wrap(lambda c: jnp.concatenate([100 * OLD, c], 1))(cache)
        layers = lax.map(lambda c: jnp.concatenate([OLD[0], c]), cache)
        largest = wrap(lambda c: jnp.where(valid, c, -jnp.inf))(cache).max()
        return (joined @ OLD[0, 0].T, layers.sum(), largest), jnp.concatenate([cache, OLD], 1)

    results, longer = jaxq.with_qarrays(step)(cache)
    assert_close(results, step(jaxq.dequantize(cache))[0])
    assert_same_bits(floats(longer), np.tile(floats(cache), (1, 2, *[1] * (OLD.ndim - 2))))


def test_a_write_that_is_not_returned_is_announced():
    cache = jaxq.quantize_cache(OLD, "int4")
    with pytest.warns(match="written to and not returned"):
        y = jaxq.with_qarrays(lambda c: c.at[:, 0].set(-jnp.inf).max())(cache)
    assert y == floats(cache)[:, 1:].max()


def test_other_qarrays_give_floats():
    q = jaxq.quantize(OLD, "int8")
    assert_same_bits(
        jaxq.with_qarrays(WRITES["at"])(q, NEW, 3), WRITES["at"](jaxq.dequantize(q), NEW, 3)
    )


def test_which_leaves_are_taken():
    others = {"index": jnp.zeros((2, 6, 1), int), "mask": jnp.ones((2, 6)), "name": "a"}
    cache = jaxq.quantize_cache({"key": OLD, **others}, "int8")
    assert is_qarray(cache["key"]) and all(cache[name] is x for name, x in others.items())
    assert jaxq.quantize_cache(cache, "int8")["key"] is cache["key"]
    for tree, format, message in [
        (cache, "fp8", "'key' is already int8"),
        ({"params": {"kernel": OLD}}, "int8", "found no cache"),
        ({"key": OLD}, "int4-h64", "'key': .*64"),
        *((OLD, format, "several tokens share") for format in ("nvfp4", "fp8-tensor", "lut4")),
    ]:
        with pytest.raises(ValueError, match=message):
            jaxq.quantize_cache(tree, format)


@pytest.mark.parametrize("name", sampled(["cache.safetensors", "cache.msgpack", "cache"], 3))
def test_a_saved_cache_is_still_one(name, tmp_path):
    cache = {"key": jaxq.quantize_cache(OLD, "int4-g16")}
    jaxq.save(tmp_path / name, cache)
    assert jax.tree.structure(jaxq.load(tmp_path / name)) == jax.tree.structure(cache)


def test_an_explicit_mesh():
    mesh = jax.make_mesh((2,), ("b",), (jax.sharding.AxisType.Explicit,))
    expected = WRITES["at"](*(jaxq.fake_quantize(x, "int4-g16") for x in (OLD, NEW)), 3)
    with jax.set_mesh(mesh):
        old, new = jax.device_put((OLD, NEW), jax.P("b"))
        for name in ("update_slice", "where"):
            y = jax.jit(jaxq.with_qarrays(WRITES[name]))(
                jaxq.quantize_cache(old, "int4-g16"), new, 3
            )
            assert all(leaf.sharding.spec[0] == "b" for leaf in jax.tree.leaves(y))
            assert_close(floats(y), expected)


TOKENS = jnp.asarray(normal(8, 2, 1, 64))


def relative_error(y, expected):
    return np.linalg.norm(np.float32(y) - np.float32(expected)) / np.linalg.norm(
        np.float32(expected)
    )


@pytest.mark.parametrize(
    ("format", "dtype", "most"),
    sampled([(FORMATS[0], "bfloat16", 0.15), ("int8", "float32", 0.01)]),
)
def test_linen_attention(format, dtype, most):
    layer = nn.MultiHeadDotProductAttention(2, decode=True, dtype=dtype)
    variables = jax.jit(layer.init)(jax.random.key(0), jnp.zeros((2, 8, 64)))

    def generate(variables):
        def step(cache, x):
            y, changed = layer.apply(variables | {"cache": cache}, x, mutable="cache")
            return changed["cache"], y

        return lax.scan(step, variables["cache"], TOKENS)

    narrow = jaxq.quantize_cache(variables, format)
    assert not any(map(is_qarray, jax.tree.leaves(narrow["params"], is_leaf=is_qarray)))
    cache, y = jax.jit(jaxq.with_qarrays(generate))(narrow)
    assert jax.tree.structure(cache) == jax.tree.structure(narrow["cache"])
    assert cache["cache_index"] == 8
    assert 0 < relative_error(y, jax.jit(generate)(variables)[1]) < most
    assert_stays_packed(jaxq.with_qarrays(generate), narrow)


def test_activations_and_calibration_leave_a_cache_alone():
    def attend(tree, x):
        cache = tree["cache"].at[:, :1].set(x @ tree["kernel"])
        return jnp.einsum("bqhd,bkhd->bhqk", x, cache), cache

    tree = {"kernel": jaxq.quantize(np.eye(32), "int8"), "cache": jaxq.quantize_cache(OLD, "int8")}
    calibration = jaxq.calibrate(attend, tree, [NEW], progress=False)
    assert list(calibration) == ["kernel"]
    with pytest.raises(ValueError, match="name a cache in a Rule"):
        jaxq.with_qarrays(attend, activations="int4")(tree | {"kernel": np.eye(32)}, NEW)
    for options in ({}, {"calibration": calibration}):
        y = jaxq.with_qarrays(attend, activations="int4", **options)(tree, NEW)[0]
        assert_close(y[..., 1:], attend(jaxq.dequantize(tree), NEW)[0][..., 1:])


@pytest.mark.optimized
def test_a_scanned_stack_is_written_and_read_without_a_copy():
    def attend(stack, x):
        def layer(state, i):
            stack = lax.dynamic_update_slice(state[0], state[1][None], (i, 0, 7, 0))
            return (stack, nn.softmax(state[1] @ stack[i].mT) @ stack[i]), None

        return lax.scan(layer, (stack, x), jnp.arange(16))[0]

    cache = jax.eval_shape(lambda: jaxq.quantize_cache(jnp.zeros((16, 4, 2048, 64)), "int8"))
    run = jax.jit(jaxq.with_qarrays(attend), donate_argnums=0)
    memory = run.lower(cache, jnp.ones((4, 1, 64))).compile().memory_analysis()
    assert memory.temp_size_in_bytes < cache.nbytes / 2


def test_nnx_attention(nnx):
    def build():
        layer = nnx.MultiHeadAttention(2, 64, decode=True, rngs=nnx.Rngs(0))
        layer.init_cache((2, 8, 64))
        return layer

    exact, layer = build(), jaxq.quantize_cache(jaxq.quantize_tree(build(), "int8"), "int8")
    call = nnx.jit(lambda layer, x: layer(x))
    step = nnx.jit(jaxq.with_qarrays(lambda layer, x: layer(x)))
    y = jnp.stack([step(layer, x) for x in TOKENS])
    assert is_qarray(layer.cached_key.get_value()) and layer.cache_index[...] == 8
    assert 0 < relative_error(y, jnp.stack([call(exact, x) for x in TOKENS])) < 0.03
