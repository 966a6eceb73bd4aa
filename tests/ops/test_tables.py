"""Learned tables, against NumPy and an exact k-means."""

import functools
import pathlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checkpoint_support import CONTAINERS, DATA
from flax import serialization
from jax.sharding import AxisType, NamedSharding
from support import (
    assert_close,
    assert_same_bits,
    floats,
    kernels_of,
    needs_native,
    normal,
    sampled,
    spread,
    sqnr_db,
)

import jaxq
from jaxq._numerics import search, slabs
from jaxq.compat.coreai import _exact_kmeans

pytestmark = pytest.mark.unoptimized
SHAPE = 256, 512  # of several tests, since a quantizer that learns a table is slow to compile


def heavy(*shape, seed=0):
    return np.random.default_rng(seed).standard_t(4, shape).astype(np.float32)


@pytest.mark.parametrize("bits", sampled([4, 2, 1, 3, 8, 5, 6, 7], 8))
@pytest.mark.optimized
def test_each_value_is_its_nearest_entry_times_its_scale(bits):
    x = heavy(2, 70, 33)
    q = jaxq.quantize(x, f"lut{bits}-g32", axis=1)
    table, scale = np.asarray(q.table), spread(q.scale, q)
    assert table.shape == (2, 1, 1, 1 << bits) and (np.diff(table) >= 0).all()
    values = np.take_along_axis(table, np.asarray(q.indices, int)[..., None], -1)[..., 0]
    np.testing.assert_array_equal(q.values, values)
    np.testing.assert_array_equal(floats(q), values * scale)
    nearest = np.abs(table - (x / scale)[..., None]).min(-1)
    np.testing.assert_allclose(np.abs(values - x / scale), nearest, atol=1e-6)
    assert q.nbytes == 2 * (-(-70 * bits // 8) * 33 + 4 * 3 * 33 + (4 << bits))


@pytest.mark.thorough
def test_it_is_close_to_the_best_table():
    x = np.sort(heavy(*SHAPE), None)
    centroids, clusters = _exact_kmeans(x, np.ones(len(x)), 16)
    least = ((centroids[clusters] - x) ** 2).sum()
    learned = floats(jaxq.quantize(x.reshape(SHAPE), "lut4-tensor")).ravel()
    assert least < ((learned - x) ** 2).sum() < 1.05 * least


def test_gaussian_values_reach_the_lloyd_max_bound():
    x = normal(*SHAPE)
    assert sqnr_db(x, jaxq.quantize(x, "lut4-tensor")) == pytest.approx(20.22, abs=0.1)  # Max, 1960


@pytest.mark.thorough
@pytest.mark.parametrize("scaling", sampled([None, "mse"]))
def test_it_beats_fixed_tables_with_the_same_scales(scaling):
    x = heavy(128, 256)
    learned, *fixed = (
        sqnr_db(x, jaxq.quantize(x, f"{name}-g64", scaling=scaling))
        for name in ("lut4", "nf4", "int4")
    )
    assert learned > max(fixed) + 0.1


@pytest.mark.thorough
@pytest.mark.optimized
def test_the_table_does_not_depend_on_the_order_of_additions(monkeypatch):
    x, quantize = heavy(2, 70, 33), functools.partial(jaxq.quantize, format="lut4-g32", axis=1)
    table = quantize(x).table
    monkeypatch.setattr(slabs, "_LARGE", 256)
    monkeypatch.setattr(slabs, "_SMALLEST", 256)
    lowered = jax.jit(lambda x: quantize(x).table).lower(x)
    assert_same_bits(lowered.compile()(np.random.default_rng(0).permutation(x, axis=2)), table)
    assert "dynamic_update_slice" in lowered.as_text()  # so it was cut into slabs
    scatters = re.findall(r"= (\w+)\[\S+ scatter\(", lowered.as_text("hlo"))
    assert scatters and set(scatters) == {"u32"}


def test_a_full_bin_does_not_overflow():
    ones = np.ones(2 * search._CHUNK + 1, np.float32)
    digits = np.asarray(jax.jit(search._histogram)(ones, ones))[:, -1]
    np.testing.assert_allclose(2.0 ** (search._DIGIT * np.arange(-2, 2)) @ digits, ones.size)


@pytest.mark.thorough
def test_light_blocks_get_the_entries_that_a_heavy_one_leaves():
    x = normal(128, 256)
    x[0, 0] = 1e6
    assert sqnr_db(x[1:], floats(jaxq.quantize(x, "lut4-g64"))[1:]) > 18


def test_zero_is_an_entry_unless_that_costs_accuracy():
    x = normal(*SHAPE)
    assert 0 in np.asarray(jaxq.quantize(x, "lut4-tensor").table)
    assert 0 not in np.asarray(jaxq.quantize(x + 9, "lut4-tensor").table)


def test_sixteen_entries_are_bytes_times_a_step_unless_that_costs_accuracy():
    def is_in_bytes(x):
        table = np.asarray(jaxq.quantize(x, "lut4-tensor").table)
        step = np.abs(table).max() / np.float32(127)
        return np.array_equal(np.rint(table / step) * step, table)

    x = normal(*SHAPE)
    assert is_in_bytes(x)
    x[0, 0] = 300
    assert not is_in_bytes(x)


def test_as_many_distinct_values_as_entries_are_kept():
    values, shares = np.arange(-6, 10, dtype=np.float32) ** 3, 1.5 ** np.arange(16)
    x = np.random.default_rng(0).choice(values, SHAPE, p=shares / shares.sum())
    np.testing.assert_allclose(floats(jaxq.quantize(x, "lut4-tensor")), x, rtol=1e-5)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("format", "scaling"),
    sampled([("lut3-g16-e4m3-2level", "mse"), ("lut4-g16-e8m0", "mse"), ("lut1-g16-f16", None)], 3),
)
def test_special_blocks_do_not_spoil_the_table(format, scaling):
    x = normal(8, 64)
    x[0, :16], x[1, 0], x[2, 0] = 0, np.nan, np.inf
    y = floats(jaxq.quantize(x, format, scaling=scaling))
    assert np.abs(y[0, :16]).max() < 1e-37 and np.isnan(y[1:3, :16]).all()
    assert sqnr_db(x[3:], y[3:]) > 3
    assert jaxq.quantize(x[:0], format).shape == (0, 64)


@pytest.mark.parametrize("rounding", sampled(["stochastic", "toward_zero"]))
def test_roundings(rounding):
    x, key = normal(64, 64), jax.random.key(0) if rounding == "stochastic" else None
    q = jaxq.quantize(x, "lut3-tensor", rounding=rounding, key=key)
    entries, y = floats(q.table) * q.scale.item(), floats(q)
    if rounding == "stochastic":
        inside = (x > entries[0]) & (x < entries[-1])
        assert abs(((y - x) * np.sign(x))[inside].mean()) < 0.015
        assert (y != entries[np.abs(x[..., None] - entries).argmin(-1)]).mean() > 0.1
    else:
        far = np.abs(x) > 0.5
        assert (np.abs(y)[far] <= np.abs(x)[far]).all()


@pytest.mark.thorough
def test_data_weighs_the_entries():
    w, x = normal(64, 32), normal(512, 64, seed=1)
    w[:8], x[:, :8] = w[:8] / 20, x[:, :8] * 100
    seen = jaxq.calibrate(lambda w, x: x @ w["kernel"], {"kernel": w}, [x], progress=False)
    plain = jaxq.quantize(w, "lut3-tensor", axis=0, scaling="mse")
    q = jaxq.quantize_tree({"kernel": w}, "lut3-tensor", method="gptq", calibration=seen)["kernel"]
    assert sqnr_db(w[:8], floats(q)[:8]) > sqnr_db(w[:8], floats(plain)[:8]) + 6


def test_from_parts():
    q = jaxq.quantize(heavy(2, 64, 24), "lut5-g32", axis=1)
    rebuilt = functools.partial(jaxq.QArray.from_parts, q.values, q.scale, axis=1)
    assert_same_bits(rebuilt(q.format, table=q.table[..., ::-1]), q)
    for format, table, message in [
        (q.format, None, "needs a table"),
        (q.format, q.table + 1, "cannot give the value"),
        (q.format, q.table[..., :16], r"shape \(32,\)"),
        ("nf4-g32", q.table, "has no table"),
    ]:
        with pytest.raises(ValueError, match=message):
            rebuilt(format, table=table)


MOVES = {
    "transpose": lambda a, b: a.transpose(2, 0, 1),
    "merge": lambda a, b: a.reshape(128, 24),
    "layer": lambda a, b: a[1, 5:40, ::2],
    "take": lambda a, b: a[:, np.array([3, 60, 7])],
    "join": lambda a, b: jnp.concatenate([a, b], 2),
    "stack": lambda a, b: jnp.stack([a[0], b[1]])[::-1],
    "permute": lambda a, b: a[0][np.random.default_rng(0).permutation(64)],
}


@pytest.mark.parametrize(
    ("name", "other"),
    [
        *sampled([(name, "lut4-g32") for name in MOVES], 4),
        *sampled(
            [(name, f) for f in ("int3-g16", "lut8", "mxfp4") for name in ("join", "stack")], 6
        ),
    ],
)
def test_rearranging_is_lossless(name, other):
    a, b = (
        jaxq.quantize(heavy(2, 64, 24), "lut4-g32", axis=1),
        jaxq.quantize(heavy(2, 64, 24, seed=1), other, axis=1),
    )
    move = MOVES[name]
    expected = move(floats(a), floats(b))
    np.testing.assert_array_equal(floats(jaxq.rearrange(move)(a, b)), expected)
    np.testing.assert_array_equal(
        jax.jit(jaxq.with_qarrays(lambda *q: move(*q) + 0))(a, b), expected
    )


def layer(index):
    stack = jaxq.quantize(heavy(2, 64, 24), "lut4-g32", axis=1)
    return jax.tree.map(lambda leaf: leaf[index], stack)


def test_a_piece_of_a_joined_weight_has_one_table_again():
    a, b = layer(0), layer(1)
    joined = jaxq.rearrange(lambda a, b: jnp.concatenate([a, b], 1))(a, b)
    x = normal(3, 64)
    assert_close(x @ joined, x @ floats(joined))
    assert_same_bits(joined[:, 24:], b)
    asymmetric = jaxq.quantize(normal(64, 24), "uint4-asym", axis=0)
    with pytest.raises(ValueError, match="no element type holds"):
        jaxq.rearrange(lambda *q: jnp.stack(q))(a, asymmetric)


def scanned(layers, x):
    return jax.lax.scan(lambda x, w: (jnp.tanh(x @ w / 8), None), x, layers["kernel"])[0]


@needs_native
@pytest.mark.parametrize("format", sampled(["lut4-g32", "lut2", "lut6-g16-bf16", "lut4-h32"], 4))
def test_each_layer_of_a_scan_has_its_own_table_in_the_native_kernel(format):
    layers = {"kernel": np.stack([normal(64, 64), heavy(64, 64) ** 3 / 30])}
    x = normal(4, 16, 64)
    q = {"kernel": jaxq.quantize(layers["kernel"], format, axis=1)}
    assert not np.allclose(*q["kernel"].table, atol=0.01)
    run = jaxq.with_qarrays(scanned)
    assert kernels_of(run, q, x[0, :1]) == {"native"}
    for rows in (x[0, :1], x[0]):
        assert_close(jax.jit(run)(q, rows), scanned(jaxq.dequantize(q), rows), 1e-4)


@pytest.mark.thorough
def test_fit_learns_a_table_for_each_layer_of_a_scan():
    layers, x = {"kernel": np.stack([normal(64, 64), heavy(64, 64) ** 3 / 30])}, normal(4, 16, 64)
    q = jaxq.fit(scanned, layers, "lut4-g32", x, progress=False)["kernel"]
    assert not np.allclose(*q.table, atol=0.01)
    assert all(sqnr_db(w, kept) > 15 for w, kept in zip(layers["kernel"], floats(q), strict=True))


def test_the_other_ways_to_multiply():
    q, x = layer(0), normal(1, 64)
    expected = x @ floats(q)
    assert_close(jaxq.matmul(x, q, implementation="xla"), expected)
    assert_close(jax.export.export(jax.jit(jaxq.matmul))(x, q).call(x, q), expected)
    assert_close(jax.grad(lambda x: (x @ q).sum())(x), floats(q).sum(1)[None])
    assert kernels_of(jaxq.matmul, x, q, platform="cuda") == {"gpu_one_row"}
    with pytest.raises(ValueError, match="cannot read a QArray's table"):
        jaxq.matmul(x, q, implementation="pallas")
    with pytest.raises(ValueError, match="learn a table at every call"):
        jaxq.with_qarrays(jnp.matmul, activations="lut4")


@pytest.mark.parametrize("kind", sampled([AxisType.Explicit, AxisType.Auto]))
def test_on_a_mesh(kind):
    mesh, w, x = jax.make_mesh((2, 2), ("a", "b"), (kind,) * 2), heavy(2, 64, 24)[0], normal(4, 64)
    q = jaxq.quantize(jax.device_put(w, NamedSharding(mesh, jax.P("a", "b"))), "lut4-g32", axis=0)
    assert_same_bits(q.table, layer(0).table)
    with jax.set_mesh(mesh):
        along = jax.device_put(
            q, jax.tree.map(lambda y: y.sharding.update(spec=jax.P(None, *y.sharding.spec[1:])), q)
        )
        y = jax.jit(jaxq.matmul)(x, q if kind is AxisType.Auto else along)
    assert_close(y, x @ floats(q))


def frozen_tree():
    values = np.float32([[-1, 0.25], [0.5, -1], [0, 0], [0.5, 0.25]])
    table, scale, factors = [-1, 0, 0.25, 0.5], np.float32([[2, 4]]), [[1], [0.5], [1], [0.25]]
    return {
        "learned": jaxq.QArray.from_parts(values, scale, "lut2", axis=0, table=table),
        "smoothed": jaxq.QArray.from_parts(4 * values, scale, "int4", axis=0, input_scale=factors),
    }


def test_version_4_still_opens():
    tree = jaxq.load(DATA / "version4.safetensors")
    assert_same_bits(tree, frozen_tree())
    np.testing.assert_array_equal(tree["learned"], [[-2, 1], [1, -4], [0, 0], [1, 1]])
    np.testing.assert_array_equal(tree["smoothed"], [[-8, 4], [2, -8], [0, 0], [1, 1]])


@pytest.mark.parametrize("container", CONTAINERS)
def test_every_container_holds_them(container, tmp_path):
    jaxq.save(tmp_path / "file", frozen_tree(), to=container)
    assert_same_bits(jaxq.load(tmp_path / "file"), frozen_tree())


@pytest.mark.parametrize("name", ["learned", "smoothed"])
def test_older_readers_are_told_of_a_new_version(name, tmp_path):
    q = frozen_tree()[name]
    jaxq.save(path := pathlib.Path(tmp_path, "q.safetensors"), q)
    assert b'"jaxq.version":"4"' in path.read_bytes()
    assert '"version": "4"' in serialization.to_state_dict(q)["jaxq.qarray"]
    assert_same_bits(serialization.from_bytes(q, serialization.to_bytes(q)), q)


@pytest.mark.parametrize("bits", sampled([5, 2, 3, 4, 6, 7, 8], 7))
def test_a_table_holds_fewer_values_than_it_has_entries(bits):
    x = np.random.default_rng(0).choice(np.float32([-1, 0, 1]), (2, 64, 24))
    assert_same_bits(floats(jaxq.quantize(x, f"lut{bits}-g32", axis=1)), x)


@pytest.mark.parametrize("bits", sampled([4, 1, 2, 3, 5, 6, 7], 7))
def test_more_entries_are_never_worse(bits):
    def error(x, bits):
        return np.square(floats(jaxq.quantize(x, f"lut{bits}-g32", axis=1)) - x).sum()

    rng, x = np.random.default_rng(0), normal(2, 64, 24)
    for each in (rng.choice(normal(40), x.shape), x**5, x.round(1).clip(0)):
        assert error(each, bits + 1) <= error(each, bits) + 1e-9 * np.square(each).sum()
