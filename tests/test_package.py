import ast
import functools
import json
import pathlib
import platform
import runpy
import subprocess
import sys
import sysconfig
import tomllib
from types import SimpleNamespace

import pytest

from jaxq._extras import EXTRAS, import_extra

ROOT = pathlib.Path(__file__).parent.parent
LAYERS = [
    *("_version", "_extras", "_progress", "_jax_internals"),
    *("dtypes", "_formats", "_numerics", "_qarray", "_trees", "_kernels", "_ops", "_interpreter"),
    *(
        "_calibration",
        "_models",
        "_training",
        "compat",
        "_decoder",
        "_checkpoints",
        "_report",
        "_language",
        "_runtimes",
        "_tuning",
        "_cli",
    ),
    *("__init__", "__main__"),
]
# Attributes and parameters of JAX's objects that only _jax_internals.py may name.
JAX_INTERNALS = {
    *("module_context", "axis_context", "lowering_parameters", "cacheable", "batch_dim", "tangent"),
    *("source_info", "name_stack", "get_bind_params", "call_jaxpr", "newly_manual_axes"),
    *("num_consts", "num_carry", "ft_in", "cond_nconsts", "body_nconsts"),
    *("branches_platforms", "differentiated"),
}
SOURCES = sorted((ROOT / "jaxq").rglob("*.py"))


@functools.cache
def nodes_of(source):
    return list(ast.walk(ast.parse(source.read_text(encoding="utf-8"))))


def imports(source):
    for node in nodes_of(source):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_layers_import_downwards():
    upwards = set()
    for source in SOURCES:
        layer = source.relative_to(ROOT).with_suffix("").parts[1]
        for name in imports(source):
            package, _, rest = name.partition(".")
            if package == "jaxq" and rest.split(".")[0] not in LAYERS[: LAYERS.index(layer) + 1]:
                upwards.add((source.name, name))
    # For the @ operator, indexing and reshape, and a cache's `at` and `pad`.
    assert upwards == {("qarray.py", f"jaxq.{x}") for x in ("matmul", "rearrange", "with_qarrays")}


def test_one_module_knows_the_internals_of_jax():
    def names(source):
        for node in nodes_of(source):
            if isinstance(node, ast.Attribute | ast.Constant):
                yield node.attr if isinstance(node, ast.Attribute) else node.value

    found = {source: JAX_INTERNALS.intersection(names(source)) for source in SOURCES}
    assert found.pop(ROOT / "jaxq" / "_jax_internals.py") == JAX_INTERNALS
    assert not {source: names for source, names in found.items() if names}
    assert not [name for source in SOURCES for name in imports(source) if "._src" in name]


def assigned_imports(nodes):
    """The attributes of imported names that are set, by `=` or by `setattr`."""
    imported = {(n.asname or n.name).split(".")[0] for n in nodes if isinstance(n, ast.alias)}
    targets = [n for n in nodes if isinstance(n, ast.Attribute) and isinstance(n.ctx, ast.Store)]
    targets += [
        n.args[0] for n in nodes if isinstance(n, ast.Call) and "setattr" in ast.unparse(n.func)
    ]
    return [text for text in map(ast.unparse, targets) if text.split(".")[0] in imported]


def test_no_module_assigns_to_what_it_imported():
    found = [text for source in SOURCES for text in assigned_imports(nodes_of(source))]
    assert found == ["sys.unraisablehook"]  # by the command, as it exits with an error
    patching = "import a.b; from c import d as e; a.b.x = e.y = own.z = 1; setattr(e, 'w', 1)"
    assert sorted(assigned_imports(list(ast.walk(ast.parse(patching))))) == ["a.b.x", "e", "e.y"]


def test_only_qarray_reads_its_private_fields():
    private = {"_layout", "_leaves", "_source"}
    readers = {
        source.parent.name
        for source in SOURCES
        for node in nodes_of(source)
        if isinstance(node, ast.Attribute) and node.attr in private
        if getattr(node.value, "id", None) != "self"
    }
    assert readers == {"_qarray"}


def test_importing_loads_no_heavy_package_and_starts_no_back_end(monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "nonexistent")  # so that starting one raises
    heavy = {"flax", "gguf", "huggingface_hub", "jax.experimental.pallas", "matplotlib", "orbax"}
    script = f"import sys, jaxq; print(*{heavy | {'rich', 'typer'}} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == ""


@pytest.mark.parametrize("package", EXTRAS)
def test_a_missing_extra_gives_the_command_that_installs_it(package, monkeypatch):
    extra, requirement = EXTRAS[package]
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    listed = [each for name, each in EXTRAS.values() if name == extra]
    assert project["optional-dependencies"][extra] == listed
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ImportError, match=f'pip install "{requirement}"'):
        import_extra(package, "this")


@pytest.mark.parametrize(
    ("pythons_platform", "mac", "tag"),
    [
        ("macosx-15.6-arm64", ("15.6", "arm64"), "macosx_15_0_arm64"),
        ("macosx-10.13-universal2", ("26.1", "arm64"), "macosx_26_0_arm64"),
        ("macosx-10.13-universal2", ("13.7.1", "x86_64"), "macosx_13_0_x86_64"),
        ("linux-x86_64", None, "linux_x86_64"),
        ("linux-aarch64", None, "linux_aarch64"),
    ],
)
def test_a_wheels_tag_is_valid_and_claims_one_machine(monkeypatch, pythons_platform, mac, tag):
    hatchling = SimpleNamespace(BuildHookInterface=object)  # only a build's environment has it
    monkeypatch.setitem(sys.modules, "hatchling.builders.hooks.plugin.interface", hatchling)
    hook = runpy.run_path(str(ROOT / "native" / "hook.py"))["NativeKernels"]()
    script = {"build_library": lambda: None, "LIBRARY": pathlib.Path("kernels.so")}
    monkeypatch.setattr(runpy, "run_path", lambda path: script)
    monkeypatch.setattr(sysconfig, "get_platform", lambda: pythons_platform)
    monkeypatch.setattr(platform, "system", lambda: "Darwin" if mac else "Linux")
    monkeypatch.setattr(platform, "mac_ver", lambda: (mac[0], ("", "", ""), mac[1]))
    build_data = {"artifacts": []}
    hook.initialize("standard", build_data)
    assert build_data["tag"] == f"py3-none-{tag}"


def test_every_notebook_has_run_and_starts_alike():
    notebooks = [json.loads(path.read_bytes()) for path in ROOT.glob("notebooks/*.ipynb")]
    code = [[cell for cell in n["cells"] if cell["cell_type"] == "code"] for n in notebooks]
    assert len({"".join(cells[0]["source"]) for cells in code}) == 1
    for cells in code:
        assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
        for output in (output for cell in cells for output in cell["outputs"]):
            assert output["output_type"] != "error"
            assert output.get("name") != "stderr"
