"""An option of `with_qarrays` is honoured, or the weight is named."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import assert_close, floats, normal, sampled

import jaxq
from jaxq import Rule, with_qarrays

pytestmark = pytest.mark.unoptimized

X, W = normal(4, 32, seed=1), normal(32, 32)
Q = jaxq.quantize(W, "int8", axis=0)


def static(fn, params, x, format="int8"):
    calibration = jaxq.calibrate(fn, params, [x], progress=False)
    q = jaxq.quantize_tree(params, Rule("*", "int8", axis=-2))
    return jax.jit(with_qarrays(fn, activations=format, calibration=calibration)), q


def errors(actual, expected):
    return np.linalg.norm(actual - expected, axis=(-2, -1)) / np.linalg.norm(
        expected, axis=(-2, -1)
    )


EXPERTS = {
    "einsum": ((2, 32, 8), lambda w, x: jnp.einsum("etk,ekn->etn", x, w)),
    "vmap": ((2, 32, 8), lambda w, x: jax.vmap(jnp.matmul)(x, w)),
    "stored as rows": ((64, 8), lambda w, x: x @ w.reshape(2, 32, 8)),
    "stored as columns": ((32, 16), lambda w, x: x @ w.reshape(32, 2, 8).swapaxes(0, 1)),
}
UNEVEN = normal(2, 16, 32, seed=2) * np.float32([100, 0.1])[:, None, None]


@pytest.mark.parametrize("name", sampled([*EXPERTS][::-1], 4))
def test_each_expert_has_its_own_static_scale(name):
    shape, fn = EXPERTS[name]
    run, q = static(fn, normal(*shape), UNEVEN)
    assert errors(run(q, UNEVEN), fn(floats(q), UNEVEN)).max() < 0.01


@pytest.mark.parametrize("format", sampled(["nvfp4", "int8-tensor"]))
def test_each_expert_has_its_own_dynamic_tensor_scale(format):
    q = jaxq.quantize(normal(2, 32, 8), "int8", axis=1)
    y = jax.jit(with_qarrays(EXPERTS["einsum"][1], activations=format))(q, UNEVEN)
    assert_close(
        list(y),
        [floats(jaxq.quantize(x, format)) @ w for x, w in zip(UNEVEN, floats(q), strict=True)],
    )


def two_uses(p, x):
    return jnp.stack([x[0] @ p["w"], x[1] @ p["w"]])


def test_each_use_has_its_own_range_and_unmatched_uses_share_the_widest():
    x = UNEVEN[::-1]
    calibration = jaxq.calibrate(two_uses, {"w": W}, [x], progress=False)
    run = jax.jit(with_qarrays(two_uses, activations="int8", calibration=calibration))
    assert errors(run({"w": Q}, x), x @ floats(Q)).max() < 0.01
    run = with_qarrays(lambda p, x: x @ p["w"], activations="int8", calibration=calibration)
    with pytest.warns(UserWarning, match="'w' is in 1 products here and was in 2"):
        assert errors(run({"w": Q}, UNEVEN[0]), UNEVEN[0] @ floats(Q)) < 0.01


@pytest.mark.parametrize("name", sampled(EXPERTS, 4))
def test_an_idle_expert_takes_the_range_of_the_others_and_is_named(name):
    shape, fn = EXPERTS[name]
    run, q = static(lambda p, x: fn(p["up"], x), {"up": normal(*shape)}, UNEVEN * [[[1]], [[0]]])
    x = np.stack([UNEVEN[0]] * 2)
    with pytest.warns(UserWarning, match=r"saw no data.*widest range.*'up' at \["):
        assert errors(run(q, x), fn(floats(q["up"]), x)).max() < 0.02


def loss(x, p):
    hidden = jax.checkpoint(lambda x: jnp.tanh(x @ p["w"] / 6))(x)
    return 1e-4 * jnp.sin(lax.scan(lambda x, _: (x @ p["w"] / 6, None), hidden, length=2)[0]).sum()


@pytest.mark.parametrize("kind", sampled(["static", "dynamic", "pallas"], 3))
def test_grad_inside_is_grad_outside(kind):
    options = {"implementation": "pallas"} if kind == "pallas" else {"activations": "int4"}
    if kind == "static":
        options["calibration"] = jaxq.calibrate(
            lambda p, x: loss(x, p), {"w": W}, [X], progress=False
        )
    inside = jax.jit(with_qarrays(jax.value_and_grad(loss), **options))(X, {"w": Q})
    assert_close(inside, jax.jit(jax.value_and_grad(with_qarrays(loss, **options)))(X, {"w": Q}))
    assert abs(inside[1]).max() > 1e-5


@pytest.mark.parametrize("kind", ["vjp", "jvp"])
def test_differentiating_keeps_the_value(kind):
    if kind == "vjp":
        product = jax.custom_vjp(jnp.matmul)
        product.defvjp(lambda x, w: (x @ w, w), lambda w, dy: (2 * dy @ w.T, None))
    else:
        product = jax.custom_jvp(jnp.matmul)
        product.defjvp(lambda xs, dxs: (xs[0] @ xs[1], 2 * dxs[0] @ xs[1]))
    run = with_qarrays(lambda x, w: product(x, w).sum(), activations="int3")
    value, gradient = jax.jit(jax.value_and_grad(run))(X, Q)
    assert_close(value, (floats(jaxq.quantize(X, "int3")) @ floats(Q)).sum())
    assert_close(gradient, 2 * np.ones((4, 32), "f4") @ floats(Q).T)


def test_a_weight_is_known_by_its_path():
    rules = [Rule("a", None), Rule("b", "int4")]
    run = with_qarrays(lambda p, x: (x @ p["a"], x @ p["b"]), activations=rules)
    expected = X @ floats(Q), floats(jaxq.quantize(X, "int4")) @ floats(Q)
    assert_close(run({"a": Q, "b": Q}, X), expected)


JOINS = {
    "outputs": lambda p, x, r: (
        x @ jnp.concatenate([p["a"], p["c"]], 1),
        jnp.hstack([x @ p["a"], r(x) @ p["c"]]),
    ),
    "inputs": lambda p, x, r: (
        jnp.hstack([x, 9 * x]) @ jnp.concatenate([p["a"], p["c"]]),
        x @ p["a"] + r(9 * x) @ p["c"],
    ),
    "layers": lambda p, x, r: (
        lax.map(lambda w: x @ w, jnp.stack([p["a"], p["c"]])),
        jnp.stack([x @ p["a"], r(x) @ p["c"]]),
    ),
    "both": lambda p, x, r: (
        jnp.hstack([x, x]) @ jnp.block([[p["a"], p["c"]], [p["c"], p["a"]]]),
        jnp.tile(x @ p["a"] + r(x) @ p["c"], 2),
    ),
}


@pytest.mark.parametrize("name", sampled(JOINS, 3))
def test_joined_weights_keep_their_own_rules(name):
    q = {"a": Q, "c": jaxq.quantize(W.T, "int8", axis=0)}
    run = with_qarrays(lambda p, x: JOINS[name](p, x, abs)[0], activations=[Rule("c", "int4")])
    rounded = functools.partial(jaxq.fake_quantize, format="int4")
    assert_close(jax.jit(run)(q, X), JOINS[name](jaxq.dequantize(q), X, rounded)[1])


SUMMED_GROUPS = lax.RaggedDotDimensionNumbers((((1,), (0,)), ((), ())), [1], [])
UNFOLLOWED = {
    "conv_general_dilated": lambda w: lax.conv_general_dilated(
        X[:, :, None], w[0, :, :, None], (1,), "SAME", batch_group_count=2
    ),
    "ragged_dot": lambda w: lax.ragged_dot_general(X, w[0], jnp.array([4, 9]), SUMMED_GROUPS),
    "changed by add": lambda w: X @ (w + 1),
}


@pytest.mark.parametrize("option", [{"activations": "int8"}, {"implementation": "pallas"}], ids=str)
@pytest.mark.parametrize("cause", UNFOLLOWED)
def test_an_option_that_cannot_apply_names_the_weight(cause, option):
    q = {"kernel": jaxq.quantize(W[None], "int8", axis=1)}
    with pytest.warns(UserWarning, match=f"{next(iter(option))}=.*'kernel'.*{cause}"):
        y = with_qarrays(lambda p: UNFOLLOWED[cause](p["kernel"]), **option)(q)
    assert_close(y, UNFOLLOWED[cause](jaxq.dequantize(q["kernel"])))


def test_forward_mode_inside_is_refused():
    run = with_qarrays(lambda p: jax.jvp(lambda x: x @ p["w"], (X,), (X,)), activations="int8")
    with pytest.raises(ValueError, match=r"tangents that meet 'w'.*jax\.jvp.* outside"):
        run({"w": Q})


@pytest.mark.parametrize(
    "name", sampled(["transpose(k)", "jvp(k)", "rematted_computation", "transpose"])
)
def test_a_scopes_name_changes_nothing(name):
    def scoped(p, x):
        with jax.named_scope(name), jax.named_scope("jvp"):
            return jax.checkpoint(jax.named_scope(name)(jnp.matmul))(x, p["w"])

    assert_is_a_forward_product(scoped)


def test_a_forward_pass_by_linear_transpose():
    def decoder(p, x):
        like = jax.ShapeDtypeStruct((len(x), W.shape[1]), "float32")
        return jax.linear_transpose(lambda y: y @ p["w"].T, like)(x)[0]

    assert_is_a_forward_product(decoder)
    run = with_qarrays(jax.grad(lambda p, x: decoder(p, x).sum(), 1), activations="int3")
    assert_close(run({"w": Q}, X), np.broadcast_to(floats(Q).sum(1), X.shape))


def assert_is_a_forward_product(fn):
    expected = jaxq.fake_quantize(X, "int3") @ floats(Q)
    assert_close(with_qarrays(fn, activations="int3")({"w": Q}, X), expected)
    assert jaxq.calibrate(fn, {"w": W}, [X], progress=False)["w"].count == len(X)


def test_a_refusing_kernel_names_the_weight():
    run = with_qarrays(lambda p: X @ p["w"], implementation="pallas")
    with pytest.raises(ValueError, match=r"'w'.*along the contracted axis"):
        run({"w": jaxq.quantize(W, "mxfp4")})


@pytest.mark.parametrize("activations", [None, "int8"])
def test_an_inner_jit_is_compiled_once(activations, caplog):
    inner = jax.jit(lambda p, x: jnp.cos(jnp.tanh(x @ p["w"]) * 3.25) / 7)
    with jax.log_compiles():
        y = [with_qarrays(inner, activations=activations)({"w": Q}, x) for x in (X, X + 1)]
    compiled = [r.message.split()[1] for r in caplog.records if r.message.startswith("Compiling")]
    assert [name for name in compiled if "iota" not in name] == ["jit(run)"]
    assert_close(y[0], jax.jit(with_qarrays(inner, activations=activations))({"w": Q}, X))


def test_a_warning_describes_a_qarray_that_has_no_path():
    run = jaxq.with_qarrays(lambda w: normal(2, 32) @ (2 * w), activations="int8")
    with pytest.warns(match=r"QArray\(float32\[32, 8\] as int8.* is changed by mul"):
        jax.eval_shape(run, jaxq.quantize(normal(32, 8), "int8", axis=0))
