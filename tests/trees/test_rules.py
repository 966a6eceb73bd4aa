import glob
import warnings

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checkpoint_support import DATA
from support import assert_close, assert_same_bits, floats, is_qarray, normal, sqnr_db

import jaxq
from jaxq import Rule
from jaxq._trees.conventions import Role, classify
from jaxq._trees.paths import flatten
from jaxq._trees.rules import assign_rules

pytestmark = pytest.mark.unoptimized


def formats(tree):
    return {row.path: row.format for row in jaxq.report(tree).rows if row.quantized}


def abstractly(tree, rules, **options):
    """Which leaves are quantized, and along which axes, is decided with nothing compiled."""
    return jax.eval_shape(lambda tree: jaxq.quantize_tree(tree, rules, **options), tree)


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
    assert formats(abstractly(params, rules)) == expected


def test_a_rule_can_name_any_float(params):
    rules = [Rule("attn/bias", "fp8"), Rule("attn/kernel", "int4", axis=1), "int8"]
    quantized = abstractly(params, rules)
    assert formats(quantized) == {
        "attn/bias": "fp8",
        "attn/kernel": "int4",
        "mlp/up/kernel": "int8",
    }
    assert contracted(quantized["attn"]["kernel"]) == (1,)


def test_a_pattern_for_weights_spares_norms_of_the_same_name():
    tree = {"fc.weight": normal(4, 8), "ln.weight": normal(8)}
    assert formats(abstractly(tree, Rule("*.weight", "int8"))) == {"fc.weight": "int8"}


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
        (Rule("*wte*", "int8"), ValueError, "no path. The weights, from the largest, are .*'mlp/"),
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


@pytest.mark.optimized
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
    quantized = abstractly(tree, "int8")
    assert contracted(quantized[module][name]) == axes
    assert ("axis guessed" in str(jaxq.report(quantized))) == guessed
    assert "guessed" not in str(jaxq.report(abstractly(tree, Rule(path, "int8", axis=axes))))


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
    quantized = abstractly({name: normal(*s) for name, s in shapes.items()}, "int8")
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
    quantized = abstractly(params, "int8", trace=lambda p: model(p, jnp.arange(4)))
    axes = {name: contracted(q) for name, q in quantized.items() if is_qarray(q)}
    assert axes == {"stack": (2,), "heads": (2,), "kernel": (0, 1)}
    assert "guessed" not in str(jaxq.report(quantized))


def test_linen_boxes_stay():
    init = nn.with_partitioning(nn.initializers.lecun_normal(), (None, "model"))
    variables = nn.Dense(8, kernel_init=init).init(jax.random.key(0), normal(1, 32))
    box = jaxq.quantize_tree(variables, Rule("params/kernel", "mxfp4"))["params"]["kernel"]
    assert (type(box), box.names, box.value.shape) == (nn.Partitioned, (None, "model"), (32, 8))
    assert is_qarray(box.value)


def test_nnx_boxes_stay_and_only_params_are_weights(nnx):
    model = nnx.MultiHeadAttention(2, 16, decode=True, rngs=nnx.Rngs(0))
    model.init_cache((1, 4, 16))
    state = jaxq.quantize_tree(nnx.state(model), [Rule("value/kernel", "fp8"), "int8"])
    assert formats(state) == {
        **{f"{name}/kernel": "int8" for name in ("query", "key", "out")},
        "value/kernel": "fp8",
    }
    assert type(state["value"]["kernel"]) is nnx.Param
    assert not is_qarray(model.value.kernel.get_value())


def kinds(shapes):
    leaves = flatten({path: jax.ShapeDtypeStruct(s, "float32") for path, s in shapes.items()})[0]
    return {leaf.path: kind for leaf, kind in zip(leaves, classify(leaves), strict=True)}


@pytest.mark.parametrize(
    ("role", "paths"),
    [
        ("WEIGHT", "ensemble.weight upscale.weight member_0/w unembed.weight scale_proj.weight"),
        (
            "WEIGHT",
            "abnormal.weight layer/unbiased_kernel lorax/w layer/mask_kernel emb_proj.weight",
        ),
        ("EMBEDDING", "tok_emb.weight wordEmbeddings.weight embed/embeddings x/pos_embedding"),
        ("EMBEDDING", "x/cls_token relative_attention_bias.weight wte.weight x/posemb"),
        ("NORM", "layer_norm/offset layer_norm/scale LayerNorm.weight input_layernorm.weight"),
        ("NORM", "ln_1.weight x/layer_scale1 x/gamma_1 q_norm.weight bn2.weight"),
        ("STATE", "x/causal_mask x/freqs_cis x/running_mean x/cos_cached x/A_log"),
        ("ADAPTER", "x/lora_a x.lora_A.weight x.lora_B.default.weight x/loraA x/kernel_lora_a"),
    ],
)
def test_names_are_matched_as_words(role, paths):
    found = kinds(dict.fromkeys(paths.split(), (8, 16)))
    assert {path: kind.role.name for path, kind in found.items()} == dict.fromkeys(found, role)


@pytest.mark.parametrize(
    ("shapes", "expected"),
    [
        ({"key/kernel": (2, 128, 32)}, [((1,), True)]),
        ({"key/kernel": (2, 128, 32), "key/bias": (2, 32)}, [((1,), False)]),
        ({"key/kernel": (2, 128, 32), "out/kernel": (4, 32, 128)}, [((1,), False), ((0, 1), True)]),
        ({"query/kernel": (256, 8, 4, 64)}, [((0,), False)]),
        ({"query/kernel": (4, 8, 16), "out/kernel": (8, 16, 4)}, [((0, 1), False), ((0,), False)]),
        ({"q_proj/w": (64, 4, 8), "o_proj/w": (4, 8, 64)}, [((0, 1), False), ((0,), False)]),
        ({"q_proj/kernel": (64, 4, 8)}, [((1,), True)]),
        (
            {"q_einsum/w": (4, 64, 8), "attn_vec_einsum/w": (4, 8, 64)},
            [((0, 1), False), ((1,), False)],
        ),
        ({"q_proj/w": (3, 64, 32), "o_proj/w": (3, 32, 64)}, [((1,), True), ((1,), False)]),
        ({"gating_einsum": (2, 96, 64), "linear": (96, 64)}, [((2,), False), ((0,), False)]),
        ({"gating_einsum": (2, 64, 96), "linear": (96, 64)}, [((1,), False), ((0,), False)]),
        ({"up.weight": (32, 16, 2, 2), "up.bias": (16,)}, [((0, 2, 3), False)]),
        ({"deconv.weight": (16, 16, 2, 2), "deconv.bias": (16,)}, [((0, 2, 3), True)]),
        (
            {"ConvTranspose_0/kernel": (2, 2, 16, 32), "ConvTranspose_0/bias": (16,)},
            [((0, 1, 3), False)],
        ),
        (
            {"ConvTranspose_0/kernel": (2, 2, 16, 32), "ConvTranspose_0/bias": (32,)},
            [((0, 1, 2), False)],
        ),
        ({"ConvTranspose_0/kernel": (2, 2, 16, 32)}, [((0, 1, 2), True)]),
        (
            {
                "layers/attention/key/kernel": (256, 8, 2, 64),
                "layers/attention/out/kernel": (4, 8, 64, 256),
                "layers/mlp/wi/kernel": (256, 8, 512),
                "layers/norm/scale": (256, 8),
            },
            [((0,), False), ((0, 2), True), ((0,), False)],
        ),
    ],
)
def test_shapes_biases_and_siblings_tell_the_axis(shapes, expected):
    weights = (kind for kind in kinds(shapes).values() if kind.role.name == "WEIGHT")
    assert [(kind.axes, kind.guessed) for kind in weights] == expected


def test_every_guess_is_named():
    tree = {"wi": {"kernel": normal(256, 2, 8)}, "w": normal(4, 4)}
    with pytest.warns(UserWarning, match=r"'w' .*'wi/kernel' \(axes \[1\] of \[256, 2, 8\]\)"):
        abstractly(tree, "int4-g32")
    with warnings.catch_warnings(action="error"):
        assert abstractly(tree, Rule("*", "int4-g32", axis=0))["w"].block_shape == (32, 1)


def quantized_names(tree, fn=None, rules="int8"):
    q = abstractly(tree, rules, trace=fn)
    return {leaf.path for leaf in flatten(q)[0] if is_qarray(leaf.value)}


def test_a_trace_outranks_a_name():
    names = ["embedding", "scale", "bias", "mask", "mean", "router"]
    tree = {name: normal(16, 8) for name in [*names, "lora_a", "kernel", "one_hot"]}

    def model(p):
        y = sum(np.ones(16, "f4") @ p[name] for name in [*names, "lora_a"])
        return y + p["kernel"][jnp.arange(2)] + jax.nn.one_hot(jnp.arange(2), 16) @ p["one_hot"]

    assert quantized_names(tree, model) == {*names}


@pytest.mark.parametrize("gathers", [True, False])
def test_a_router_stays_in_floats(gathers):
    tree = {"a": normal(16, 16), "b": normal(16, 4), "c": normal(4, 16, 16), "d": normal(16, 4)}

    def model(p):
        x = np.ones((2, 16), "f4") @ p["a"]
        scores, chosen = jax.lax.top_k(jax.jit(lambda w: jax.nn.softmax(x @ w))(p["b"]), 2)
        if gathers:
            y = jnp.einsum("tk,tekn->ten", x, p["c"][chosen]).sum(1)
        else:
            gates = (jax.nn.one_hot(chosen, 4) * scores[..., None]).sum(1)
            y = (jnp.einsum("tk,ekn->ten", x, p["c"]) * gates[..., None]).sum(1)
        return (y @ p["d"]).argmax(-1)

    assert quantized_names(tree, model) == {"a", "c", "d"}
    assert quantized_names(tree, model, Rule("*", "int8")) == {*tree}


@pytest.mark.parametrize("how", ["maximum", "switch", "mapped switch"])
def test_other_ways_to_route(how):
    tree = {"a": normal(16, 2), "b": normal(16, 16), "c": normal(16, 16)}

    def model(p, x=jnp.ones((3, 16))):  # noqa: B008
        def one(x):
            experts = [lambda name=name: x @ p[name] for name in "bc"]
            if how != "maximum":
                return jax.lax.switch((x @ p["a"]).argmax(), experts)
            gates = (scores := x @ p["a"]) == scores.max(keepdims=True)
            return gates[0] * experts[0]() + gates[1] * experts[1]()

        return one(x[0]) if how == "switch" else jax.vmap(one)(x)

    assert "a" not in quantized_names(tree, model, [Rule("[bc]", "int8", axis=0), "int8"])


def test_adapters_are_known_by_their_words():
    adapters = ["lora_down", "loraA", "w_lora_a", "lora/b", "LoRA_A", "q.lora_B.default"]
    tree = {f"{name}/kernel": normal(8, 8) for name in [*adapters, "lora_dense", "flora_a"]}
    assert quantized_names(tree) == {"lora_dense/kernel", "flora_a/kernel"}


def test_a_router_is_known_by_its_name_without_a_trace():
    shapes = {"mlp.gate.weight": (4, 16), "router/kernel": (16, 4), "gate/kernel": (16, 32)}
    shapes |= {"Router_0/Dense_0/kernel": (16, 4), "moe_gate/kernel": (16, 4)}
    assert quantized_names({k: normal(*s) for k, s in shapes.items()}) == {"gate/kernel"}


def test_an_nnx_lora_param_stays_in_floats(nnx):
    assert quantized_names({"kernel": nnx.LoRAParam(normal(8, 8))}) == set()


def test_a_weight_that_reaches_only_a_pallas_call():
    from jax.experimental import pallas

    def kernel(w, y):
        y[...] = w[...].sum(0)

    def model(p):
        return pallas.pallas_call(kernel, jnp.zeros((8, 8)), interpret=True)(p["wi_0"])

    with pytest.warns(UserWarning, match="was a guess"):
        q = jaxq.quantize_tree({"wi_0": normal(2, 8, 8)}, "int8", trace=model)
    assert jaxq.report(q, trace=model).rows[0].fallbacks == ("pallas_call",)
    assert_close(jaxq.with_qarrays(model)(q), floats(q["wi_0"]).sum(0))


def test_another_librarys_model_or_variables_are_refused():
    class Variable:
        shape, dtype = (8, 8), "float32"

    for tree in (object(), [Variable()], {"a": normal(2, 2), "b": Variable()}):
        with pytest.raises(TypeError, match="pass the parameters"):
            jaxq.quantize_tree(tree, "int8")


def test_weights_that_read_one_input_can_share_a_tensor_scale():
    tree = {name: normal(32, 8) * size for name, size in zip("abcd", (1, 2, 4, 1e-4), strict=True)}

    def model(p, x=normal(2, 32)):  # noqa: B008
        x = jnp.tanh(x)
        return [x.astype("bfloat16") @ p[name] for name in "abd"], (2 * x) @ p["c"]

    q, alone = (
        jaxq.quantize_tree(tree, "nvfp4", trace=model, share_scales=x) for x in (True, False)
    )
    assert_same_bits([q[name] for name in "bcd"], [alone[name] for name in "bcd"])
    assert q["a"].tensor_scale == q["b"].tensor_scale
    assert sqnr_db(tree["a"], q["a"]) == pytest.approx(sqnr_db(tree["a"], alone["a"]))


@pytest.mark.parametrize(
    ("pattern", "taken"),
    [
        ("h1/w", {"h1/w"}),
        ("h?/w", {"h1/w", "h2/w"}),
        ("h[!1]/*", {"h2/w"}),
        ("h[[]1]/w", {"h[1]/w"}),
        ("h[1]/w", {"h1/w", "h[1]/w"}),
    ],
)
def test_a_pattern_is_a_glob_or_a_whole_path(pattern, taken):
    tree = {name: {"w": normal(8, 8)} for name in ("h1", "h2", "h[1]", "xh1")}
    assert quantized_names(tree, rules=Rule(pattern, "int8", axis=0)) == taken


@pytest.mark.parametrize("path", ["h/{}/kernel", "h[{}]/kernel"])
def test_each_of_thousands_of_weights_takes_the_rule_with_its_path(path):
    leaves = flatten({path.format(i): 0 for i in range(10_000)})[0]
    each = [Rule(glob.escape(leaf.path), None) for leaf in leaves]
    assert assign_rules(each, leaves, [Role.WEIGHT] * len(leaves)) == each


def test_a_stored_rules_file_of_version_1_opens():
    expected = Rule("a", "mxfp4", axis=(0, 1), scaling="mse", rounding="toward_zero")
    stored = jaxq.load_rules(DATA / "version1.rules.json")
    assert stored == [Rule("*/head/*", None), expected, jaxq.Format.parse("int4-g32")]
