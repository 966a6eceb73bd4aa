"""The notebooks' first cell, among stand-in distributions and with a stand-in for pip."""

import json
import pathlib
import subprocess
import sys
import tomllib

import packaging
import pytest

ROOT = pathlib.Path(__file__).parent.parent
NOTEBOOK = json.loads((ROOT / "notebooks" / "1_formats.ipynb").read_bytes())
FIRST_CELL = next("".join(c["source"]) for c in NOTEBOOK["cells"] if c["cell_type"] == "code")
SOURCE = "git+https://example.invalid/jaxq"
OLD, NEW = "0.7.2", "0.12.1"
# By extra: the plugin, and its versions for the old JAX and the new.
PLUGINS = {
    "cuda12": ("jax-cuda12-plugin", OLD, NEW),
    "cuda13": ("jax-cuda13-plugin", OLD, NEW),
    "tpu": ("libtpu", "0.0.21.1", "0.0.53.1"),
}
JAX_REQUIRES = f"""\
Requires-Dist: libtpu==0.0.53.*; extra == "tpu"
Requires-Dist: jax-cuda12-plugin[with-cuda]<={NEW},>={NEW}; extra == "cuda"
Requires-Dist: jax-cuda12-plugin[with-cuda]<={NEW},>={NEW}; extra == "cuda12"
Requires-Dist: jax-cuda13-plugin[with-cuda]<={NEW},>={NEW}; extra == "cuda13"
"""
JAX = "import types; devices = lambda: [types.SimpleNamespace(device_kind='abacus')]"
PIP = """
import os, shutil, sys

print("pip was asked for", sys.argv[-1])
if not os.path.exists("../index"):
    sys.exit("no such release")
shutil.copytree("../index", ".", dirs_exist_ok=True)
"""
KERNEL = """
import sys

scope = {}
for cell in sys.argv[1:]:
    try:
        exec(cell, scope)
    except Exception as error:
        print("stopped:", error)
"""
RUNS = "JAX runs on: abacus"


@pytest.fixture(autouse=True)
def site(tmp_path, monkeypatch):
    """All that the kernel can import. pip copies `../index` over it."""
    (tmp_path / "site").mkdir()
    monkeypatch.chdir(tmp_path / "site")
    monkeypatch.setenv("JAXQ_SOURCE", SOURCE)
    pathlib.Path("packaging").symlink_to(packaging.__path__[0])
    pathlib.Path("pip.py").write_text(PIP)


def add(folder, versions):
    for name, version in versions.items():
        module, is_jax = name.replace("-", "_"), name == "jax"
        about = pathlib.Path(folder, f"{module}.dist-info")
        about.mkdir(parents=True)
        fields = f"Name: {name}\nVersion: {version}\n{JAX_REQUIRES * is_jax}"
        (about / "METADATA").write_text(fields)
        about.with_suffix(".py").write_text(f"__version__ = {version!r}\n{JAX * is_jax}")


def set_up(installed, index):
    add(".", installed)
    add("../index", index)


def kernel(*cells):
    command = [sys.executable, "-BES", "-c", KERNEL, *cells]
    return subprocess.check_output(command, text=True).splitlines()


def restart(names):
    return (
        "stopped: Restart the runtime (on Colab: Runtime > Restart session), then run this cell "
        f"again. pip replaced packages that are already imported: {names}"
    )


@pytest.mark.parametrize("extra", PLUGINS)
def test_it_installs_the_extra_of_the_plugin_that_is_there(extra):
    plugin, old, new = PLUGINS[extra]
    set_up({"jax": OLD, plugin: old}, {"jax": NEW, "jaxq": "1", plugin: new})
    asked = f"pip was asked for jaxq[notebooks,{extra}] @ {SOURCE}"
    assert kernel(FIRST_CELL, FIRST_CELL) == [asked, RUNS, RUNS]

    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    assert project["optional-dependencies"][extra] == [f"jax[{extra}]"]


@pytest.mark.parametrize("extra", PLUGINS)
def test_it_fetches_a_plugin_that_a_plain_install_left_behind(extra):
    plugin, old, new = PLUGINS[extra]
    set_up({"jax": NEW, "jaxq": "1", plugin: old}, {plugin: new})
    assert kernel(FIRST_CELL) == [f"pip was asked for jax[{extra}]=={NEW}", RUNS]


def test_it_needs_no_restart_for_what_was_not_both_imported_and_replaced():
    set_up({"jax": OLD, "kept": "1"}, {"jax": NEW, "jaxq": "1"})
    asked = f"pip was asked for jaxq[notebooks] @ {SOURCE}"
    assert kernel("import kept", FIRST_CELL) == [asked, RUNS]


@pytest.mark.parametrize("name", ["jax", "numpy"])
def test_it_stops_until_the_restart(name):
    set_up({"jax": OLD, "numpy": "1"}, {"jax": NEW, "jaxq": "1", "numpy": "2"})
    assert kernel(f"import {name}", FIRST_CELL, FIRST_CELL)[1:] == [restart(name)] * 2
    assert kernel(f"import {name}", FIRST_CELL) == [RUNS]


def test_it_notices_that_another_cell_replaced_jax():
    set_up({"jax": OLD}, {"jax": NEW, "jaxq": "1"})
    assert kernel("import jax, pip", FIRST_CELL)[-1] == restart("jax")


def test_it_shows_why_pip_failed():
    *printed, last = kernel(FIRST_CELL)
    assert "no such release" in printed
    assert last.startswith("stopped:") and "exit status 1" in last
