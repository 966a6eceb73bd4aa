"""What programs may rely on. A line of `api.txt` may gain options, but never lose or change one.

`python tests/test_api.py > tests/data/api.txt` records an addition.
"""

import dataclasses
import enum
import inspect
import pathlib

import typer

import jaxq
from jaxq._calibration.statistics import Statistics
from jaxq._cli import To, app
from jaxq._report.report import Row

# These are not exported, but reach users inside a Report and a Calibration.
RETURNED = {"Report.rows[]": Row, "Calibration[]": Statistics}
NEVER_CONSTRUCTED = (jaxq.Calibration, jaxq.QArray, jaxq.Tuning, *RETURNED.values())


def signature_of(fn):
    parameters = inspect.signature(fn).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


def describe(name, x):
    if inspect.ismodule(x):
        for member in x.__all__:
            yield from describe(f"{name}.{member}", getattr(x, member))
    elif not inspect.isclass(x):
        yield name + (signature_of(x) if callable(x) else "")
    elif issubclass(x, enum.Enum):
        yield from (f"{name}.{key} = {item.value!r}" for key, item in x.__members__.items())
    else:
        yield name + ("" if x in NEVER_CONSTRUCTED else signature_of(x))
        fields = (
            [field.name for field in dataclasses.fields(x)] if dataclasses.is_dataclass(x) else []
        )
        own = [key for cls in x.__mro__ if cls.__module__.startswith("jaxq") for key in vars(cls)]
        for member in sorted({*fields, *own}):
            if not member.startswith(("_", "tree_")):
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
    pinned = pathlib.Path(__file__).parent / "data" / "api.txt"
    assert list(public_api()) == pinned.read_text("utf-8").splitlines()


def test_nothing_else_looks_public():
    assert {name for name in vars(jaxq) if not name.startswith("_")} == set(jaxq.__all__)


if __name__ == "__main__":
    print(*public_api(), sep="\n")
