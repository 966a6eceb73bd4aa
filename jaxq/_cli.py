"""The `jaxq` command."""

import contextlib
import functools
import pathlib
from collections.abc import Iterator
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import track

from jaxq._checkpoints.convert import convert as convert_file
from jaxq._checkpoints.hub import local_file
from jaxq._checkpoints.store import read_tree
from jaxq._formats.format import Format
from jaxq._report import report
from jaxq._transforms.rules import Rule

app = typer.Typer(help="Quantize checkpoints for JAX.", no_args_is_help=True, add_completion=False)

Source = Annotated[str, typer.Argument(help="A safetensors file, or hf://OWNER/MODEL.")]


@app.command()
def convert(
    source: Source,
    destination: Annotated[pathlib.Path, typer.Argument(help="The safetensors file to write.")],
    format: Annotated[
        str, typer.Option(help="The format of the weights, such as int8, int4-g32 or mxfp4.")
    ],
    rule: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PATTERN=FORMAT",
            help="Another format, or 'none', for the tensors that a glob matches. "
            "Repeat it for more rules; the first match wins.",
        ),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace the destination.")] = False,
) -> None:
    """Quantize a checkpoint's weights, and report what that cost."""
    progress = functools.partial(track, description="Quantizing", console=Console(stderr=True))
    with _errors_as_one_line():
        rules: list[Rule | Format] = [*map(_parse_rule, rule or []), Format.parse(format)]
        typer.echo(
            report(*convert_file(source, destination, rules, force=force, progress=progress))
        )


@app.command()
def inspect(source: Source) -> None:
    """List a checkpoint's tensors, formats and sizes, without reading the weights."""
    with _errors_as_one_line():
        typer.echo(report(read_tree(local_file(source))[0]))


def _parse_rule(text: str) -> Rule:
    pattern, _, format = text.rpartition("=")
    if not pattern:
        raise ValueError(f"--rule {text!r} is not PATTERN=FORMAT, such as '*.mlp.*=int8'")
    return Rule(pattern.strip(), None if format.strip().lower() == "none" else format)


@contextlib.contextmanager
def _errors_as_one_line() -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:  # as after `| head`, which Typer ends quietly
        raise
    except (ImportError, OSError, TypeError, ValueError) as error:
        typer.echo(f"error: {' '.join(str(error).split())}", err=True)
        raise typer.Exit(1) from None
