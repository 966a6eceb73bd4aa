import ast
import pathlib
import re
import subprocess
import sys

import pytest

ROOT = pathlib.Path(__file__).parent.parent
LAYERS = [
    *("dtypes", "_formats", "_numerics", "_qarray", "_kernels", "_ops", "_transforms"),
    *("_calibration", "compat", "_checkpoints", "_report", "_cli", "__init__", "__main__"),
]


def imports(source):
    for node in ast.walk(ast.parse(source.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_layers_import_downwards_and_use_only_public_jax():
    upwards = set()
    for source in (ROOT / "jaxq").rglob("*.py"):
        layer = source.relative_to(ROOT).with_suffix("").parts[1]
        for name in imports(source):
            assert "._src" not in name
            package, _, rest = name.partition(".")
            if package == "jaxq" and rest.split(".")[0] not in LAYERS[: LAYERS.index(layer) + 1]:
                upwards.add((source.name, name))
    assert upwards == {("qarray.py", "jaxq.matmul")}  # for the @ operator


def test_importing_loads_no_heavy_package():
    heavy = {"flax", "gguf", "huggingface_hub", "jax.experimental.pallas", "orbax", "rich", "typer"}
    script = f"import sys, jaxq; print(*{heavy} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == ""


PAGES = {
    page.name: examples
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (examples := re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
}


@pytest.mark.parametrize("page", PAGES)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(PAGES[page]), {"__name__": "example"})
