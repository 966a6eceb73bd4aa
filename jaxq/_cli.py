"""The `jaxq` command."""

import contextlib
import enum
import functools
import logging
import pathlib
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Annotated, Any

import jax
import numpy as np
import typer
from rich import progress
from rich.console import Console

from jaxq._calibration.plan import DEFAULT_FORMATS, plan_for_steps
from jaxq._checkpoints import convert as conversion
from jaxq._checkpoints.hub import open_named
from jaxq._checkpoints.plan import Plan, quantizes, unboxed
from jaxq._checkpoints.source import refuse_bare_leaves
from jaxq._checkpoints.tensor import nbytes_of, read_all
from jaxq._formats.format import Format
from jaxq._qarray.qarray import QArray
from jaxq._report import estimate_powers, measure_powers, report, summarize
from jaxq._transforms.paths import Leaf
from jaxq._transforms.rules import Rule, Rules
from jaxq._transforms.rules_file import load_rules, save_rules

app = typer.Typer(help="Quantize checkpoints for JAX.", no_args_is_help=True, add_completion=False)

Source = Annotated[
    str,
    typer.Argument(
        help="A safetensors, msgpack or GGUF file, an Orbax or Hugging Face folder, or "
        "hf://OWNER/MODEL."
    ),
]

_MOST_VALUES_MEASURED = 1 << 25
_WIDE_FLOATS = {
    **dict.fromkeys(["bfloat16", "bf16"], "bfloat16"),
    **{f"{kind}{n}": f"float{n}" for kind in ("float", "fp", "f") for n in (16, 32, 64)},
}
_EXPORTABLE_FORMATS = ("int4-g64-bf16", "int4-g32-bf16", "int8-bf16")


class To(enum.StrEnum):
    SAFETENSORS = "safetensors"
    ORBAX = "orbax"
    MSGPACK = "msgpack"
    COMPRESSED_TENSORS = conversion.COMPRESSED_TENSORS


@app.command()
def convert(
    source: Source,
    destination: Annotated[pathlib.Path, typer.Argument(help="The file or folder to write.")],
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
    to: Annotated[To, typer.Option(help="The kind of checkpoint to write.")] = To.SAFETENSORS,
    drop_optimizer: Annotated[
        bool, typer.Option("--drop-optimizer", help="Leave out the optimizer's state.")
    ] = False,
    dry_run: Annotated[
        bool,
        typer.Option("--dry-run", help="Print the plan and the final size, and convert nothing."),
    ] = False,
    force: Annotated[bool, typer.Option("--force", help="Replace the destination.")] = False,
) -> None:
    """Quantize, dequantize or repack a checkpoint, and report what that cost."""
    with _errors_as_one_line(), _exiting_on_sigterm():
        rules: list[Rule | Format] = [*map(_parse_rule, rule or [])]
        rules += load_rules(rules_file) if rules_file else []
        float_dtype = _WIDE_FLOATS.get((format or "").strip().lower())
        if format is not None and float_dtype is None:
            rules.append(Format.parse(format))
        if bits is not None and (float_dtype or not all(isinstance(r, Rule) for r in rules)):
            raise ValueError(
                "--bits chooses the formats; drop --format, and any bare one in --rules"
            )
        if rules_copy and rules_copy.exists():
            raise FileExistsError(f"{rules_copy} exists; name a new file for --save-rules")
        target = conversion.Target(destination, to.value, force)
        plan_for = functools.partial(
            conversion.plan_conversion,
            conversion.open_source(source, target, headers_only=dry_run and bits is None),
            target,
            float_dtype=None if float_dtype is None else np.dtype(float_dtype),
            drop_optimizer=drop_optimizer,
        )
        if bits is not None:
            rules = [*_within_budget(plan_for, rules, bits, to)]
        plan = plan_for(rules)
        if rules_copy:
            save_rules(rules_copy, rules)
        watcher = _Watcher(plan)
        output = conversion.prepare(plan, target, watcher)
        if not dry_run:
            with watcher.showing_progress():
                output.write()
        typer.echo(watcher.report(output.tree))
        if dry_run:
            size = f"{output.nbytes():,} bytes" + " before compression" * (to is To.ORBAX)
            typer.echo(f"Would write {size} to {destination}")


@app.command()
def inspect(source: Source) -> None:
    """List a checkpoint's tensors, formats and sizes, without reading the weights."""
    with _errors_as_one_line():
        checkpoint = open_named(source, headers_only=True)
        refuse_bare_leaves(checkpoint, source)
        typer.echo(report(unboxed(checkpoint.tree)))


def _parse_rule(text: str) -> Rule:
    pattern, _, format = text.rpartition("=")
    if not pattern:
        raise ValueError(f"--rule {text!r} is not PATTERN=FORMAT, such as '*.mlp.*=int8'")
    return Rule(pattern.strip(), None if format.strip().lower() == "none" else format)


def _within_budget(
    plan_for: Callable[[Rules], Plan], made: list[Any], bits: float, to: To
) -> list[Rule]:
    """Reads each weight once, to measure its error in every format."""
    names = _EXPORTABLE_FORMATS if to is To.COMPRESSED_TENSORS else DEFAULT_FORMATS
    formats = list(map(Format.parse, names))
    steps = plan_for([*made, formats[0]]).steps
    columns = progress.TextColumn("Planning"), progress.BarColumn(), progress.DownloadColumn()
    console = Console(stderr=True)  # in a log, even a transient bar leaves a line
    hidden = not console.is_terminal
    with progress.Progress(*columns, console=console, transient=True, disable=hidden) as bar:
        task = bar.add_task("", total=sum(s.leaf.value.nbytes for s in steps if quantizes(s)))

        def read(x: Any) -> Any:
            bar.advance(task, x.nbytes)
            return read_all(x)

        return plan_for_steps(steps, bits, formats, made, "mse", {}, read)


class _Watcher:
    """Follows a conversion, for the progress bar and the report."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._total = plan, nbytes_of(plan.source.tree)
        self._powers: dict[tuple[str, ...], np.ndarray] = {}
        sizes = (step.leaf.value.size for step in plan.steps if quantizes(step))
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
        self._bar.advance(self._task, source_bytes)

    @contextlib.contextmanager
    def showing_progress(self) -> Iterator[None]:
        self._bar.live.transient = True  # so that an error stands alone
        with self._bar.live:
            yield
            self._bar.update(self._task, completed=self._total)
        self._bar.console.print(self._bar)

    def report(self, tree: Any) -> str:
        plan = self._plan
        notes = {
            s.leaf.keys: f"from {s.leaf.value.format}" for s in plan.steps if plan.dequantizes(s)
        }
        table = str(summarize(unboxed(tree), self._powers, self._total, notes))
        sampled = self._samples and self._powers
        return table + "\nSQNR is estimated from a sample of each tensor's rows." * bool(sampled)


@contextlib.contextmanager
def _exiting_on_sigterm() -> Iterator[None]:
    """Unwinding removes the unfinished draft, which may be large."""
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            usual = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
            stack.callback(signal.signal, signal.SIGTERM, usual)
        yield


@contextlib.contextmanager
def _errors_as_one_line() -> Iterator[None]:
    logging.getLogger("absl").setLevel(logging.CRITICAL)  # Orbax logs what it also raises
    try:
        yield
    except BrokenPipeError:  # as after `| head`, which Typer ends quietly
        raise
    except (ImportError, MemoryError, OSError, RuntimeError, TypeError, ValueError) as error:
        sys.unraisablehook = lambda _: None  # reads that Orbax abandoned would each complain
        # A name from a file may hold escape codes.
        text = "".join(
            c if c.isprintable() else ascii(c)[1:-1] for c in " ".join(str(error).split())
        )
        typer.echo(f"error: {text or 'out of memory'}", err=True)
        raise typer.Exit(1) from None
