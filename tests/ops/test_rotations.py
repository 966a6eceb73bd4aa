"""Rotated formats, against Sylvester's matrix as SciPy makes it."""

import functools
import json
import pathlib
import shutil

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from checkpoint_support import CONTAINERS, DATA, assert_refused, run, save_model
from jax.sharding import AxisType, NamedSharding
from support import (
    assert_close,
    assert_same_bits,
    assert_stays_packed,
    floats,
    kernels_of,
    normal,
    sampled,
    sqnr_db,
    temporary_bytes,
)

import jaxq
from jaxq import Format, Rule, quantize, with_qarrays
from jaxq._numerics import slabs

pytestmark = pytest.mark.unoptimized


def turned(x, size, axis=-1):
    x = np.moveaxis(floats(x).astype(np.float64), axis, -1)
    runs = x.reshape(*x.shape[:-1], -1, size) @ scipy.linalg.hadamard(size) / np.sqrt(size)
    return np.moveaxis(runs.reshape(x.shape), -1, axis).astype(np.float32)


def stored(q, axis):
    """Its parts, read as an array with no rotation."""
    format = str(q.format).rpartition("-h")[0]
    parts = {"zero_point": q.zero_point, "tensor_scale": q.tensor_scale}
    return jaxq.QArray.from_parts(q.values, q.scale, format, axis=axis, **parts)


def with_outliers(*shape):
    return normal(*shape) * np.where(np.arange(shape[-1]) % 32 == 3, 20, 1).astype("f4")


def test_the_format_string():
    assert Format.parse(" MXFP4-H32") == Format(
        "fp4", block=(32, 1), scale_dtype="e8m0", rotation=32
    )
    for text in ("mxfp4-h32", "int4-g128-asym-bf16-h64", "nvfp4-h16", "int8-h256"):
        assert str(Format.parse(text)) == text
    for text in ("int4-h24", "int4-h1", "int4-h512"):
        with pytest.raises(ValueError, match="power of two from 2 to 256"):
            Format.parse(text)
    for text in ("int4-h32-g32", "int4-h0", "h32", "int4-h32-h32"):
        with pytest.raises(ValueError, match="unknown format"):
            Format.parse(text)


@pytest.mark.parametrize("size", sampled([32, 2, 64, 16, 4, 256, 8, 128], 5))
def test_it_stores_the_rotated_array_and_dequantizes_to_the_original(size):
    x = normal(3, 256, 5)
    q = quantize(x, f"int8-g32-h{size}", axis=1)
    assert sqnr_db(turned(x, size, 1), stored(q, 1)) > 40
    assert_close(floats(q), turned(stored(q, 1), size, 1), 1e-6)
    again = jaxq.QArray.from_parts(q.values, q.scale, q.format, axis=1)
    assert_same_bits(again, q)


@pytest.mark.parametrize(
    "format", sampled(["int4-g32-h32", "mxfp4-h64", "nvfp4-h16", "uint3-asym-h8"], 4)
)
@pytest.mark.parametrize("dtype", sampled(["bfloat16", "float32", "float16"], 3))
@pytest.mark.optimized
def test_the_bits_are_the_same_under_jit_and_in_an_export(format, dtype):
    def there_and_back(x):
        return (q := quantize(x, format)), jaxq.dequantize(q)

    x = normal(64, 128).astype(dtype)
    q, y = there_and_back(x)
    assert y.dtype == x.dtype
    assert_same_bits(jax.jit(there_and_back)(x), (q, y))
    exported = jax.export.export(jax.jit(jaxq.dequantize))(q)
    assert "stablehlo.while" not in exported.mlir_module()
    assert_same_bits(jax.export.deserialize(exported.serialize()).call(q), y)


@pytest.mark.parametrize(
    ("format", "shape", "dtype", "axis"),
    sampled(
        [
            ("int4-g32-h64", (16384, 32768), "bfloat16", 0),
            ("mxfp4-h32", (16384, 16384), "float32", -1),
            ("nvfp4-h16", (8, 8192, 8192), "bfloat16", 1),
            ("int8-tensor-h64", (16384, 16384), "float32", 0),
            ("lut4", (16384, 16384), "float32", -1),
            ("lut4-g32-h32", (8, 8192, 8192), "bfloat16", 1),
        ],
        6,
    ),
)
@pytest.mark.optimized
def test_a_large_weight_needs_about_the_memory_of_plain_groups(format, shape, dtype, axis):
    def needed(format):
        x = jax.ShapeDtypeStruct(shape, dtype)
        return temporary_bytes(lambda x: quantize(x, format, axis=axis), x)

    assert needed(format) < 4 * needed("int4-g32")


def use_small_slabs(monkeypatch):
    monkeypatch.setattr(slabs, "_LARGE", 256)
    monkeypatch.setattr(slabs, "_SMALLEST", 256)


@pytest.mark.parametrize(
    ("format", "shape", "options"),
    sampled(
        [
            ("nvfp4-h16", (3, 64, 37), {"axis": 1}),
            ("uint4-tensor-asym-h16", (37, 64), {}),
            ("int3-g32-h16", (4144,), {}),
            ("int4-h16", (64, 37), {"axis": 0, "scaling": "mse"}),
            ("int4-g32-h32", (37, 64), {"scale": np.full((37, 2), 0.5)}),
            ("int4-g64-h8", (200, 6, 32), {"axis": (0, 1)}),
            ("lut2-g16", (2, 37, 32), {}),
            ("lut3-g16-h16", (37, 16, 32), {"scaling": "mse"}),
            ("lut2-tensor", (37, 64), {}),
            ("int8-g16x16-h32", (300, 64), {}),
            ("mxfp4-h32", (37, 64), {"rounding": "stochastic"}),
        ],
        11,
    ),
)
@pytest.mark.optimized
def test_slabs_give_the_same_bits(monkeypatch, format, shape, options):
    def run(x):
        key = jax.random.key(0) if "rounding" in options else None
        return quantize(x, format, key=key, **options)

    x = with_outliers(*shape).astype("bfloat16")
    if "tensor" not in format:
        x.flat[5], x.flat[-3] = np.nan, np.inf
    whole = run(x)
    use_small_slabs(monkeypatch)
    assert "dynamic_update_slice" in str(jax.make_jaxpr(run)(x))
    assert_same_bits(run(x), whole)


@pytest.mark.thorough
@pytest.mark.parametrize("format", ["nvfp4-h16", "lut2"])
@pytest.mark.optimized
def test_slabs_under_transformations(monkeypatch, format):
    mesh = jax.make_mesh((2,), ("m",), (AxisType.Auto,), devices=jax.devices("cpu")[:2])
    x = normal(2, 37, 64)

    def results():
        def rounded(x):
            return jaxq.fake_quantize(x, format)

        return (
            jax.vmap(rounded)(x),
            jax.grad(lambda x: (rounded(x) ** 2).sum())(x),
            jax.jit(jax.shard_map(rounded, mesh=mesh, in_specs=jax.P("m"), out_specs=jax.P("m")))(
                x
            ),
            jax.export.export(jax.jit(rounded))(x).call(x),
        )

    whole = results()
    use_small_slabs(monkeypatch)
    assert_same_bits(results(), whole)


def test_activations_of_ordinary_size_make_no_loop():
    x = jax.ShapeDtypeStruct((4096, 8192), "bfloat16")
    assert "while" not in jax.jit(lambda x: quantize(x, "mxfp4-h32")).lower(x).as_text()


def test_it_spreads_outliers():
    x = with_outliers(8, 128)
    assert sqnr_db(x, quantize(x, "int4-g32-h32")) > sqnr_db(x, quantize(x, "int4-g32")) + 4


def test_edge_cases():
    x = np.zeros((3, 64), np.float16)
    x[1, 40], x[2] = np.inf, 65504 * np.sign(normal(64))
    y = floats(quantize(x, "int4-g16-h32"))
    assert not y[0].any() and not y[1, :32].any() and np.isnan(y[1, 32:]).all()
    assert np.abs(y[2]).max() == 65504
    with pytest.raises(ValueError, match=r"'kernel'.*-h32 needs.*are 48; use a smaller"):
        jaxq.quantize_tree({"kernel": normal(48, 32)}, "int4-h32")
    with pytest.raises(ValueError, match="cut within the runs of 32"):
        jaxq.dequantize(
            jax.tree.map(
                lambda leaf: leaf[:, : leaf.shape[1] // 4], quantize(normal(2, 64), "int8-g8-h32")
            )
        )


@pytest.mark.parametrize("implementation", sampled([None, "xla", "pallas"], 3))
def test_a_product_rotates_its_input_and_keeps_its_kernel(implementation):
    x, w = normal(4, 128), normal(128, 128, seed=1)
    q, multiply = (
        quantize(w, "mxfp4-h32", axis=0),
        functools.partial(jaxq.matmul, implementation=implementation),
    )
    assert_close(multiply(x, q), x @ floats(q))
    assert kernels_of(multiply, x, q) == kernels_of(multiply, x, quantize(w, "mxfp4", axis=0))
    assert_stays_packed(jaxq.matmul, x, q)


def test_products_along_every_axis():
    q, x = quantize(normal(2, 64, 32), "int4-g32-h32", axis=1), normal(2, 3, 64)
    w = floats(q)
    assert_close(x @ q, x @ w)
    assert_close(q @ normal(32, 5), w @ normal(32, 5))
    assert_close(q.transpose(1, 0, 2) @ normal(64, 32, 2), w.transpose(1, 0, 2) @ normal(64, 32, 2))
    assert_close(normal(4, 2, 3, 64) @ q, normal(4, 2, 3, 64) @ w)


@pytest.mark.parametrize("format", sampled(["int8-h16", "int8-h32", "int8"], 3))
def test_a_quantized_input_has_a_rotation_of_its_own(format):
    a = quantize(normal(3, 64), format)
    for q in (quantize(normal(2, 64, 32), each, axis=1) for each in ("int4-g32-h32", "int8")):
        assert_close(a @ q, floats(a) @ floats(q))


class Model(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        embed = nn.Embed(40, 32)
        x = nn.MultiHeadDotProductAttention(2)(nn.Conv(32, 3)(embed(tokens)))
        x, _ = nn.scan(
            lambda layer, x, _: (jnp.tanh(layer(x)), None),
            variable_axes={"params": 0},
            split_rngs={"params": True},
            length=2,
        )(nn.Dense(32), x, None)
        return embed.attend(x)


def test_a_model_stays_packed():
    tokens = np.arange(12).reshape(2, 6)
    shapes = jax.eval_shape(Model().init, jax.random.key(0), tokens)
    params = jax.tree.map(lambda x: normal(*x.shape, seed=x.size) / 6, shapes)
    q = jaxq.quantize_tree(
        params, Rule("*", "int4-g16-h16"), trace=lambda p: Model().apply(p, tokens)
    )
    assert_close(
        jax.jit(with_qarrays(Model().apply))(q, tokens),
        jax.jit(Model().apply)(jaxq.dequantize(q), tokens),
    )
    report = jaxq.report(q, params, trace=lambda p: Model().apply(p, tokens))
    assert not any(row.fallbacks for row in report.rows)


def linear(params, x):
    return x @ params["kernel"]


@pytest.mark.parametrize("format", sampled(["mxfp4", "int8"]))
def test_activations_are_rounded_after_their_rotation(format):
    x, q = with_outliers(8, 64), {"kernel": quantize(normal(64, 8), f"{format}-h16", axis=0)}
    scaling = "even" if format == "mxfp4" else None
    expected = floats(quantize(turned(x, 16), format, scaling=scaling)) @ floats(
        stored(q["kernel"], 0)
    )
    model = jax.jit(with_qarrays(linear, activations=format))
    assert_close(model(q, x), expected, 1e-4)
    assert_close(
        jax.jit(jax.grad(lambda x: model(q, x).sum()))(x),
        np.ones((8, 8), "f4") @ floats(q["kernel"]).T,
    )
    with pytest.raises(ValueError, match=f"the activations '{format}'"):
        with_qarrays(linear, activations=f"{format}-h16")


@pytest.mark.thorough
def test_static_scales_need_the_rotated_ranges():
    x, params = with_outliers(8, 64), {"kernel": normal(64, 8)}
    q = jaxq.quantize_tree(params, "int8-h16")

    def static(tree):
        calibration = jaxq.calibrate(linear, tree, [x], progress=False)
        return with_qarrays(linear, activations="int8", calibration=calibration)(q, x)

    expected = floats(quantize(turned(x, 16), "int8-tensor")) @ floats(stored(q["kernel"], 0))
    assert_close(static(q), expected, 1e-4)
    with pytest.raises(ValueError, match="calibrate the quantized tree"):
        static(params)


@pytest.mark.thorough
def test_gptq_fits_the_rotated_problem():
    x, w = with_outliers(256, 64) @ (np.eye(64) + normal(64, 64) / 8).astype("f4"), normal(64, 32)

    def error(w, x, format, **options):
        if options:
            options["calibration"] = jaxq.calibrate(linear, {"kernel": w}, [x], progress=False)
        return np.linalg.norm(
            x @ (w - floats(jaxq.quantize_tree({"kernel": w}, format, **options)["kernel"]))
        )

    ours = error(w, x, "int3-g32-h32", method="gptq")
    assert ours == pytest.approx(
        error(turned(w, 32, 0), turned(x, 32), "int3-g32", method="gptq"), 0.02
    )
    assert ours < 0.5 * error(w, x, "int3-g32-h32")


def test_training_masks_the_rotated_values_that_clip():
    w, dy = normal(64, 8), normal(64, 8, seed=1)

    def gradient(w, dy, format):
        def loss(w):
            return (jaxq.fake_quantize_tree({"kernel": w}, format)["kernel"] * dy).sum()

        return jax.jit(jax.grad(loss))(w)

    plain = gradient(turned(w, 32, 0), turned(dy, 32, 0), "mxfp4")
    assert not plain.all()
    assert_close(gradient(w, dy, "mxfp4-h32"), turned(plain, 32, 0))


@pytest.mark.thorough
def test_plan_shrinks_a_rotation_that_does_not_fit():
    params = {name: {"kernel": normal(n, 8)} for name, n in {"a": 64, "b": 48, "c": 33}.items()}
    formats = [str(rule.format) for rule in jaxq.plan(params, 8, ["int4-h64"])]
    assert formats == ["int4-h64", "int4-h16", "int4"]


def test_rearranging_moves_whole_runs():
    def convert(a, b):
        return jnp.stack([a, b])[:, ::-1, 32:].mT.reshape(2, 3, 32, 8).astype("bfloat16")

    a, b = quantize(normal(8, 128), "int4-g32-h32"), quantize(normal(8, 128, seed=1), "int8-h32")
    result = jaxq.rearrange(convert)(a, b)
    assert str(result.format) == "int8-g32-h32"
    assert_same_bits(jaxq.dequantize(result), convert(*jaxq.dequantize((a, b))))
    for cut in (lambda: a[:, 16:], lambda: a[:, ::-1], lambda: a.reshape(8, 8, 16)):
        with pytest.raises(ValueError, match="move whole runs"):
            cut()
    with pytest.raises(ValueError, match="different rotations"):
        jaxq.rearrange(jnp.stack)([a, quantize(normal(8, 128), "int4-g32")])


@pytest.mark.parametrize("kind", sampled([AxisType.Explicit, AxisType.Auto]), ids=str)
def test_on_a_mesh_no_weight_moves(kind):
    mesh = jax.make_mesh((2,), ("m",), (kind,), devices=jax.devices("cpu")[:2])
    w, x = normal(128, 16), normal(4, 128)
    q = quantize(jax.device_put(w, NamedSharding(mesh, jax.P("m"))), "int4-g32-h32", axis=0)
    assert_same_bits(q, quantize(w, "int4-g32-h32", axis=0))
    assert all(leaf.sharding.spec[0] == "m" for leaf in jax.tree.leaves(q))
    out = NamedSharding(mesh, jax.P()) if kind == AxisType.Explicit else None
    model = jax.jit(with_qarrays(lambda w, x: jnp.matmul(x, w, out_sharding=out)))
    x = jax.device_put(x, NamedSharding(mesh, jax.P(None, "m")))
    assert_close(np.asarray(model(q, x)), floats(x) @ floats(q))
    assert "all-gather" not in model.lower(q, x).compile().as_text()


def test_a_reports_estimate_samples_whole_runs():
    from jaxq._report.build import decibels, estimate_powers

    x = normal(2, 1 << 16)
    q = quantize(x, "int4-g16-h64")
    assert decibels(estimate_powers(q, x)) == pytest.approx(sqnr_db(x, q), abs=0.5)


@pytest.mark.parametrize("to", CONTAINERS)
def test_files_are_version_3(tmp_path, to):
    tree = jaxq.load(DATA / "version3.safetensors")
    values = np.arange(16, dtype="f4").reshape(8, 2) - 8
    assert_close(floats(tree["rotated"]), turned(values * [0.5, 3], 4, 0))
    jaxq.save(path := tmp_path / "model", tree, to=to)
    assert_same_bits(jaxq.load(path), tree)
    written = (path / "_METADATA" if to == "orbax" else path).read_bytes().replace(b" ", b"")
    assert b'version":"3"' in written


Q, K, DOWN = (f"model.layers.0.{m}_proj.weight" for m in ("a.q", "a.k", "mlp.down"))


@pytest.fixture
def base(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tensors = {name: normal(32, 64, seed=i) for i, name in enumerate([Q, K, DOWN])}
    save_model("base", tensors | {"model.embed_tokens.weight": normal(8, 64)}, model_type="llama")


def test_compressed_tensors_holds_them_as_transforms(base):
    tree = jaxq.quantize_tree(jaxq.load("base"), [Rule(DOWN, "int4-g32-h16"), "int8-h32"])
    with pytest.raises(ValueError, match=r"transformers ignores transforms.*engine='vllm'"):
        jaxq.save("out", tree, to="compressed-tensors", base="base")
    jaxq.save("out", tree, to="compressed-tensors", base="base", engine="vllm")
    assert_same_bits(jaxq.load("out"), tree)
    export = "base other --to compressed-tensors --engine vllm --format int8"
    assert_refused(f"convert {export} --rule *q_proj*=int8-h32", "give them the same rule")
    assert run(f"convert {export.replace('int8', 'nvfp4-h16')}").exit_code == 0
    assert (shared := jaxq.load("other"))[Q].tensor_scale == shared[K].tensor_scale


@pytest.fixture
def theirs(tmp_path):
    return pathlib.Path(shutil.copytree(DATA / "ct-hadamard", tmp_path / "model"))


def test_the_librarys_own_rotations_are_read(theirs):
    tree, expected = jaxq.load(theirs), np.load(theirs / "expected.npz")
    assert {name: str(x.format) for name, x in tree.items()} == dict.fromkeys(
        expected, "int4-g32-h32"
    )
    assert_close(jaxq.dequantize(tree), dict(expected))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"type": "random-hadamard"}, "in transform_config.*random-hadamard"),
        ({"randomize": True}, "randomize"),
        ({"head_dim": 128}, "does not divide"),
        ({"head_dim": "32"}, "power of two"),
        ({"apply": [{"targets": "Linear", "location": "output"}]}, "output"),
        ({"apply": [{"targets": "Linear", "location": "input"}] * 2}, "rotated twice"),
        ({"apply": 3}, "needs config_groups"),
    ],
)
def test_other_transforms_are_refused(theirs, change, message):
    config = json.loads((theirs / "config.json").read_bytes())
    config["quantization_config"]["transform_config"]["config_groups"]["v"] |= change
    (theirs / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=message):
        jaxq.load(theirs)
