import collections
import gc
import importlib
import runpy
import shutil

import hypothesis
import jax
import pytest

jax.config.update("jax_num_cpu_devices", 8)
gc.set_threshold(50_000)  # tracing makes many objects, and few of them are garbage

# Each draw compiles, so there are few, and they are the same at every run.
hypothesis.settings.register_profile(
    "quick",
    max_examples=20,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.register_profile(
    "deep", hypothesis.settings.get_profile("quick"), max_examples=300
)
hypothesis.settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--stride", type=int, default=1, help="Run one case in n of each test.")
    parser.addoption(
        "--no-repeats",
        action="store_true",
        help="Of the thorough cases, run only the first of each test that has no other.",
    )
    parser.addoption("--no-skips", action="store_true", help="Fail a test that would be skipped.")


@pytest.hookimpl(trylast=True)  # after -m and -k have chosen
def pytest_collection_modifyitems(config, items):
    tests = collections.defaultdict(list)
    for item in items:
        tests[item.nodeid.partition("[")[0]].append(item)
    items.clear()
    for cases in tests.values():
        if config.getoption("no_repeats"):
            cases = [x for x in cases if not x.get_closest_marker("thorough")] or cases[:1]
        items += cases[:: config.getoption("stride")]
    items.sort(key=is_unoptimized)  # so that no compiled program has to be thrown away


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("no_skips"):
        report.outcome, report.longrepr = "failed", f"{report.longrepr[2]}, and --no-skips is set"
    return report


def pytest_configure(config):
    """Installing builds the native kernels in the checkout. This rebuilds them after an edit."""
    script = runpy.run_path(str(config.rootpath / "native" / "compile.py"))
    library, is_worker = script["LIBRARY"], hasattr(config, "workerinput")
    edited = max(source.stat().st_mtime for source in script["SOURCES"].glob("*.*"))
    is_stale = not library.exists() or library.stat().st_mtime < edited
    if is_stale and not is_worker and shutil.which(script["default_compiler"]()[0]):
        script["build_library"]()


def is_unoptimized(item):
    return bool(item.get_closest_marker("unoptimized")) and not item.get_closest_marker("optimized")


@pytest.hookimpl(tryfirst=True)  # before any fixture compiles
def pytest_runtest_setup(item):
    if jax.config.read("jax_disable_most_optimizations") and not is_unoptimized(item):
        jax.clear_caches()  # the option is no part of their keys
    jax.config.update("jax_disable_most_optimizations", is_unoptimized(item))


@pytest.fixture
def nnx():
    """Imported late, so that `-k "not nnx"` runs on a JAX that Flax has not caught up with."""
    return importlib.import_module("flax.nnx")
