"""Lowers everything for a TPU, and runs a TPU's forms of the products on CPU devices."""

import contextlib
import functools
import inspect
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absent_devices import tracing_for
from jax._src.interpreters import pxla
from jax.interpreters import mlir
from jax.sharding import AxisType, NamedSharding
from language_support import LLAMA, tensors_of
from mesh_support import SPECS, mesh_of, mlp
from support import assert_close, collectives, kernels_of, normal, sampled

import jaxq
from jaxq._kernels import primitive
from jaxq._numerics import platforms
from jaxq._tuning import doctor, trials
from jaxq.compat import coreai, hipdnn, kleidiai, rocke

pytestmark = pytest.mark.unoptimized

P, TPU = jax.P, platforms.PLATFORMS["tpu"]
# Each kind of element, scale, block and transform.
FORMATS = [
    *("lut4-g32", "int8", "uint4-g32-asym-f16", "int3-g16", "fp8", "fp8-g16x16", "mxint8", "mxfp8"),
    *("mxfp4", "float8_e4m3fnuz", "float8_e3m4", "float4_e2m1fn", "nf4-g64", "int4-g32-h32"),
    *("mxfp6", "int2-g32-e4m3-2level", "nvfp4"),
]
# JAX itself lowers random numbers, shardings and linear algebra to these.
JAXS_OWN = {"uint64", "Sharding", "Eigh", "Qr", "ProductOfElementaryHouseholderReflectors"}


def outside_the_table(text):
    """What a module has that a TPU does not take."""
    names = {"i1": "bool", "bf16": "bfloat16", "complex<f32>": "complex64"}
    prefixes = {"ui": "uint", "i": "int", "f": "float"}

    def dtype(name):
        kind, bits, rest = re.fullmatch(r"(\D+)(\d+)(.*)", name).groups()
        return names.get(name) or prefixes[kind] + bits + (rest and "_" + rest.lower())

    values = re.sub(r"(?<=[{ ])[a-z_]+ = \[?(dense<[^>]*> : tensor<\w+>,? ?)+", "", text)
    dtypes = {*map(dtype, re.findall(r"tensor<(?:\d+x)*+(\w+(?:<\w+>)?)>", values))}
    calls = set(re.findall(r"custom_call @([\w.]+)", text))
    pattern = r"lhs_precision_type = (\w+), .*?accumulation_type = (\w+),.*?operations = (\d+)"
    algorithms = {
        f"{a}_{a}_{total}{f'_X{passes}' * (passes != '1')}".upper()
        for a, total, passes in re.findall(pattern, text)
    }
    return ((dtypes | calls) - TPU.dtypes - JAXS_OWN) | (algorithms - TPU.dot_algorithms)


@contextlib.contextmanager
def all_lowered_for_a_tpu():
    """Checks every program that is run within, eager operations included."""
    found, lower = {}, pxla.lower_sharding_computation

    def twice(*args, **options):
        for_tpu = lower(*args, **options | {"lowering_platforms": ("tpu",)})
        found.setdefault(for_tpu._name, set()).update(outside_the_table(str(for_tpu.stablehlo())))
        return lower(*args, **options)

    jax.clear_caches()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pxla, "lower_sharding_computation", twice)
        yield
    assert found and not {name: each for name, each in found.items() if each}


@pytest.fixture
def tpu_forms():
    def register(platform):
        rule = functools.partial(primitive.lower_kernel, platform)
        mlir.register_lowering(primitive._kernel_p, rule, "cpu")

    register("tpu")  # JAX's caches hold none of a test's own functions
    yield
    register("cpu")
    jax.clear_caches()


def model_on(kind, hidden=256, dtype=jnp.bfloat16):
    """(function, parameters, input), on one device if `kind` is None."""
    params = {"up": {"kernel": normal(64, hidden)}, "down": {"kernel": normal(hidden, 64, seed=1)}}
    params, x = jax.tree.map(lambda a: jnp.asarray(a.astype(dtype)), (params, normal(32, 64)))
    if kind is None:
        return mlp, params, x
    mesh = mesh_of(kind)
    on_mesh = functools.partial(NamedSharding, mesh)
    params, x = jax.device_put((params, x), jax.tree.map(on_mesh, (SPECS, P("data"))))
    out = on_mesh(P("data")) if kind == AxisType.Explicit else None
    return functools.partial(mlp, out_sharding=out), params, x


def tpu_module(fn, *args):
    return jax.jit(fn).trace(*args).lower(lowering_platforms=("tpu",)).as_text()


def test_the_check_finds_each_kind_of_thing():
    def faulty(x):
        y = jnp.dot(x, x, precision="TF32_TF32_F32") + jnp.dot(x, x, precision="BF16_BF16_F32_X3")
        return jax.ffi.ffi_call("kernel", y)(y).astype(jnp.float4_e2m1fn)

    found = outside_the_table(tpu_module(faulty, normal(4, 4)))
    assert found == {"float4_e2m1fn", "kernel", "TF32_TF32_F32"}


def in_turns(cases, every):
    """Each on one device and on a mesh. By default every nth runs, on the two in turn."""
    pairs = [[(None, c), (AxisType.Auto, c)][:: (-1) ** (i // every)] for i, c in enumerate(cases)]
    return sampled([each for pair in pairs for each in pair], 2 * every)


@pytest.mark.parametrize(("kind", "format"), in_turns(FORMATS, 8), ids=str)
def test_what_runs_under_jit(kind, format):
    model, params, x = model_on(kind)
    served = "int8" if format.startswith("lut") else format.removesuffix("-h32")
    by_token = "int8" if re.search("2level|nvfp4|x16", format) else served

    def quantizers(params, x):
        q = jaxq.quantize_tree(params, format)
        cache = jaxq.quantize_cache(x, by_token)
        written = jaxq.with_qarrays(lambda cache: cache.at[3].set(x[0]))(cache)
        rounded = jaxq.fake_quantize_tree(params, format), jaxq.fake_quantize(x, format)
        return q, jaxq.dequantize(q), written, rounded

    def products(q, x):
        def loss(x):
            return jaxq.with_qarrays(model)(q, x).sum()

        exact = jaxq.matmul(x, q["up"]["kernel"], precision="TF32_TF32_F32")
        both = jaxq.with_qarrays(model, activations=served)(q, x)
        return jax.value_and_grad(loss)(x), exact, both

    with_products = tpu_module(products, jax.eval_shape(quantizers, params, x)[0], x)
    assert not outside_the_table(tpu_module(quantizers, params, x) + with_products)
    assert "stablehlo.while" not in with_products


@pytest.mark.parametrize(
    ("kind", "recipe"), in_turns(["mxfp8", "fp8-blockwise", "int8", "fp8", "nvfp4"], 5), ids=str
)
def test_a_training_step(kind, recipe):
    model, params, x = model_on(kind)

    def loss(params, x, key):
        return jaxq.with_recipe(model, recipe, key=key)(params, x).sum()

    text = tpu_module(jax.grad(loss, (0, 1)), params, x, jax.random.key(0))
    assert not outside_the_table(text)
    assert "stablehlo.while" not in text


@pytest.mark.thorough
@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "lut2"])
@pytest.mark.parametrize("kind", [AxisType.Auto, None], ids=str)
def test_what_compiles_programs_of_its_own(kind, format, tmp_path):
    model, params, x = model_on(kind, hidden=128)
    with all_lowered_for_a_tpu():
        calibration = jaxq.calibrate(model, params, [x], progress=False)
        jaxq.save_calibration(tmp_path / "statistics", calibration)
        calibration = jaxq.load_calibration(tmp_path / "statistics", model, [x])
        jaxq.plan(params, 6, formats=(format, "int8"), calibration=calibration)
        jaxq.quantize_tree(params, format, method="gptq", calibration=calibration, smooth=True)
        q = jaxq.fit(model, params, format, [x] * 8, progress=False)
        jaxq.report(q, params, trace=lambda p: model(p, x))
        jaxq.compare(model, params, q, [x], logits=True, activations="int8", progress=False)
        jaxq.save(tmp_path / "w", q)
        jaxq.load(tmp_path / "w", like=params)
        jaxq.rearrange(lambda tree: tree["up"]["kernel"].T[:32])(q)


@pytest.mark.thorough
@pytest.mark.parametrize("kind", [None, AxisType.Auto], ids=str)
def test_parts_and_other_systems(kind):
    _, params, x = model_on(kind, dtype=jnp.float32)
    q = jaxq.quantize(x, "mxfp4")
    values, scale = np.asarray(q.values), np.asarray(q.scale)
    with all_lowered_for_a_tpu():
        jaxq.dequantize(jaxq.QArray.from_parts(values, scale, "mxfp4").reshape(-1, 32).T)
        jaxq.unswizzle_scales(jaxq.swizzle_scales(scale.view("u1")), scale.shape)
        for dtype in ("float4_e2m1fn", "float8_e8m0fnu", "float6_e2m3fn", "int2"):
            jaxq.dtypes.decode(jaxq.dtypes.encode(x, dtype), dtype)
        jaxq.dequantize(coreai.quantize_weights(params, "fp4_e2m1fn", granularity="per_block"))
        jaxq.dequantize(coreai.palettize_weights(params))
        rocke.dequantize(rocke.quantize(x, 2.0, "fp8e4m3"), 0.5)
        kleidiai.AsymmLinearQuantizer("int8", "float32", "current", 1, 32).dynamic_quantize(x)
        hipdnn.BlockScaleDequantize(32)(*hipdnn.BlockScaleQuantize(32)(x, "fp8", "float32"))


def test_a_decoder():
    run, q = jaxq.with_qarrays(jaxq.decoder(LLAMA)), jaxq.quantize_tree(tensors_of(LLAMA), "mxfp4")
    assert not outside_the_table(tpu_module(run, q, np.arange(8)))


def test_arrays_of_types_that_a_tpu_lacks_are_made_on_the_cpu(monkeypatch):
    monkeypatch.setattr(platforms, "platform_of", lambda device: "tpu")
    host, tpu = jax.devices()[:2]
    x = jax.device_put(normal(2, 32), tpu)
    fp4, fp8 = jaxq.quantize(x, "mxfp4"), jaxq.quantize(x, "fp8")
    for array in (fp4.values, fp4.scale, *hipdnn.BlockScaleQuantize(32)(x, "mxfp8")):
        assert array.devices() == {host}
    assert fp8.values.devices() == fp8.scale.devices() == {tpu}


@pytest.mark.parametrize("format", sampled(["mxfp4", "int4-g32"]))
def test_a_quantized_model_with_adapters_and_a_cache(format):
    model, x = nn.MultiHeadDotProductAttention(2, decode=True), jnp.ones((1, 4, 64), jnp.bfloat16)
    qmodel, variables = jaxq.quantize_model(model, cache=format), model.init(jax.random.key(0), x)

    def run(variables, a):
        w = jaxq.quantize(a @ a.T, format)
        adapted = jaxq.with_qarrays(lambda w, a: (x @ (w + a @ a.T)).sum())
        step = qmodel.apply(jaxq.quantize_tree(variables, format), x[:, :1], mutable="cache")
        keys = jaxq.quantize_cache(x, format, sample=x)
        return step, keys, jax.grad(adapted, 1)(w, a), jaxq.quantize(a @ a.T, like=w)

    assert not outside_the_table(tpu_module(run, variables, normal(64, 2)))


def test_no_function_is_left_out():
    source = inspect.getsource(inspect.getmodule(model_on))
    functions = {name for name in jaxq.__all__ if inspect.isroutine(getattr(jaxq, name))}
    # Apart from the trials below, and from what `with_qarrays` and `rearrange` compile.
    compile_nothing = {"autotune", "export_model", "load_rules", "save_rules"}
    assert {name for name in functions if f"jaxq.{name}(" not in source} == compile_nothing


@pytest.mark.parametrize("format", sampled(["mxfp4", "nvfp4", "int4-g32", "mxfp8", "nf4"], 5))
def test_an_export(format):
    model, params, x = model_on(None)
    run = jax.jit(jaxq.with_qarrays(model, activations="mxfp8"))
    exported = jax.export.export(run, platforms=["tpu"])(jaxq.quantize_tree(params, format), x)
    assert not outside_the_table(tpu_module(exported.call, jaxq.quantize_tree(params, format), x))


@pytest.mark.thorough
def test_all_that_the_doctor_and_autotune_run():
    names = set()
    for _, problem, x, w, _ in doctor.exact_products("tpu", jnp.bfloat16):
        with tracing_for("TPU v5 lite"):
            for kernel in trials.eligible(problem):
                text = tpu_module(functools.partial(kernel.solve, problem), x, w)
                assert outside_the_table(text) <= {"tpu_custom_call"}
                names.add(kernel.name)
    assert names == {"narrow_dot", "integer_conv", "fused_matmul", "by_channel", "portable"}
    with all_lowered_for_a_tpu():
        assert doctor.check_mx("xla", "mxfp4", (8, 64), 1, jnp.float32).wrong == 0
        assert doctor.check_division("int4-g32").wrong == 0
        assert trials.run_trials(problem._replace(platform="cpu"), []).dense_ms


def test_pallas_is_refused_on_a_mesh():
    _, params, x = model_on(AxisType.Auto)
    q = jaxq.quantize(params["up"]["kernel"], "mxfp4", axis=0)
    for fn, args in [(jaxq.matmul, (x, q)), (jaxq.dequantize, (q,))]:
        with pytest.raises(ValueError, match="make every mesh axis manual in shard_map"):
            tpu_module(functools.partial(fn, implementation="pallas"), *args)


@pytest.mark.usefixtures("tpu_forms")
@pytest.mark.parametrize("kind", sampled([AxisType.Auto, AxisType.Explicit]), ids=str)
@pytest.mark.parametrize(
    ("format", "activations", "hidden"),
    sampled(
        [
            ("int4-g128", None, 256),  # a group spans two shards
            ("int8", None, 256),
            ("nvfp4", None, 256),
            ("uint4-g128-asym", None, 448),  # the last group is short too
            ("lut4-g32", None, 160),
            ("int3-g16", None, 256),
            ("int8", "int8", 256),
            ("fp8-g128x128", "fp8-g128", 512),
            ("mxfp4-h32", "mxfp8", 256),
            ("int4-g32", "int8", 256),
        ],
        every=6,
    ),
)
def test_tensor_parallelism_gathers_no_weight(kind, format, activations, hidden):
    model, params, x = model_on(kind, hidden, jnp.float32)
    q, run = jaxq.quantize_tree(params, format), jaxq.with_qarrays(model, activations=activations)
    assert kernels_of(run, q, x) <= {"portable", "narrow_dot"}
    moved = {(op, kind.partition("[")[2]) for op, kind in collectives(run, q, x)}
    scales = {("all-gather", "4,64]")} if hidden == 448 else set()
    peaks = {("all-reduce", "16,1]")}
    assert moved - peaks - scales == {("all-reduce", "16,64]")}
    alone = jaxq.with_qarrays(mlp, activations=activations)(*jax.device_get((q, x)))
    assert_close(jax.jit(run)(q, x), alone, 1e-3)
