"""What programs may rely on: the exported names, and those of their members that are documented.

A line of `api.txt` may gain options, but never lose or change one.
`python tests/test_api.py > tests/data/api.txt` records an addition.
"""

import dataclasses
import enum
import inspect
import pathlib
import re
import types

import typer

import jaxq
from jaxq._calibration.statistics import Statistics
from jaxq._cli import To, app
from jaxq._report.report import Row

ROOT = pathlib.Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *(p for p in ROOT.glob("docs/*.md") if p.name != "architecture.md")]
MANUAL = "".join(page.read_text("utf-8") for page in PAGES)
# These are not exported, but reach users inside a Report and a Calibration.
RETURNED = {"Report.rows[]": Row, "Calibration[]": Statistics}
NEVER_CONSTRUCTED = (jaxq.Calibration, jaxq.QArray, jaxq.Report, jaxq.Tuning, *RETURNED.values())


def signature_of(fn):
    parameters = inspect.signature(fn).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


def is_documented(cls, member):
    """By a docstring of its own, in its class's docstring, or as code in the manual."""
    value = inspect.getattr_static(cls, member, None)
    if isinstance(value, property | classmethod | types.FunctionType) and value.__doc__:
        return True
    in_class = re.search(rf"\b{member}\b", cls.__doc__ or "")
    return bool(in_class or re.search(rf"`{member}`|\.{member}\b", MANUAL))


def members(cls):
    fields = [f.name for f in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    own = [key for base in cls.__mro__ if base.__module__.startswith("jaxq") for key in vars(base)]
    public = {
        key for key in (*fields, *own) if not key.startswith(("_", "tree_")) or key == "__call__"
    }
    return sorted(key for key in public if is_documented(cls, key))


def describe(name, x):
    if inspect.ismodule(x):
        for member in x.__all__:
            yield from describe(f"{name}.{member}", getattr(x, member))
    elif not inspect.isclass(x):
        yield name + (signature_of(x) if callable(x) else "")
    elif issubclass(x, enum.Enum):
        yield from (f"{name}.{key} = {item.value!r}" for key, item in x.__members__.items())
        yield from (f"{name}.{key}" for key in members(x) if key not in x.__members__)
    else:
        yield name + ("" if x in NEVER_CONSTRUCTED else signature_of(x))
        for member in members(x):
            yield from describe(f"{name}.{member}", getattr(x, member, None))


def describe_command(name, command):
    for p in command.params:
        default = "" if p.default is None else f" = {p.default}"
        yield f"{name} {'/'.join(p.opts)}{default}"
    for key, subcommand in getattr(command, "commands", {}).items():
        yield from describe_command(f"{name} {key}", subcommand)


def public_api():
    yield from describe("jaxq", jaxq)
    for name, cls in RETURNED.items():
        yield from describe(f"jaxq.{name}", cls)
    yield from describe_command("$ jaxq", typer.main.get_command(app))
    yield from (f"$ jaxq convert --to {to}" for to in To)


def test_names_and_signatures_are_as_pinned():
    pinned = ROOT / "tests" / "data" / "api.txt"
    assert list(public_api()) == pinned.read_text("utf-8").splitlines()


def test_nothing_else_looks_public():
    assert {name for name in vars(jaxq) if not name.startswith("_")} == set(jaxq.__all__)


if __name__ == "__main__":
    print(*public_api(), sep="\n")
