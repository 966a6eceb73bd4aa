"""Caches as samplers make and move them. The reference rounds each new entry of a float cache."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from jax import lax
from support import assert_close, assert_same_bits, floats, is_qarray, normal, sampled

import jaxq

pytestmark = pytest.mark.unoptimized

SHAPE = 2, 6, 3, 32  # batch, tokens, heads, head size
OLD, NEW = jnp.asarray(normal(*SHAPE)), jnp.asarray(normal(2, 1, 3, 32, seed=1))
TOKENS = jnp.asarray(normal(4, 2, 1, 3, 32, seed=2))

WRITES = {
    "update_slice": lambda c, new, at: lax.dynamic_update_slice(c, new, (0, at, 0, 0)),
    "at": lambda c, new, at: c.at[jnp.arange(2), at].set(new[:, 0]),
    "where": lambda c, new, at: jnp.where((jnp.arange(6) == at)[:, None, None], new, c),
    "shifted": lambda c, new, at: jnp.concatenate([c[:, 1:], new], 1),
}


def attend(query, keys, values):
    weights = jax.nn.softmax(jnp.einsum("bqhd,bthd->bhqt", query, keys) / 8)
    return jnp.einsum("bhqt,bthd->bqhd", weights, values)


def step(write, rounded, state, x):
    at, keys, values, seen = state
    x = x.at[..., :16].set(x[..., 16:] - x[..., :16])  # as RoPE may do, and it is no cache
    keys, values = write(keys, rounded(x), at), write(values, rounded(2 * x), at)
    return (at + 1, keys, values, write(seen, jnp.sin(x), at)), attend(x, keys, values)


def unrolled(step, state, tokens):
    outputs = []
    for x in tokens:
        state, y = step(state, x)
        outputs.append(y)
    return jnp.stack(outputs), state


def in_a_while_loop(step, state, tokens):
    def body(both):
        state, y = step(both[1], tokens[both[1][0]])
        return both[0].at[both[1][0]].set(y), state

    return lax.while_loop(lambda both: both[1][0] < 4, body, (jnp.zeros_like(tokens), state))


LOOPS = {
    "unrolled": unrolled,
    "scan": lambda step, state, tokens: lax.scan(jax.jit(step), state, tokens)[::-1],
    "while": in_a_while_loop,
}


def generate(tokens, loop, write, rounded=lambda x: x, made=lambda x: x):
    state = 0, *made((jnp.zeros(SHAPE), jnp.zeros(SHAPE))), jnp.zeros(SHAPE)
    return LOOPS[loop](functools.partial(step, WRITES[write], rounded), state, tokens)


@pytest.mark.parametrize("how", ["found", "named"])
@pytest.mark.parametrize(
    ("loop", "write"), sampled([(loop, write) for loop in LOOPS for write in WRITES], 3)
)
def test_a_cache_that_the_function_makes(loop, write, how):
    if how == "found":
        run = jaxq.with_qarrays(lambda x: generate(x, loop, write), cache="int4-g16")
    else:
        made = functools.partial(jaxq.quantize_cache, format="int4-g16")
        run = jaxq.with_qarrays(lambda x: generate(x, loop, write, made=made))
    result = jax.jit(run)(TOKENS)
    rounded = functools.partial(jaxq.fake_quantize, format="int4-g16")
    expected = jax.jit(lambda x: generate(x, loop, write, rounded))(TOKENS)
    assert list(map(is_qarray, result[1])) == [False, True, True, False]
    assert_close(jaxq.dequantize(result), expected)


@pytest.mark.parametrize(
    "fn", [lambda x: attend(x, x, x), lambda x: jnp.zeros(SHAPE).at[:, :1].set(x) @ x.mT]
)
def test_finding_no_cache_is_an_error(fn):
    with pytest.raises(ValueError, match="found no keys and values"):
        jaxq.with_qarrays(fn, cache="int8")(NEW)


def test_a_linen_models_cache():
    model, x = nn.MultiHeadDotProductAttention(2, decode=True), NEW[:, :, 0]
    variables, qmodel = (
        model.init(jax.random.key(0), OLD[:, :, 0]),
        jaxq.quantize_model(model, cache="int8"),
    )
    expected = jaxq.with_qarrays(model.apply)(
        jaxq.quantize_cache(variables, "int8"), x, mutable="cache"
    )
    assert_same_bits(qmodel.apply(variables, x, mutable="cache"), expected)
    with pytest.warns(UserWarning, match="in training or scoring"):
        qmodel.clone(decode=False).apply(variables, x)


def test_an_nnx_models_cache_can_start_a_loop(nnx):
    layer = jaxq.quantize_model(
        nnx.MultiHeadAttention(2, 32, decode=True, rngs=nnx.Rngs(0)), cache="int8"
    )
    layer.init_cache((2, 6, 32))
    nnx.scan(lambda m, x: (m, m(x)))(layer, TOKENS[:, :, :, 0])
    assert is_qarray(layer.cached_key.get_value())
    assert floats(layer.cached_value.get_value()).any((0, 2, 3)).tolist() == [1, 1, 1, 1, 0, 0]


MOVES = {
    "pad": lambda c: jnp.pad(c, ((0, 0), (1, 2), (0, 0), (0, 0))),
    "into a longer buffer": lambda c: jnp.zeros((2, 9, 3, 32)).at[:, :6].set(c),
    "into its own zeros": lambda c: jnp.zeros_like(c).at[:, :2].set(c[:, 4:]),
    "into a stack": lambda c: jnp.zeros((2, *SHAPE)).at[1].set(c),
    "beams": lambda c: jnp.einsum("nb,bthd->nthd", jax.nn.one_hot(jnp.array([1, 1, 5]), 2), c),
}


@pytest.mark.parametrize("format", sampled(["uint4-g16-asym-f16-h32", "int8", "mxfp4"], 3))
@pytest.mark.parametrize("name", MOVES)
def test_a_moved_cache_is_a_cache(name, format):
    cache = jaxq.quantize_cache(OLD, format)
    moved = jax.jit(jaxq.with_qarrays(MOVES[name]))(cache)
    assert_close(floats(moved), MOVES[name](jaxq.dequantize(cache)), 1e-6)
    assert is_qarray(moved.at[...].set(1))


def test_at_and_pad_need_no_wrapper():
    cache, widths = jaxq.quantize_cache(OLD, "int4"), ((0, 0), (0, 2), (0, 0), (0, 0))
    for part in NEW, cache[:, 5:]:
        write = jaxq.with_qarrays(lambda c, part: c.at[:, :1].set(part))
        assert_same_bits(cache.at[:, :1].set(part), write(cache, part))
    assert_same_bits(cache.pad(widths), jaxq.with_qarrays(jnp.pad)(cache, widths))
    with pytest.raises(AttributeError, match="quantize_model"):
        jaxq.quantize(OLD, "int4").at[0].set(1)


def test_floats_in_the_place_of_a_cache_warn():
    with pytest.warns(UserWarning, match="new floats in the place of"):
        jaxq.with_qarrays(lambda c: jnp.zeros_like(c).at[:, :1].set(NEW))(
            jaxq.quantize_cache(OLD, "int8")
        )


def test_only_keys_and_values_are_taken():
    def taken(tree, **options):
        cache = jaxq.quantize_cache(tree, "int8", **options)
        return {name for name in cache if is_qarray(cache[name])}

    mask = jnp.where(OLD > 0, -jnp.inf, 0)
    tree = {"k": OLD, "cachedValue": OLD, "h": OLD, "key_mask": mask}
    assert taken(tree) == {"k", "cachedValue"}
    assert taken(tree, include=["h", "cached*"]) == {"h", "cachedValue"}
    assert taken({"latent": OLD, "ssm_state": OLD, "mask": mask}) == {"latent"}
    with pytest.raises(ValueError, match="'1': it holds Inf"):
        jaxq.quantize_cache((OLD, mask), "int8")
    with pytest.raises(ValueError, match=r"include='key' matches no .* 'key_mask'"):
        taken(tree, include="key")


BIAS = jnp.zeros((3, 32)).at[:, :4].set(100 + normal(3, 4))


@pytest.mark.parametrize("name", WRITES)
def test_a_sample_removes_the_keys_bias(name):
    sample = jnp.zeros((1, 80, 3, 32)).at[:, :64].set(normal(1, 64, 3, 32, seed=5) + BIAS)

    def error(bias, **options):
        cache = jaxq.quantize_cache(OLD + bias, "int8", **options)
        cache = jax.jit(jaxq.with_qarrays(WRITES[name]))(cache, NEW + bias, 3)
        return (floats(cache) - WRITES[name](OLD + bias, NEW + bias, 3)).std()

    assert error(BIAS, sample=sample) < 1.2 * error(0) < error(BIAS) / 20


def test_a_cache_with_a_mean_is_read_moved_and_saved(tmp_path):
    cache = jaxq.quantize_cache(OLD + BIAS, "int8", sample=OLD + BIAS)
    made = jaxq.with_qarrays(lambda x: jaxq.quantize_cache(x, "int8", sample=x))(OLD + BIAS)
    assert_same_bits(made, cache)
    exact = jaxq.dequantize(cache)
    assert_close(jaxq.with_qarrays(attend)(NEW / 64, cache, cache), attend(NEW / 64, exact, exact))
    assert_close(
        floats(jax.tree.map(lambda x: x[jnp.array([1, 1, 0])], cache)), exact[jnp.array([1, 1, 0])]
    )
    jaxq.save(tmp_path / "cache.safetensors", {"k": cache})
    assert_same_bits(jaxq.load(tmp_path / "cache.safetensors")["k"], cache)
    with pytest.raises(ValueError, match="the sample has shape"):
        jaxq.quantize_cache(OLD, "int8", sample=OLD[..., :8])
