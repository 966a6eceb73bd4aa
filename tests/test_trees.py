import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from support import assert_same_bits, is_qarray, normal

import jaxq
from jaxq import Rule

pytestmark = pytest.mark.usefixtures("unoptimized")


def formats(tree):
    return {row.path: row.format for row in jaxq.report(tree).rows if row.quantized}


def contracted(q):
    """The axes of a per-channel QArray that share a scale."""
    return tuple(a for a, extent in enumerate(q.block_shape) if extent > 1)


@pytest.fixture
def params():
    layer = {"kernel": normal(32, 16), "bias": normal(16)}
    return {
        "embed": {"embedding": normal(10, 32)},
        "norm": {"scale": normal(3, 32)},
        "attn": layer,
        "mlp": {"up": layer, "lora_a": normal(32, 2)},
        "step": np.int32(3),
    }


def test_a_bare_format_takes_only_weights(params):
    quantized = jaxq.quantize_tree(params, "int8")
    assert formats(quantized) == {"attn/kernel": "int8", "mlp/up/kernel": "int8"}
    assert quantized["norm"]["scale"] is params["norm"]["scale"]
    assert not is_qarray(params["attn"]["kernel"])


def test_the_first_match_wins(params):
    rules = [Rule("attn/*", None), Rule("*mlp*", "mxfp4"), Rule("*", "int8")]
    expected = {"mlp/up/kernel": "mxfp4", "embed/embedding": "int8"}
    assert formats(jaxq.quantize_tree(params, rules)) == expected


def test_a_rule_can_name_any_float(params):
    rules = [Rule("attn/bias", "fp8"), Rule("attn/kernel", "int4", axis=1), "int8"]
    quantized = jaxq.quantize_tree(params, rules)
    assert formats(quantized) == {
        "attn/bias": "fp8",
        "attn/kernel": "int4",
        "mlp/up/kernel": "int8",
    }
    assert contracted(quantized["attn"]["kernel"]) == (1,)


def test_a_pattern_for_weights_spares_norms_of_the_same_name():
    tree = {"fc.weight": normal(4, 8), "ln.weight": normal(8)}
    assert formats(jaxq.quantize_tree(tree, Rule("*.weight", "int8"))) == {"fc.weight": "int8"}


def test_rules_pass_on_their_options(params):
    quantized = jaxq.quantize_tree(params, Rule("*/kernel", "mxfp4", scaling="ceil"))
    expected = jaxq.quantize(params["attn"]["kernel"], "mxfp4", axis=0, scaling="ceil")
    assert_same_bits(quantized["attn"]["kernel"], expected)
    rule = Rule("*/kernel", "int4", rounding="stochastic")
    noisy = jaxq.quantize_tree(params, rule, key=jax.random.key(0))
    assert (np.asarray(noisy["attn"]["kernel"]) != np.asarray(noisy["mlp"]["up"]["kernel"])).any()


@pytest.mark.parametrize(
    ("rules", "error", "message"),
    [
        (Rule("mlp", "int8"), ValueError, "'mlp' matches no path.*Nearest paths: 'mlp/"),
        (Rule("norm/*", "int8"), ValueError, "no weight or embedding.*'norm/scale'"),
        (Rule("attn/*", "int8", axis=2), ValueError, "'attn/kernel'.*axis=2"),
        (Rule("step", "int8"), TypeError, "'step'.*int32"),
        (Rule("*", "int8", rounding="stochastic"), ValueError, "needs a key"),
        ("int44", ValueError, "unknown format"),
        ({"*": "int8"}, TypeError, "rules must be a format, or a sequence"),
    ],
)
def test_bad_rules(params, rules, error, message):
    with pytest.raises(error, match=message):
        jaxq.quantize_tree(params, rules)


def test_a_second_pass_adds_but_never_requantizes(params):
    first = jaxq.quantize_tree(params, "int8")
    assert len(formats(jaxq.quantize_tree(first, [Rule("embed/*", "fp8"), "int8"]))) == 3
    with pytest.raises(ValueError, match="'attn/kernel' is already int8"):
        jaxq.quantize_tree(first, "int4")


def test_same_under_jit(params):
    jitted = jax.jit(lambda p: jaxq.quantize_tree(p, "nvfp4"))(params)
    assert_same_bits(jitted, jaxq.quantize_tree(params, "nvfp4"))


@pytest.mark.parametrize(
    ("path", "shape", "bias", "axes", "guessed"),
    [
        ("dense/kernel", (8, 4), (4,), (0,), False),
        ("linear/weight", (4, 8), (4,), (1,), False),
        ("q_proj/weight", (8, 8), None, (1,), False),
        ("conv1d/weight", (8, 4), (4,), (0,), False),
        ("query/kernel", (8, 2, 4), (2, 4), (0,), False),
        ("query/kernel", (8, 8, 4), (8, 4), (0,), False),
        ("query/kernel", (3, 8, 2, 4), None, (1,), False),
        ("out/kernel", (2, 4, 8), (8,), (0, 1), False),
        ("out/kernel", (3, 2, 4, 8), (3, 8), (1, 2), False),
        ("scanned/kernel", (3, 8, 4), (3, 4), (1,), False),
        ("scanned/kernel", (3, 8, 4), None, (1,), True),
        ("Conv_0/kernel", (3, 8, 4), None, (0, 1), False),
        ("embedding/kernel", (3, 3, 8, 4), (4,), (0, 1, 2), False),
        ("stem/kernel", (3, 3, 8, 4), None, (0, 1, 2), True),
        ("conv/weight", (4, 8, 3, 3), None, (1, 2, 3), False),
        ("stack/weight", (3, 4, 8), (3, 4), (2,), False),
        ("layer/w1", (8, 4), None, (0,), True),
    ],
)
def test_axes_by_convention(path, shape, bias, axes, guessed):
    module, name = path.split("/")
    tree = {module: {name: normal(*shape), **({"bias": normal(*bias)} if bias else {})}}
    quantized = jaxq.quantize_tree(tree, "int8")
    assert contracted(quantized[module][name]) == axes
    assert ("axis guessed" in str(jaxq.report(quantized))) == guessed
    assert "guessed" not in str(
        jaxq.report(jaxq.quantize_tree(tree, Rule(path, "int8", axis=axes)))
    )


@pytest.mark.parametrize(("wide", "axis"), [((8, 24), 0), ((24, 8), 1)])
def test_gpt2_names_follow_the_checkpoints_own_orientation(wide, axis):
    shapes = {
        "h.0.attn.c_attn.weight": wide,
        "h.0.attn.c_proj.weight": (8, 8),
        "h.0.attn.bias": (1, 1, 4, 4),
        "h.0.ln_1.weight": (8,),
        "wte.weight": (10, 8),
        "model.embed_tokens.weight": (10, 8),
        "lm_head.weight": (10, 8),
    }
    quantized = jaxq.quantize_tree({name: normal(*s) for name, s in shapes.items()}, "int8")
    assert {name: contracted(q) for name, q in quantized.items() if is_qarray(q)} == {
        "h.0.attn.c_attn.weight": (axis,),
        "h.0.attn.c_proj.weight": (axis,),
        "lm_head.weight": (1,),
    }


def test_a_trace_finds_axes_and_roles():
    def model(p, x):
        x = p["table"][x] + p["grid"]
        x = jax.lax.scan(lambda x, w: (jax.checkpoint(jnp.dot)(x, w.T), None), x, p["stack"])[0]
        x = jnp.einsum("td,hed->the", x, p["heads"].astype("bfloat16"))
        return x.reshape(4, 8) @ p["kernel"].reshape(8, 5)

    shapes = {"table": (9, 8), "grid": (4, 8), "stack": (3, 8, 8), "heads": (2, 4, 8)}
    params = {name: normal(*shape) for name, shape in {**shapes, "kernel": (2, 4, 5)}.items()}
    quantized = jaxq.quantize_tree(params, "int8", trace=lambda p: model(p, jnp.arange(4)))
    axes = {name: contracted(q) for name, q in quantized.items() if is_qarray(q)}
    assert axes == {"stack": (2,), "heads": (2,), "kernel": (0, 1)}
    assert "guessed" not in str(jaxq.report(quantized))


def test_linen_boxes_stay():
    init = nn.with_partitioning(nn.initializers.lecun_normal(), (None, "model"))
    variables = nn.Dense(8, kernel_init=init).init(jax.random.key(0), normal(1, 32))
    box = jaxq.quantize_tree(variables, Rule("params/kernel", "mxfp4"))["params"]["kernel"]
    assert (type(box), box.names, box.value.shape) == (nn.Partitioned, (None, "model"), (32, 8))
    assert is_qarray(box.value)


def test_nnx_boxes_stay_and_only_params_are_weights():
    model = nnx.MultiHeadAttention(2, 16, decode=True, rngs=nnx.Rngs(0))
    model.init_cache((1, 4, 16))
    state = jaxq.quantize_tree(nnx.state(model), [Rule("value/kernel", "fp8"), "int8"])
    assert formats(state) == {
        **{f"{name}/kernel": "int8" for name in ("query", "key", "out")},
        "value/kernel": "fp8",
    }
    assert type(state["value"]["kernel"]) is nnx.Param
    assert not is_qarray(model.value.kernel.get_value())
