"""The commands and their options."""

import contextlib
import enum
import functools
import json
import logging
import pathlib
import shlex
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any

import jax
import numpy as np
import typer
from rich import progress
from rich.console import Console

from jaxq._checkpoints import convert as conversion
from jaxq._checkpoints.conversion import Conversion, unboxed
from jaxq._checkpoints.destination import Destination
from jaxq._checkpoints.exporters.exporter import Exporter
from jaxq._checkpoints.hub import open_named
from jaxq._checkpoints.rules_file import load_rules, save_rules
from jaxq._checkpoints.source import refuse_bare_leaves
from jaxq._checkpoints.target import KINDS, target_of
from jaxq._checkpoints.tensor import nbytes_of, read_all
from jaxq._formats.format import Format
from jaxq._models.plan import DEFAULT_FORMATS, choose_formats
from jaxq._qarray.qarray import QArray, is_qarray
from jaxq._report.build import estimate_powers, measure_powers, report, summarize
from jaxq._report.report import MAX_ROWS, Report, as_plain_data, printable, table_of
from jaxq._report.table import catalog, catalog_text
from jaxq._trees.conventions import Role
from jaxq._trees.paths import Leaf
from jaxq._trees.rules import Rule, Rules
from jaxq._tuning.doctor import as_text, examine
from jaxq._version import __version__

_WORTH_MENTIONING = 0.15  # of the result's bytes


def advice_for(plan: Conversion, result: Any) -> str | None:
    """A bare format leaves embeddings alone, and in a small model they are most of what is left."""
    total = nbytes_of(result)
    tables = [
        step.leaf
        for step in plan.steps
        if step.kind.role is Role.EMBEDDING and step.rule is None
        if not is_qarray(step.leaf.value)
        if step.leaf.value.nbytes > _WORTH_MENTIONING * total
    ]
    if not tables or not any(step.quantizes for step in plan.steps):
        return None
    share = sum(leaf.value.nbytes for leaf in tables) / total
    rules = " ".join(f"--rule {shlex.quote(printable(leaf.path) + '=int8')}" for leaf in tables)
    return f"Embeddings in floats are {share:.0%} of the result. To quantize them, add {rules}"


def within_budget(
    plan_for: Callable[[Rules], Conversion], made: list[Any], bits: float, exporter: Exporter | None
) -> list[Rule]:
    """Reads each weight once, to measure its error in every format."""
    names = exporter.budget_formats if exporter else DEFAULT_FORMATS
    formats = list(map(Format.parse, names))
    steps = plan_for([*made, formats[0]]).steps
    columns = progress.TextColumn("Planning"), progress.BarColumn(), progress.DownloadColumn()
    console = Console(stderr=True)  # in a log, even a transient bar leaves a line
    hidden = not console.is_terminal
    with progress.Progress(*columns, console=console, transient=True, disable=hidden) as bar:
        task = bar.add_task("", total=sum(s.leaf.value.nbytes for s in steps if s.quantizes))

        def read(x: Any) -> Any:
            bar.advance(task, x.nbytes)
            return read_all(x)

        family = exporter.family if exporter else str
        return choose_formats(steps, bits, formats, made, "mse", {}, read, family)


@contextlib.contextmanager
def exiting_on_signals() -> Iterator[Callable[[], None]]:
    """Unwinding removes the unfinished draft, which may be large.

    Python drops an exception that a signal raises inside a garbage collector's callback, such as
    JAX's. The function that is yielded raises it again.
    """
    received: list[int] = []

    def exit_if_signalled() -> None:
        if received:
            sys.exit(128 + received[0])

    def receive(number: int, _: object) -> None:
        received.append(number)
        exit_if_signalled()

    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) is not signal.SIG_IGN:
                    stack.callback(signal.signal, number, signal.signal(number, receive))
        yield exit_if_signalled


@contextlib.contextmanager
def errors_as_one_line() -> Iterator[None]:
    logging.getLogger("absl").setLevel(logging.CRITICAL)  # Orbax logs what it also raises
    try:
        yield
    except BrokenPipeError:  # as after `| head`, which Typer ends quietly
        raise
    except (ImportError, MemoryError, OSError, RuntimeError, TypeError, ValueError) as error:
        sys.unraisablehook = lambda _: None  # reads that Orbax abandoned would each complain
        typer.echo(f"error: {_one_line(error) or 'out of memory'}", err=True)
        raise typer.Exit(1) from None


@contextlib.contextmanager
def warnings_as_lines() -> Iterator[None]:
    """Shown once each, and only on success, so that an error stands alone."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        yield
    for text in dict.fromkeys(_one_line(warning.message) for warning in caught):
        typer.echo(f"warning: {text}", err=True)


def _one_line(message: object) -> str:
    """A name from a file may hold escape codes."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in " ".join(str(message).split()))


_MOST_VALUES_MEASURED = 1 << 25


class Watcher:
    def __init__(self, plan: Conversion, on_advance: Callable[[], None]) -> None:
        self._on_advance = on_advance
        self._plan, self._total = plan, nbytes_of(plan.source.tree)
        self._powers: dict[tuple[str, ...], np.ndarray] = {}
        sizes = (step.leaf.value.size for step in plan.steps if step.quantizes)
        self._samples = sum(sizes) > _MOST_VALUES_MEASURED
        self._bar = progress.Progress(
            *progress.Progress.get_default_columns(),
            progress.DownloadColumn(),
            console=Console(stderr=True),
            refresh_per_second=4,
        )
        self._task = self._bar.add_task("Converting", total=self._total)

    def quantized(self, leaf: Leaf, q: QArray, original: jax.Array) -> None:
        powers = estimate_powers if self._samples else measure_powers
        self._powers[leaf.keys] = powers(q, original)

    def advanced(self, source_bytes: int) -> None:
        self._on_advance()
        self._bar.advance(self._task, source_bytes)

    @contextlib.contextmanager
    def showing_progress(self) -> Iterator[None]:
        self._bar.live.transient = True  # so that an error stands alone
        with self._bar.live:
            yield
            self._bar.update(self._task, completed=self._total)
        self._bar.console.print(self._bar)

    def report(self, tree: Any) -> Report:
        plan = self._plan
        notes = {
            s.leaf.keys: f"from {s.leaf.value.format}" for s in plan.steps if plan.dequantizes(s)
        }
        return summarize(unboxed(tree), self._powers, self._total, notes)

    @property
    def estimated(self) -> bool:
        return self._samples and bool(self._powers)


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
