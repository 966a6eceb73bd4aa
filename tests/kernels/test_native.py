"""The native kernels as a user meets them. Their arithmetic is in test_native_handler.py."""

import concurrent.futures
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import (
    VARIED,
    assert_close,
    assert_same_bits,
    floats,
    kernels_of,
    kernels_solving,
    needs_native,
    normal,
    sampled,
    temporary_bytes,
)

import jaxq
from jaxq._kernels import native

pytestmark = [needs_native, pytest.mark.unoptimized]
on_native = functools.partial(jaxq.matmul, implementation="native")
xla = functools.partial(jaxq.matmul, implementation="xla")


@pytest.mark.parametrize("format", sampled(VARIED, 8))
def test_either_axis_and_either_side(format):
    x, w = normal(3, 150), normal(150, 150, seed=1)
    qs = [jaxq.quantize(w, format, axis=axis) for axis in (0, 1)]
    results = jax.jit(lambda x, qs: [(on_native(x, q), on_native(q, x.T)) for q in qs])(x, qs)
    assert_close(results, [(x @ floats(q), floats(q) @ x.T) for q in qs])


@pytest.mark.parametrize("dtype", sampled(["bfloat16", "float16"]))
@pytest.mark.optimized
def test_16_bit_activations_are_exact_and_the_sum_is_rounded_once(dtype):
    x = normal(2, 256).astype(dtype)
    q = jaxq.quantize(normal(256, 70, seed=1).astype(dtype), "mxfp4", axis=0)
    y, expected = on_native(x, q), floats(x).astype(np.float64) @ floats(q)
    assert y.dtype == dtype
    np.testing.assert_allclose(floats(y), expected, rtol=float(jnp.finfo(dtype).eps) / 2, atol=1e-4)


@pytest.mark.parametrize(
    ("activations", "format"),
    sampled(
        [
            ("uint8-asym", "uint4-g64-asym"),
            ("int8-g32", "int4-g32-f16"),
            ("int8", "int8"),
            ("int8-tensor", "int3-g16"),
            ("int4-g64", "uint8-g32x4"),
        ],
        5,
    ),
)
def test_integer_activations_give_the_xla_result(activations, format):
    x, w = jaxq.quantize(normal(5, 200), activations), normal(200, 70, seed=1)
    q, rows_first = jaxq.quantize(w, format, axis=0), jaxq.quantize(w.T, format)
    assert kernels_of(jaxq.matmul, x, q) == {"native_integer"}
    assert kernels_of(jaxq.matmul, rows_first, x.T) == {"native_integer"}
    assert_close(on_native(x, q), xla(x, q), 1e-6)
    assert_close(on_native(rows_first, x.T), xla(rows_first, x.T), 1e-6)


@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.parametrize(
    ("activations", "format"),
    sampled([("int8-g32", "mxfp4"), ("uint8-asym", "mxfp4"), ("int8", "nvfp4")]),
)
def test_fp4_meets_integers_in_integer_dots(activations, format, rows):
    x, w = normal(rows, 200), normal(200, 130, seed=1)
    x[0, :64], w[:64, :2] = -9, [6, -6]  # the largest sums
    x = jaxq.quantize(x, activations)
    for q in jaxq.quantize(w, format, axis=0), jaxq.quantize(w.T, format).T:
        assert kernels_of(jaxq.matmul, x, q) == {"native_integer"}
        assert_close(x @ q, (floats(x).astype(np.float64) @ floats(q)).astype("f4"), 1e-6)


@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.parametrize("step", [1 / 128, 0])
def test_a_table_meets_integers_exactly_if_it_is_bytes_times_a_step(step, rows):
    table = np.rint(np.linspace(-1, 1, 16) ** 3 * 119 + np.linspace(-8, 8, 16))
    table = np.float32(table * (step or 1 + normal(16) / 999))
    entries = table[np.random.default_rng(0).integers(0, 16, (256, 70))]
    q = jaxq.QArray.from_parts(entries, np.ones((1, 70), "f4"), "lut4", axis=0, table=table)
    values = np.random.default_rng(1).integers(-128, 128, (rows, 256))
    x = jaxq.QArray.from_parts(values, np.ones((rows, 1), "f4"), "int8")
    assert kernels_of(jaxq.matmul, x, q) == {"native_integer"}
    assert_close(x @ q, np.float32(values @ np.float64(floats(q))), 0 if step else 1e-6)


@pytest.mark.parametrize("activations", [None, "int8-g32"])
def test_short_blocks_within_heads_stay_packed(activations):
    x, q = normal(2, 3, 80), jaxq.quantize(normal(3, 80, 512, seed=1), "int4-g32", axis=(0, 1))
    run = jaxq.with_qarrays(jnp.tensordot, activations=activations)
    rounded = floats(jaxq.quantize(x, activations, axis=(1, 2))) if activations else x
    assert_close(jax.jit(run)(x, q), np.tensordot(rounded, floats(q)))
    assert kernels_of(run, x, q) == {"native_integer" if activations else "native"}
    assert temporary_bytes(run, x, q) < q.size


def test_experts_with_an_act_order_of_their_own_stay_packed():
    def expert(seed):
        groups = np.random.default_rng(seed).permutation(64) // 32
        codes = np.rint(normal(64, 512, seed=seed)).astype("int8")
        scale = abs(normal(2, 512, seed=seed))
        return jaxq.QArray.from_parts(codes, scale, "int4-g32", axis=0, group_index=groups)

    q, x = jaxq.rearrange(jnp.stack)([*map(expert, range(3))]), normal(5, 64)
    sizes = np.int32([2, 0, 3])

    def both_passes(fn):
        return jax.value_and_grad(lambda x, w: jnp.sin(fn(x, w, sizes) / 9).sum())

    run = both_passes(jaxq.with_qarrays(lax.ragged_dot))
    assert_close(jax.jit(run)(x, q), both_passes(lax.ragged_dot)(x, floats(q)), 1e-4)
    assert temporary_bytes(run, x, q) < 2 * q.size


@pytest.mark.parametrize("size", [1, 1e37])
@pytest.mark.parametrize(
    "format",
    sampled(
        [
            "int4-g32-bf16",
            "nvfp4",
            "int8",
            "uint4-g32-asym",
            "nf4-g64",
            "fp8",
            "int3-g32",
            "mxfp6",
            "int5-g32",
            "uint7-asym",
        ]
    ),
)
def test_a_float32_row_meets_the_bits_of_a_bfloat16_weight(format, size):
    w, rows = (size * normal(64, 1024)).astype("bfloat16"), np.eye(64, dtype="f4")[:, None]
    for q in jaxq.quantize(w, format, axis=0), jaxq.quantize(w.T, format).T:
        each = jax.jit(lambda q: lax.map(lambda x: on_native(x, q)[0], rows))(q)
        np.testing.assert_array_equal(each, floats(q))


@pytest.mark.optimized
@pytest.mark.parametrize(
    ("format", "dtype"),
    sampled([("int8-g32", "float32"), ("int8", "float32"), ("int8-g64", "bfloat16")]),
)
def test_activations_that_the_kernel_quantizes_have_the_bits_of_quantize(format, dtype):
    sizes = np.float32([[1], [0], [1e-39], [3e-38], [1e-36], [1e37], [1], [1], [1]])
    x = sizes * normal(9, 200)
    x[6, 3], x[7, 199], x[8] = np.nan, np.inf, np.arange(200) % 32 - 127.5 + 112 * (x[8] > 0)
    x[8, ::32] = 127  # the rest are ties
    x, eye = x.astype(dtype), np.eye(200, dtype=np.int8)
    q = jaxq.QArray.from_parts(eye, np.ones((1, 200), "f4"), "int8", axis=0)
    fused = jaxq.with_qarrays(jnp.matmul, activations=format)
    assert "s8[1,9,200]" not in jax.jit(fused).lower(x, q).compile().as_text()
    np.testing.assert_array_equal(fused(x, q), jaxq.quantize(x, format) @ q)


@pytest.mark.optimized
def test_the_kernel_quantizes_activations_as_they_were_rounded_to_bfloat16():
    """XLA would compute their product in float32, and skip the rounding."""
    x, eye = normal(9, 200).astype("bfloat16"), np.eye(200, dtype=np.int8)
    q = jaxq.QArray.from_parts(eye, np.ones((1, 200), "f4"), "int8", axis=0)
    fused = jaxq.with_qarrays(lambda x, w: (x * x) @ w.astype(x.dtype), activations="int8-g64")
    expected = floats(jaxq.quantize(x * x, "int8-g64"))
    np.testing.assert_array_equal(floats(jax.jit(fused)(x, q)), expected)


def test_it_is_the_default_on_one_cpu_and_for_each_shard():
    x, q = normal(8, 64), jaxq.quantize(normal(64, 16), "int4-g32", axis=0)
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], "m")
    columns = jax.NamedSharding(mesh, jax.P(None, "m"))
    per_shard = jax.shard_map(
        jaxq.matmul, mesh=mesh, in_specs=(jax.P(), columns.spec), out_specs=columns.spec
    )
    backward = jax.grad(lambda x, q: jnp.sin(x @ q).sum())
    assert all(kernels_of(fn, x, q) == {"native"} for fn in (jaxq.matmul, per_shard, backward))
    assert_close(jax.jit(per_shard)(x, q), x @ floats(q))
    with kernels_solving() as solved:
        jax.jit(jaxq.matmul, in_shardings=(None, columns)).lower(x, q).compile()
    assert ("native", (q.shape[0], q.shape[1] // 2)) in solved
    assert_close(on_native(x, jax.device_put(q, columns)), x @ floats(q))


def test_exports_and_xla_do_not_contain_it():
    x, q = normal(8, 64), jaxq.quantize(normal(64, 16), "int4-g32", axis=0)
    assert native.TARGET in jax.jit(jaxq.matmul).lower(x, q).as_text()
    assert native.TARGET not in jax.jit(xla).lower(x, q).as_text()
    assert native.TARGET not in jax.export.export(jax.jit(jaxq.matmul))(x, q).mlir_module()
    with pytest.raises(ValueError, match=r"jax\.export must stay portable"):
        jax.export.export(jax.jit(on_native))(x, q)


def test_what_it_refuses():
    x, q = normal(8, 64), jaxq.quantize(normal(64, 16), "int4-g32", axis=0)
    with pytest.raises(ValueError, match="runs on cpu, not on cuda"):
        kernels_of(on_native, x, q, platform="cuda")
    with jax.enable_x64(), pytest.raises(ValueError, match="float64"):
        on_native(x.astype(np.float64), q)
    with pytest.raises(ValueError, match="only products"):
        jaxq.quantize(x, "mxfp4", implementation="native")


@pytest.mark.parametrize(("content", "reason"), [(None, "built without"), (b"?", "does not load")])
def test_without_the_library(content, reason, tmp_path, monkeypatch):
    monkeypatch.setattr(native, "_PATH", tmp_path / "library.so")
    monkeypatch.setattr(native, "library", native.library.__wrapped__)
    if content:
        native._PATH.write_bytes(content)
    x, q = normal(8, 64), jaxq.quantize(normal(64, 11), "int4-g32", axis=0)
    assert kernels_of(lambda x, q: x @ q, x, q) == {"cpu_tiled"}
    with pytest.raises(ValueError, match=rf"{reason}.*install a C\+\+17 compiler"):
        on_native(x, q)


def layers(x, w, step=jnp.matmul):
    return lax.scan(lambda x, w: (jnp.tanh(step(x, w) / 9), None), x, w)[0]


def as_halves(w):
    return w.reshape(2, -1, *w.shape[1:])


STACK_USES = {
    "scan": lambda x, w, i: layers(x, w),
    "index": lambda x, w, i: x @ w[2] + x @ w[i[0]],
    "gather": lambda x, w, i: jnp.einsum("tk,tkn->tn", x, w[i]),
    "transposed": lambda x, w, i: layers(x, w, lambda x, w: x @ w.T),
    "backward": lambda x, w, i: jax.grad(lambda x: layers(x, w).sum())(x),
    "unstack": lambda x, w, i: sum(x @ each for each in jnp.unstack(w)),
    "vmap": lambda x, w, i: jax.vmap(lambda x, i: x @ w[i])(x, i),
    "remat": lambda x, w, i: layers(x, w, jax.checkpoint(jnp.matmul)),
    "nested": lambda x, w, i: lax.scan(lambda x, w: (layers(x, w), None), x, as_halves(w))[0],
    "layer's expert": lambda x, w, i: layers(x, as_halves(w), lambda x, w: x @ w[i[1]]),
    "loop": lambda x, w, i: lax.fori_loop(0, i[0], lambda j, x: jnp.tanh(x @ w[j] / 9), x),
}


@pytest.mark.parametrize(
    ("format", "activations"),
    sampled([("int4-g32-asym", None), ("int8", "int8"), ("nvfp4", None)], 3),
)
@pytest.mark.parametrize("use", STACK_USES)
def test_a_piece_of_a_stack_is_read_in_place(use, format, activations):
    x, i = normal(2, 512), np.int32([3, 1])
    q = jaxq.quantize(normal(4, 512, 512, seed=1), format, axis=1)

    def compiled(implementation):
        options = {"activations": activations, "implementation": implementation}
        return jax.jit(jaxq.with_qarrays(STACK_USES[use], **options)).lower(x, q, i).compile()

    fast, plain = compiled("native"), compiled("xla")
    assert_close(fast(x, q, i), plain(x, q, i), 2e-2 if activations else 2e-5)
    least, most = (run.memory_analysis().temp_size_in_bytes for run in (fast, plain))
    assert least < 512 * 512 / 2 < most


@pytest.mark.parametrize("mode", ["fill", "clip"])
def test_an_index_out_of_range_does_what_jax_does(mode):
    def experts(x, w, i):
        return jnp.einsum("tk,tkn->tn", x, w.at[i].get(mode=mode)), x @ w[i[0]]

    x, i = normal(3, 64), np.int32([9, -1, -9])
    q = jaxq.quantize(normal(4, 64, 8, seed=1), "mxfp4", axis=1)
    assert_close(jax.jit(jaxq.with_qarrays(experts))(x, q, i), experts(x, jaxq.dequantize(q), i))


@pytest.mark.optimized
def test_concurrent_calls_give_the_same_bits():
    x, q = normal(3, 2048), jaxq.quantize(normal(2048, 1024, seed=1), "int4-g32", axis=0)
    # XLA runs independent products at once, on the same pool that each of them asks for helpers.
    run = jax.jit(lambda x, q: [(x * 2**i) @ q / 2**i for i in range(8)])
    expected = [x @ q] * 8
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        for result in pool.map(lambda _: jax.block_until_ready(run(x, q)), range(24), timeout=120):
            assert_same_bits(result, expected)


def test_quick_products_between_collectives_and_callbacks():
    """Such a run moves the rest of each device's program onto the pool that its helpers are in."""
    mesh = jax.sharding.Mesh(jax.devices("cpu"), "m")
    x, q = normal(8, 512), jaxq.quantize(normal(512, 512, seed=1) / 22, "int8", axis=0)

    def program(x, w):
        def step(_, x):
            for _ in range(6):
                x = jnp.tanh(x @ w) + 0.1
            return jax.pure_callback(np.negative, jax.typeof(x), x) + lax.pmean(x, "m") / 4

        return lax.fori_loop(0, 20, step, x)

    specs = {"in_specs": (jax.P("m"), jax.P()), "out_specs": jax.P("m"), "check_vma": False}
    run = jax.jit(jax.shard_map(program, mesh=mesh, **specs))
    assert kernels_of(run, x, q) == {"native"}
    assert_close(run(x, q), run(x, jaxq.dequantize(q)), 1e-3)
