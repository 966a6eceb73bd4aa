"""`quantize_model`. The reference is the float model, with the dequantized weights."""

import copy
import dataclasses
import pickle

import flax.linen as nn
import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
import pytest
from support import assert_close, assert_same_bits, assert_stays_packed, is_qarray, normal

import jaxq

pytestmark = pytest.mark.unoptimized

FORMAT, X = "int4-g16", jnp.asarray(normal(2, 32))


class Tied(nn.Module):
    width: int = 32
    activation: callable = nn.gelu

    def setup(self):
        self.encoder = nn.Sequential([nn.Dense(self.width), nn.Dropout(0.5, deterministic=False)])
        self.kernel = self.param("kernel", nn.initializers.normal(), (self.width, 32))

    def encode(self, x):
        self.sow("intermediates", "input", x)
        return self.activation(self.encoder(x))

    def __call__(self, x):
        return jnp.einsum("bi,io->bo", self.encode(x), self.kernel)


RNGS = {"dropout": jax.random.key(1)}


def linen(model):
    variables = model.init(jax.random.key(0), X)
    qvariables = jaxq.quantize_tree({"params": variables["params"]}, FORMAT)
    return qvariables, jaxq.dequantize(qvariables)


LINEN_USES = {
    "apply": lambda m, v: m.apply(v, X, rngs=RNGS),
    "a method's name": lambda m, v: m.apply(v, X, rngs=RNGS, method="encode"),
    "a method": lambda m, v: m.apply(v, X, rngs=RNGS, method=Tied.encode),
    "mutable": lambda m, v: m.apply(v, X, rngs=RNGS, mutable="intermediates"),
    "bind": lambda m, v: m.bind(v, rngs=RNGS)(X),
    "bind, twice": lambda m, v: [(b := m.bind(v, rngs=RNGS)).encode(X), b.encode(X)],
    "a bound submodule": lambda m, v: m.bind(v, rngs=RNGS).encoder(X),
    "bound state": lambda m, v: [
        (b := m.bind(v, rngs=RNGS, mutable="intermediates"))(X),
        b.variables["intermediates"],
    ],
    "clone": lambda m, v: m.clone(activation=nn.relu).apply(v, X, rngs=RNGS),
    "pickle": lambda m, v: pickle.loads(pickle.dumps(m.clone(activation=abs))).apply(
        v, X, rngs=RNGS
    ),
    "grad": lambda m, v: jax.grad(lambda x: m.apply(v, x, rngs=RNGS).sum())(X),
    "in a larger model": lambda m, v: nn.Sequential([m, nn.relu]).apply(
        {"params": {"layers_0": v["params"]}}, X, rngs=RNGS
    ),
}


@pytest.mark.parametrize("name", LINEN_USES)
def test_linen(name):
    (qvariables, variables), qmodel = linen(Tied()), jaxq.quantize_model(Tied())
    run = jax.jit(LINEN_USES[name], static_argnums=0)
    assert_close(run(qmodel, qvariables), run(Tied(), variables))
    assert_stays_packed(lambda v: LINEN_USES[name](qmodel, v), qvariables)


def test_a_linen_model_keeps_its_names_and_its_class_is_not_patched():
    class Outer(nn.Module):
        wrap: callable

        @nn.compact
        def __call__(self, x):
            return self.wrap(nn.Dense(32))(x)

    call, (qvariables, variables) = nn.Dense.__call__, linen(Outer(jaxq.quantize_model))
    assert_same_bits(variables, linen(Outer(lambda m: m))[1])
    y = Outer(jaxq.quantize_model).apply(qvariables, X)
    assert_close(y, Outer(lambda m: m).apply(variables, X))
    assert nn.Dense.__call__ is call
    assert (
        jaxq.quantize_model(Tied(8)) == jaxq.quantize_model(Tied(8)) != jaxq.quantize_model(Tied())
    )


def test_linen_options_go_by_the_variables_paths():
    qvariables, rules = linen(Tied())[0], [jaxq.Rule("params/kernel", "int4")]
    qmodel = jaxq.quantize_model(Tied(), activations=rules)
    expected = jaxq.with_qarrays(Tied().apply, activations=rules)(qvariables, X, rngs=RNGS)
    for name in ("apply", "bind"):
        assert_same_bits(LINEN_USES[name](qmodel, qvariables), expected)
    with pytest.raises(ValueError, match="paths from its root"):
        LINEN_USES["a bound submodule"](qmodel, qvariables)


@pytest.fixture
def model(nnx):
    class Model(nnx.Module):
        traces = 0

        def __init__(self, rngs):
            self.layers = nnx.List([nnx.LinearGeneral(32, 32, rngs=rngs) for _ in range(2)])
            self.norm = nnx.BatchNorm(32, rngs=rngs)
            self.kernel = self.layers[0].kernel

        def encode(self, x):
            Model.traces += 1
            return self.norm(self.layers[1](self.layers[0](x)))

        def __call__(self, x):
            return jnp.einsum("bi,oi->bo", self.encode(x), self.kernel[...])

        @nnx.jit
        def compiled(self, x):
            return jnp.einsum("bi,io->bo", x, self.kernel[...])

        def until_positive(self, x):
            while x.sum() < 1e3:
                x = jnp.abs(self.compiled(x)) * 1e2
            return x

    return Model(nnx.Rngs(0))


def floats_of(nnx, model, qmodel):
    return nnx.merge(nnx.graphdef(model), jaxq.dequantize(nnx.state(qmodel)))


def scanned(nnx, m):
    return nnx.scan(lambda m, x: (m, m(x)))(m, jnp.stack([X, 2 * X]))[1]


NNX_USES = {
    "call": lambda nnx, m: m(X),
    "a method": lambda nnx, m: m.encode(X),
    "a compiled method": lambda nnx, m: m.compiled(X),
    "a Python loop on values": lambda nnx, m: m.until_positive(X),
    "a submodule": lambda nnx, m: m.layers[1](X),
    "jit": lambda nnx, m: nnx.jit(lambda m: m(X))(m),
    "split and merge": lambda nnx, m: jax.jit(lambda s: nnx.merge(nnx.graphdef(m), s)(X))(
        nnx.state(m)
    ),
    "scan": scanned,
    "grad": lambda nnx, m: nnx.grad(lambda x, m: (m(x) * X).sum())(X, m),
    "eval": lambda nnx, m: (m.eval(), m(X))[1],
    "deepcopy": lambda nnx, m: copy.deepcopy(m)(X),
    "in a larger model": lambda nnx, m: nnx.jit(lambda m: m(X))(nnx.Sequential(m, nnx.relu)),
}


@pytest.mark.parametrize("name", NNX_USES)
def test_nnx(nnx, model, name):
    qmodel = jaxq.quantize_model(model, FORMAT)
    reference = floats_of(nnx, model, qmodel)
    assert_close(NNX_USES[name](nnx, qmodel), NNX_USES[name](nnx, reference), 1e-3)
    assert_close(qmodel.norm.mean[...], reference.norm.mean[...])
    assert is_qarray(qmodel.kernel.get_value())
    assert qmodel.kernel is qmodel.layers[0].kernel


def test_an_nnx_model_is_a_copy_that_is_traced_once(nnx, model):
    before, cls = nnx.to_pure_dict(nnx.state(model)), type(model)
    qmodel = jaxq.quantize_model(model, FORMAT)
    qmodel(X)
    assert (cls.traces, type(model), type(qmodel).__name__) == (1, cls, "Model")
    assert isinstance(qmodel, cls)
    assert_same_bits(nnx.to_pure_dict(nnx.state(model)), before)
    assert nnx.graphdef(jaxq.quantize_model(qmodel)) == nnx.graphdef(qmodel)
    assert_stays_packed(lambda m: m(X), qmodel)


def test_nnx_checkpoints(nnx, model, tmp_path):
    qmodel = jaxq.quantize_model(model, FORMAT)
    graphdef, abstract = nnx.split(nnx.eval_shape(lambda m: jaxq.quantize_model(m, FORMAT), model))
    with ocp.CheckpointManager(tmp_path / "run") as manager:
        manager.save(0, args=ocp.args.StandardSave(nnx.state(qmodel)))
        manager.wait_until_finished()
        state = manager.restore(0, args=ocp.args.StandardRestore(abstract))
    jaxq.save(tmp_path / "m.safetensors", qmodel)
    loaded = jaxq.quantize_model(jaxq.load(tmp_path / "m.safetensors", like=model))
    for restored in nnx.merge(graphdef, state), loaded:
        assert_same_bits(restored(X), qmodel(X))


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_an_nnx_model_on_a_mesh(nnx, kind):
    with jax.set_mesh(jax.make_mesh((2,), ("m",), (jax.sharding.AxisType[kind],))):
        layer = nnx.Linear(32, 32, rngs=nnx.Rngs(0))
        layer.kernel.set_value(jax.device_put(layer.kernel[...], jax.P(None, "m")))
        qlayer = jaxq.quantize_model(layer, FORMAT)
        y = nnx.jit(lambda m: m(X))(qlayer)
        assert y.sharding.spec == jax.P(None, "m")
        assert_close(y, X @ jaxq.dequantize(qlayer.kernel.get_value()))


def test_nnx_options_are_kept_or_refused(nnx):
    layer = nnx.Linear(32, 32, rngs=nnx.Rngs(0))
    qlayer = jaxq.quantize_model(layer, FORMAT, activations="int4")
    expected = jaxq.fake_quantize(X, "int4") @ jaxq.dequantize(qlayer.kernel.get_value())
    assert_close(nnx.Sequential(qlayer)(X), expected)
    assert_close(jaxq.quantize_model(qlayer, implementation="xla")(X), expected)
    assert_close(jaxq.with_qarrays(qlayer, activations="int4")(X), expected)
    for outer in jaxq.with_qarrays(qlayer), jaxq.quantize_model(nnx.Sequential(qlayer)):
        with pytest.raises(ValueError, match="or the outer one the same"):
            outer(X)
    assert jaxq.report(qlayer, layer, trace=lambda m: m(X)).rows[1].consumed_by == ("dot_general",)


def test_equinox():
    import equinox as eqx

    model = eqx.nn.MLP(32, 4, 32, 1, key=jax.random.key(0))
    qmodel = jaxq.quantize_model(model, FORMAT, trace=lambda m: m(X[0]))
    reference = jaxq.dequantize(jaxq.quantize_tree(model, FORMAT))

    def uses(m):
        return jax.vmap(m)(X), m.layers[0](X[0]), jax.grad(lambda x: m(x).sum())(X[0])

    assert isinstance(qmodel, eqx.nn.MLP)
    assert dataclasses.fields(qmodel) == dataclasses.fields(model)
    assert_close(eqx.filter_jit(uses)(qmodel), uses(reference))
    arrays, rest = eqx.partition(qmodel, eqx.is_array)
    assert_stays_packed(lambda arrays: uses(eqx.combine(arrays, rest))[:2], arrays)


def test_an_equinox_layer_with_state():
    import equinox as eqx

    class Counter(eqx.Module):
        layer: eqx.nn.Linear
        count: eqx.nn.StateIndex

        def __call__(self, x, state):
            return self.layer(x), state.set(self.count, state.get(self.count) + 1)

    layer = eqx.nn.Linear(32, 4, key=jax.random.key(0))
    model, state = eqx.nn.make_with_state(Counter)(layer, eqx.nn.StateIndex(jnp.int32(0)))
    qmodel = jaxq.quantize_model(model, FORMAT)
    assert eqx.filter_jit(qmodel)(X[0], qmodel(X[0], state)[1])[1].get(model.count) == 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: jaxq.quantize_model({"kernel": X}, "int8"), "use quantize_tree"),
        (lambda m: jaxq.quantize_model(Tied(), "int8"), "holds no weights"),
        (lambda m: jaxq.quantize_model(m), "has no QArray"),
        (lambda m: jaxq.quantize_model(m, trace=lambda m: m(X)), "pass rules too"),
        (lambda m: jaxq.quantize_model(m, "int8", cache="nvfp4"), "several tokens share"),
        (lambda m: jaxq.quantize_model(m, "int8", cache="int8")(X), "found no keys and values"),
        (lambda m: jax.jit(jaxq.quantize_tree(m, "int8").compiled)(X), "quantize_model"),
        (lambda m: jnp.tanh(jaxq.quantize(X, "int8")), "quantize_model"),
    ],
)
def test_nnx_and_linen_mistakes(model, call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(model)
