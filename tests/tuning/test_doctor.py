import json

import jax
import jax.numpy as jnp
import pytest
from typer.testing import CliRunner

from jaxq._cli import app
from jaxq._kernels import registry, xla
from jaxq._numerics import exact
from jaxq._tuning import doctor, trials


@pytest.mark.thorough
def test_a_sound_machine(monkeypatch):
    monkeypatch.setitem(doctor._TIMED_SHAPES, "cpu", (256, 256))
    result = CliRunner().invoke(app, ["doctor", "--json"])
    found = json.loads(result.stdout)
    assert (result.exit_code, found["ok"], found["devices"]) == (0, True, {"cpu": 8})
    kernels = {row["kernel"]: row for row in found["kernels"]}
    assert kernels["mosaic_matmul"]["reason"] == "it runs on cuda, not on cpu"
    available = {name for name, row in kernels.items() if row["available"]}
    assert available - {"pallas_mx"} == {row["by"] for row in found["bits"]} - {"xla", "pallas"}
    assert all(row["speed_vs_dense"] > 0 for row in found["product_speed"])
    assert found["quantize_speed"][0]["bandwidth_vs_copy"] > 0
    assert doctor.as_text(found).endswith("Every bit is right.")


@pytest.mark.thorough
@pytest.mark.unoptimized
def test_one_wrong_bit_fails_the_command(monkeypatch):
    def run(*args):
        y = xla.PORTABLE.run(*args)
        return y.at[0, 0].set(jnp.nextafter(y[0, 0], jnp.inf))

    monkeypatch.setattr(registry, "KERNELS", [xla.PORTABLE._replace(run=run)])
    monkeypatch.setattr(doctor, "_PRODUCTS", doctor._PRODUCTS[:1])
    monkeypatch.setattr(doctor, "_quantizer_checks", lambda _: [])
    monkeypatch.setitem(doctor._TIMED_SHAPES, "cpu", (32, 32))
    result = CliRunner().invoke(app, ["doctor"])
    assert result.exit_code == 1
    assert "int4-g32 along 0 portable 1" in " ".join(result.stdout.split())
    assert result.stdout.endswith("A kernel failed or gave wrong bits.\n")


@pytest.mark.thorough
def test_an_accelerators_products_are_exact_in_bfloat16():
    forms, checks = (xla.ONE_ROW, xla.BY_CHANNEL, xla.PORTABLE), []
    for product in doctor.exact_products("cuda", jnp.bfloat16):
        kernels = [kernel for kernel in trials.eligible(product.problem) if kernel in forms]
        checks += [doctor.check_product(product, kernel) for kernel in kernels]
    assert {(check.by, check.wrong) for check in checks} == {(form.name, 0) for form in forms}


def test_the_quantizers_checks_can_fail(monkeypatch):
    monkeypatch.setitem(doctor.ELEMENTS, "mxfp8", jnp.float8_e5m2)
    assert doctor.check_mx("xla", "mxfp8", (8, 64), 1, jnp.float32).wrong
    assert "is unknown" in doctor.check_mx("other", "mxfp4", (8, 64), 1, jnp.float32).error


@pytest.mark.thorough
def test_an_approximate_division_is_seen(monkeypatch, request):
    request.addfinalizer(jax.clear_caches)
    jax.clear_caches()
    monkeypatch.setattr(exact, "divide", lambda x, y: x * (1 / y))
    assert doctor.check_division("int8").wrong > 100
