"""Flax's layers and whole models: their values, and the operators that they become."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import llama_model
import numpy as np
import pytest
from interpreter.networks import Network
from interpreter.programs import Program
from runtime_support import SUFFIXES, check_export, decibels, in_both, operators, run_file
from support import sampled

import jaxq

pytestmark = pytest.mark.unoptimized

RNG = np.random.default_rng(0)
IMAGES, TEXT = RNG.standard_normal((2, 9, 8, 16), "f4"), RNG.standard_normal((2, 7, 32), "f4")
TOKENS = RNG.integers(0, 40, (2, 7), "i4")


def randomized(model, *args):
    """Biases and statistics too, which start as constants that would hide a mistake."""
    rng, shapes = np.random.default_rng(1), jax.eval_shape(model.init, jax.random.key(0), *args)

    def fill(path, x):
        y = rng.standard_normal(x.shape, "f4") * (0.2 if x.ndim > 1 else 1)
        return (abs(y) + 0.5 if "'var'" in jax.tree_util.keystr(path) else y).astype(x.dtype)

    return jax.tree.map_with_path(fill, shapes)


class Inline(nn.Module):
    fn: object

    @nn.compact
    def __call__(self, *args):
        return self.fn(*args)


def attention(**options):
    layer = nn.MultiHeadDotProductAttention
    return lambda x: layer(4, **options)(x, mask=nn.make_causal_mask(x[..., 0]))


def grouped_attention(x):
    query, key, value = (nn.DenseGeneral((n, 8))(x) for n in (4, 2, 2))
    return jax.nn.dot_product_attention(query, key, value, is_causal=True)


def tied(tokens):
    words = nn.Embed(40, 64)
    return words.attend(jnp.tanh(words(tokens)))


def residual(x):
    y = nn.BatchNorm(True)(nn.Conv(16, (3, 3), use_bias=False)(x))
    return nn.avg_pool(nn.relu(x + y), (2, 2), (2, 2), "SAME", count_include_pad=False)


# The layer, its input, and operators that must or must not be in ONNX and in LiteRT.
LAYERS = {
    "dense": (lambda x: nn.gelu(nn.Dense(64)(x)), TEXT, {"Tanh": 0}, {"GELU": 1, "ADD": 0}),
    "exact gelu": (lambda x: nn.gelu(nn.Dense(64)(x), False), TEXT, {"Erf": 0}, {"GELU": 1}),
    "general": (lambda x: nn.DenseGeneral((3, 8), (1, 3))(x), IMAGES, {}, {"FULLY_CONNECTED": 1}),
    "einsum": (lambda x: nn.Einsum((7, 32, 8), "btd,tdn->tnb")(x), TEXT, {}, {}),
    "tied": (tied, TOKENS, {"GatherBlockQuantized": 1}, {"EMBEDDING_LOOKUP": 1}),
    "layer norm": (lambda x: nn.LayerNorm()(x), TEXT, {"LayerNormalization": 1, "Add": 0}, {}),
    "two passes": (
        lambda x: nn.LayerNorm(use_fast_variance=False)(nn.Conv(8, (1, 1))(x)),
        IMAGES,
        {"LayerNormalization": 1},
        {"TRANSPOSE": 0},
    ),
    "rms norm": (lambda x: nn.RMSNorm()(x[0, :1][None]), TEXT, {"RMSNormalization": 1}, {}),
    "group norm": (lambda x: nn.InstanceNorm()(nn.GroupNorm(4)(x)), IMAGES, {}, {}),
    "attention": (attention(), TEXT, {"Attention": 1}, {"SOFTMAX": 1, "BATCH_MATMUL": 2}),
    "normed keys": (attention(normalize_qk=True), TEXT[0], {"Attention": 1}, {"SOFTMAX": 1}),
    "grouped attention": (grouped_attention, TEXT, {"Attention": 1}, {"SOFTMAX": 1}),
    "residual": (residual, IMAGES, {"Transpose": 2, "Sub": 0}, {"TRANSPOSE": 0, "SUB": 0}),
    "strided": (lambda x: nn.Conv(8, (3, 2), 2, [(1, 1), (2, -1)])(x), IMAGES, {}, {}),
    "dilated": (lambda x: nn.Conv(8, (3, 3), kernel_dilation=2)(x), IMAGES, {}, {"PAD": 0}),
    "causal": (lambda x: nn.Conv(8, 3, padding="CAUSAL")(x), TEXT, {}, {"CONV_2D": 1}),
    "circular": (lambda x: nn.Conv(8, 3, padding="CIRCULAR")(x), TEXT[0], {}, {}),
    "groups": (lambda x: nn.Conv(8, (3, 3), feature_group_count=2)(x), IMAGES, {}, {}),
    "depthwise": (
        lambda x: nn.Conv(32, (3, 3), 2, feature_group_count=16)(x),
        IMAGES,
        {},
        {"DEPTHWISE_CONV_2D": 1},
    ),
    "transposed": (lambda x: nn.ConvTranspose(8, (3, 3), (2, 2))(x), IMAGES, {}, {}),
    "local": (lambda x: nn.ConvLocal(4, 3)(x), TEXT, {}, {}),
    "pooled": (lambda x: nn.max_pool(nn.PReLU()(x), (3, 3), (2, 2), "SAME"), IMAGES, {}, {}),
    "lstm": (lambda x: nn.RNN(nn.OptimizedLSTMCell(32))(x), TEXT, {"Loop": 1}, {"WHILE": 1}),
    "gru": (lambda x: nn.Bidirectional(*(nn.RNN(nn.GRUCell(8)) for _ in "ab"))(x), TEXT, {}, {}),
}


@pytest.mark.parametrize(("name", "suffix"), in_both(LAYERS, 5))
def test_layers(name, suffix, tmp_path):
    fn, x, *counts = LAYERS[name]
    rules = [jaxq.Rule("*embedding", "int8"), "int8"]
    variables = randomized(model := Inline(fn), x)
    variables = jaxq.quantize_tree(variables, rules[name != "tied" :])
    check_export(path := tmp_path / f"m{suffix}", model.apply, variables, x)
    found, expected = operators(path), counts[SUFFIXES.index(suffix)]
    assert {op: found[op] for op in expected} == expected, found


@pytest.mark.parametrize("dtype", sampled(["bfloat16", "float16"]))
def test_narrow_floats_are_computed_in_float32_and_still_fuse(dtype, tmp_path):
    def block(x):
        x = attention(dtype=dtype)(nn.LayerNorm(dtype=dtype)(x))
        return nn.gelu(nn.Dense(32, dtype=dtype, param_dtype=dtype)(x))

    variables = jaxq.quantize_tree(randomized(model := Inline(block), TEXT), "int4-g16")
    result = jaxq.export_model(
        path := tmp_path / "m.onnx", model.apply, variables, TEXT.astype(dtype)
    )
    assert result.sqnr_db > 30
    found = operators(path)
    assert (found["Attention"], found["LayerNormalization"], found["Tanh"]) == (1, 1, 0)


@pytest.mark.parametrize(("scanned", "suffix"), in_both([True, False], 4))
def test_a_decoder_generates_with_its_cache(scanned, suffix, tmp_path):
    config = llama_model.Config(64, 64, 96, 4, 2, 2)
    model = llama_model.Llama(config, scanned)
    params = randomized(model, TOKENS[0])
    params = jaxq.quantize_tree(params, [jaxq.Rule("*embedding", "int4"), "int4"])
    path, cache = tmp_path / f"m{suffix}", model.empty_cache(8)
    result = jaxq.export_model(path, model.apply, params, TOKENS[0, :1], cache, 0)
    assert result.sqnr_db > 100
    assert not [row for row in result.rows if row.operator == "floats"]
    found = operators(path)
    assert found["Attention"] + found["SOFTMAX"] == 2
    assert found["RMSNormalization"] == (5 if suffix == ".onnx" else 0)
    token, state, step = TOKENS[0, :1], jax.tree.leaves(cache), jax.jit(model.apply)
    for position in np.arange(4, dtype="i4"):
        expected, cache = step(jaxq.dequantize(params), token, cache, position)
        logits, *state = run_file(path, token, state, position)
        assert decibels(logits, expected) > 100
        token = logits.argmax(-1).astype("i4")


@pytest.mark.thorough
def test_symbolic_batches_and_lengths_keep_the_fused_operators(tmp_path):
    model = Inline(lambda x: attention()(nn.LayerNorm()(nn.Embed(40, 32)(x))).mean(1))
    variables = jaxq.quantize_tree(randomized(model, TOKENS), "int4-g16")
    tokens = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, length"), "int32")
    result = jaxq.export_model(path := tmp_path / "m.onnx", model.apply, variables, tokens)
    assert result.sqnr_db is None
    for x in TOKENS, TOKENS[:1, :3]:
        assert decibels(run_file(path, x)[0], model.apply(jaxq.dequantize(variables), x)) > 100
    assert (operators(path)["Attention"], operators(path)["MatMulNBits"]) == (1, 4)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_nnx_models_export_with_the_options_of_quantize_model(nnx, suffix, tmp_path):
    rngs = nnx.Rngs(0)
    layers = (
        nnx.Linear(32, 64, rngs=rngs),
        nnx.Dropout(0.5, rngs=rngs),
        nnx.BatchNorm(64, rngs=rngs),
    )
    (model := nnx.Sequential(*layers)).eval()
    model = jaxq.quantize_model(model, "int8", activations="int8")
    result = jaxq.export_model(path := tmp_path / f"m{suffix}", lambda m, x: m(x), model, TEXT)
    assert result.rows[0].activations
    assert decibels(run_file(path, TEXT)[0], model(TEXT)) > 35


def test_nnx_state_that_the_call_changes_is_refused(nnx, tmp_path):
    rngs, path = nnx.Rngs(0), tmp_path / "m.onnx"
    (decoding := nnx.MultiHeadAttention(2, 32, decode=True, rngs=rngs)).init_cache(TEXT.shape)
    for model in decoding, nnx.Dropout(0.5, rngs=rngs), nnx.BatchNorm(32, rngs=rngs):
        with pytest.raises(ValueError, match="the call changes '"):
            jaxq.export_model(path, lambda m, x: m(x), model, TEXT[:, :1])

    def step(model, cache, x):
        nnx.update(model := nnx.clone(model), cache)
        return model(x), nnx.state(model, nnx.Cache)

    cache = nnx.state(decoding, nnx.Cache)
    assert jaxq.export_model(path, step, decoding, cache, TEXT[:, :1]).sqnr_db > 100


def test_the_options_of_a_model_inside_the_function_are_not_dropped(tmp_path):
    model = jaxq.quantize_model(nn.Dense(8), activations="int8")
    arguments = tmp_path / "m.onnx", lambda p, x: model.apply(p, x)
    params = jaxq.quantize_tree(randomized(nn.Dense(8), TEXT), "int8")
    with pytest.raises(ValueError, match="activations= from quantize_model"):
        jaxq.export_model(*arguments, params, TEXT)
    assert jaxq.export_model(*arguments, params, TEXT, activations="int8").rows[0].activations


@pytest.mark.parametrize("fill", [-1e4, -1e9, np.finfo("f4").min, -np.inf])
def test_fused_attention_gives_what_jax_does_for_a_row_that_is_all_masked(fill, tmp_path):
    def fn(_, x, mask):
        scores = x @ x.mT
        ways = [
            jnp.where(mask, scores, fill),
            *[scores + jnp.where(mask, 0, fill)] * int(fill < -1e9),
        ]
        return [jnp.nan_to_num(jax.nn.softmax(y) @ x) for y in ways]

    mask = np.tril(np.ones((7, 7), bool)) & (np.arange(7) > 1)
    check_export(path := tmp_path / "m.onnx", fn, {}, TEXT, mask)
    assert not operators(path)["Softmax"]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_masks_and_biases_from_positions_are_not_stored(suffix, tmp_path):
    def fn(_, x):
        distances = abs(jnp.arange(512)[:, None] - jnp.arange(512))
        mask = jnp.tril(jnp.ones((512, 512))) > 0
        return jax.nn.dot_product_attention(
            x, x, x, -0.1 * distances[None], mask[None], is_causal=True
        )

    x = RNG.standard_normal((512, 1, 4), "f4")
    assert check_export(tmp_path / f"m{suffix}", fn, {}, x).nbytes < 30_000


def without_meshes(program):
    for step in program.steps:
        step.wrapper = "jit" if step.wrapper.startswith("shard") else step.wrapper
    return program


@pytest.mark.parametrize(("seed", "suffix"), sampled([(i, SUFFIXES[i % 2]) for i in range(24)], 23))
def test_random_programs(seed, suffix, tmp_path):
    program = without_meshes(Program(seed))
    format = ["int8", "int4", "uint4-g16-asym", "int3-g16-h8"][
        seed // 2 % 4 if seed % 2 == 0 else seed // 2 % 2
    ]
    params = {name: jaxq.quantize(x, format, axis=-2) for name, x in program.params.items()}
    check_export(tmp_path / f"m{suffix}", program, params, program.inputs)


@pytest.mark.parametrize(
    ("seed", "suffix"), sampled([(i, x) for i in range(4) for x in SUFFIXES], 8)
)
def test_random_networks(seed, suffix, tmp_path):
    network = Network(seed)
    network.dtype = "float32"
    x = network.batches(1, 8)[0]
    params = jaxq.quantize_tree(network.params, "int8-h8", trace=lambda p: network(p, x))
    check_export(tmp_path / f"m{suffix}", network, params, x)
