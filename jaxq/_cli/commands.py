"""The commands and their options."""

import enum
import functools
import json
import pathlib
import sys
from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
import typer
from rich.console import Console

from jaxq._checkpoints import convert as conversion
from jaxq._checkpoints.conversion import unboxed
from jaxq._checkpoints.destination import Destination
from jaxq._checkpoints.hub import open_named
from jaxq._checkpoints.rules_file import load_rules, save_rules
from jaxq._checkpoints.source import refuse_bare_leaves
from jaxq._checkpoints.target import KINDS, target_of
from jaxq._cli.advice import advice_for
from jaxq._cli.budget import within_budget
from jaxq._cli.exits import errors_as_one_line, exiting_on_signals, warnings_as_lines
from jaxq._cli.watcher import Watcher
from jaxq._formats.format import Format
from jaxq._report.build import report
from jaxq._report.catalog import catalog, catalog_text
from jaxq._report.report import MAX_ROWS, Report, as_plain_data, table_of
from jaxq._trees.rules import Rule
from jaxq._tuning.doctor import as_text, examine
from jaxq._version import __version__

app = typer.Typer(help="Quantize checkpoints for JAX.", no_args_is_help=True, add_completion=False)

Source = Annotated[
    str,
    typer.Argument(
        help="A safetensors, msgpack or GGUF file, an Orbax or Hugging Face folder, or "
        "hf://OWNER/MODEL."
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")]

_WIDE_FLOATS = {
    **dict.fromkeys(["bfloat16", "bf16"], "bfloat16"),
    **{f"{kind}{n}": f"float{n}" for kind in ("float", "fp", "f") for n in (16, 32, 64)},
}


To = enum.StrEnum("To", [(kind, kind) for kind in KINDS])  # type: ignore[misc]
Engine = enum.StrEnum("Engine", ["transformers", "vllm"])


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"jaxq {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    pass


@app.command()
def convert(
    source: Source,
    destination: Annotated[str, typer.Argument(help="The file or folder to write.")],
    format: Annotated[
        str | None,
        typer.Option(
            help="The format of the weights, such as int8, int4-g32 or mxfp4. A wide float, such "
            "as bfloat16, turns quantized weights back into floats. Without it, none changes."
        ),
    ] = None,
    rule: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PATTERN=FORMAT",
            help="Another format, or 'none', for the tensors that a glob matches. "
            "Repeat it for more rules; the first match wins.",
        ),
    ] = None,
    rules_file: Annotated[
        pathlib.Path | None,
        typer.Option("--rules", help="A JSON file of rules, which come after any --rule."),
    ] = None,
    bits: Annotated[
        float | None,
        typer.Option(
            help="Instead of --format, choose a format for each weight that no rule takes, so "
            "that the quantized ones average at most this many bits."
        ),
    ] = None,
    rules_copy: Annotated[
        pathlib.Path | None,
        typer.Option("--save-rules", help="Write the rules that were used, for --rules."),
    ] = None,
    to: Annotated[
        To | None,
        typer.Option(
            case_sensitive=False,
            help="The kind of checkpoint to write. The default is what the destination's suffix "
            "names, or else safetensors.",
        ),
    ] = None,
    base: Annotated[
        str | None,
        typer.Option(
            help="Where an export's settings and tokenizer come from, if not from the source: a "
            "GGUF of the same model, or for compressed-tensors the model's folder or hf:// name."
        ),
    ] = None,
    activations: Annotated[
        str | None,
        typer.Option(
            help="For compressed-tensors, the format that the engine rounds activations to, with "
            "dynamic scales, such as int8 or fp8, or none. The default is what the source does."
        ),
    ] = None,
    engine: Annotated[
        Engine | None,
        typer.Option(
            case_sensitive=False,
            help="For compressed-tensors, the one engine that must read it right. By default an "
            "export that either would misread is refused.",
        ),
    ] = None,
    drop_optimizer: Annotated[
        bool, typer.Option("--drop-optimizer", help="Leave out the optimizer's state.")
    ] = False,
    dry_run: Annotated[
        bool,
        typer.Option("--dry-run", help="Print the plan and the final size, and convert nothing."),
    ] = False,
    force: Annotated[
        bool,
        typer.Option("--force", help="Replace the checkpoint that is there, and no other file."),
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Quantize, dequantize or repack a checkpoint, and report what that cost."""
    with errors_as_one_line(), exiting_on_signals() as exit_if_signalled, warnings_as_lines():
        rules_file, rules_copy = (path and path.expanduser() for path in (rules_file, rules_copy))
        rules: list[Rule | Format] = [*map(_parse_rule, rule or [])]
        rules += load_rules(rules_file) if rules_file else []
        float_dtype = _WIDE_FLOATS.get((format or "").strip().lower())
        if format is not None and float_dtype is None:
            rules.append(Format.parse(format))
        if bits is not None and (float_dtype or not all(isinstance(r, Rule) for r in rules)):
            raise ValueError(
                "--bits chooses the formats; drop --format, and any bare one in --rules"
            )
        target = target_of(destination, to, replace="anything" if force else "nothing")
        if rules_copy:
            if rules_copy.exists() or rules_copy.resolve() == target.path.resolve():
                raise FileExistsError(
                    f"{rules_copy} exists or is the destination; name a new file for --save-rules"
                )
            Destination(rules_copy, "nothing", pathlib.Path.exists).check()
        target.refuse_unused(base=base, activations=activations, engine=engine)
        checkpoint, opened_base = conversion.open_source(
            source, target, base, headers_only=dry_run and bits is None
        )
        plan_for = functools.partial(
            conversion.plan_conversion,
            checkpoint,
            opened_base,
            target,
            float_dtype=None if float_dtype is None else np.dtype(float_dtype),
            drop_optimizer=drop_optimizer,
        )
        if bits is not None:
            rules = [*within_budget(plan_for, rules, bits, target.exporter)]
        plan = plan_for(rules)
        watcher = Watcher(plan, exit_if_signalled)
        inputs = None if activations is None else _parse_rule(f"*={activations}")
        output = conversion.prepare(plan, opened_base, target, inputs, engine, watcher)
        if not dry_run:
            with watcher.showing_progress():
                output.write()
        if rules_copy:
            save_rules(rules_copy, rules)
        facts: dict[str, Any] = {"sqnr_estimated": watcher.estimated}
        remarks = ["SQNR is estimated from a sample of each tensor's rows."] * watcher.estimated
        if dry_run:
            facts["would_write_nbytes"] = nbytes = output.nbytes()
            size = f"{nbytes:,} bytes" + " before compression" * (target.to == "orbax")
            remarks.append(f"Would write {size} to {target.path}")
        if not target.exporter and (advice := advice_for(plan, output.tree)):
            facts["advice"] = advice
            remarks.append(advice)
        _show(watcher.report(output.tree), as_json, facts, remarks)


@app.command()
def inspect(source: Source, as_json: AsJson = False) -> None:
    """List a checkpoint's tensors, formats and sizes, without reading the weights."""
    with errors_as_one_line():
        checkpoint = open_named(source, headers_only=True)
        refuse_bare_leaves(checkpoint, source)
        _show(report(unboxed(checkpoint.tree)), as_json, {}, [])


@app.command()
def formats(as_json: AsJson = False) -> None:
    """List the formats, and how to write others."""
    typer.echo(json.dumps(catalog(), indent=2) if as_json else catalog_text())


@app.command()
def doctor(as_json: AsJson = False) -> None:
    """Check each kernel's bits and speed on this machine. A wrong bit gives exit status 1."""
    with errors_as_one_line():
        with Console(stderr=True).status("Checking and timing the kernels"):
            findings = examine()
        typer.echo(json.dumps(findings, indent=2) if as_json else as_text(findings))
    raise typer.Exit(0 if findings["ok"] else 1)


def _show(result: Report, as_json: bool, facts: dict[str, Any], remarks: Sequence[str]) -> None:
    """`facts` tell a script what `remarks` tell a reader."""
    if as_json:
        typer.echo(json.dumps(facts | as_plain_data(result), indent=2))
        return
    max_rows = MAX_ROWS if sys.stdout.isatty() else None  # grep must see every tensor
    typer.echo("\n".join([str(table_of(result, max_rows, "Piped output")), *remarks]))


def _parse_rule(text: str) -> Rule:
    pattern, _, format = text.rpartition("=")
    if not pattern:
        raise ValueError(f"--rule {text!r} is not PATTERN=FORMAT, such as '*.mlp.*=int8'")
    return Rule(pattern.strip(), None if format.strip().lower() == "none" else format)
