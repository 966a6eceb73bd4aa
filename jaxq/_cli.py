"""The `jaxq` command: `convert`, `compare`, `inspect`, `formats` and `doctor`."""

import contextlib
import dataclasses
import enum
import functools
import glob
import json
import logging
import pathlib
import shlex
import signal
import sys
import threading
import typing
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any

import jax
import numpy as np
import typer
from rich.console import Console

from jaxq._checkpoints.convert import Converter, unboxed
from jaxq._checkpoints.destination import Destination
from jaxq._checkpoints.exporters.engines import ENGINES
from jaxq._checkpoints.exporters.exporter import Exporter
from jaxq._checkpoints.hub import open_named
from jaxq._checkpoints.rules_file import load_rules, save_rules
from jaxq._checkpoints.source import refuse_bare_leaves
from jaxq._checkpoints.target import EXPORTERS, KINDS, target_of
from jaxq._checkpoints.tensor import nbytes_of, read_all
from jaxq._formats.element import ELEMENTS
from jaxq._formats.format import FAMILIES, GRAMMAR, PRESETS, Format, aliases_of
from jaxq._language.on_text import TextModel, TextOptions
from jaxq._models.leaf_plan import LeafPlan, rules_by_path
from jaxq._models.plan import DEFAULT_FORMATS, FORMATS_FOR_FIT, choose_formats, fisher_diagonal
from jaxq._numerics import scales
from jaxq._ops.quantize import quantize
from jaxq._progress import progress_bar
from jaxq._qarray.qarray import QArray
from jaxq._report import comparison
from jaxq._report.build import estimate_powers, measure_powers, report, summarize
from jaxq._report.report import (
    MAX_ROWS,
    Report,
    as_plain_data,
    embedding_advice,
    printable,
    table_of,
)
from jaxq._report.table import Table
from jaxq._trees.paths import Leaf
from jaxq._trees.rules import Rule
from jaxq._tuning.doctor import as_text, examine
from jaxq._version import __version__

_MAX_VALUES_MEASURED = 1 << 25  # past this many quantized values in all, SQNR is estimated
_WINDOWS, _PLANNED_WINDOWS = 16, 4
_WIDE_FLOATS = {
    **dict.fromkeys(["bfloat16", "bf16"], "bfloat16"),
    **{f"{kind}{n}": f"float{n}" for kind in ("float", "fp", "f") for n in (16, 32, 64)},
}
# What `jaxq formats` lists before the presets, and the weight whose bits it counts.
_COMMON_FORMATS = {
    "int8": "One scale for each channel",
    "fp8": "E4M3, one scale for each channel",
    "fp8-g128x128": "E4M3 in square blocks",
    "int4-g32-bf16": "Groups of 32; the fastest on a CPU",
    "int4-g128": "Groups of 128, for GPTQ",
    "uint4-g128-asym-f16": "With zero points, as in AWQ",
    "nf4-g64": "QLoRA's table",
    "lut4-g64-f16": "A table learned for each matrix",
}
_EXAMPLE_WEIGHT = jax.ShapeDtypeStruct((4096, 4096), np.float32)

app = typer.Typer(help="Quantize checkpoints for JAX.", no_args_is_help=True, add_completion=False)

Source = Annotated[
    str,
    typer.Argument(
        help="A safetensors, msgpack or GGUF file, an Orbax or Hugging Face folder, or "
        "hf://OWNER/MODEL."
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")]
Windows = Annotated[
    int | None,
    typer.Option(min=1, help=f"How many windows of the text to use; by default {_WINDOWS}."),
]
WindowLength = Annotated[
    int | None, typer.Option(min=16, help="The tokens in each window; by default 512.")
]
Model = Annotated[
    str | None,
    typer.Option(
        metavar="MODULE:FUNCTION",
        help="A function of the checkpoint's tree and tokens (batch x length) that gives logits. "
        "Llama, Mistral, Qwen2, Qwen3, Gemma and GPT-2 need none.",
    ),
]
Config = Annotated[
    str | None,
    typer.Option(
        help="The folder or hf:// name that has config.json and tokenizer.json, if the checkpoint "
        "does not."
    ),
]
Tokenizer = Annotated[
    str | None, typer.Option(help="Another tokenizer.json, or its folder or hf:// name.")
]
Scaling = enum.StrEnum("Scaling", typing.get_args(scales.Scaling))  # type: ignore[misc]
To = enum.StrEnum("To", [(kind, kind) for kind in KINDS])  # type: ignore[misc]
Engine = enum.StrEnum("Engine", list(ENGINES))  # type: ignore[misc]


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
    scaling: Annotated[
        Scaling | None,
        typer.Option(
            case_sensitive=False,
            help="How scales are chosen, for each rule that does not say. mse searches for the "
            "least error, as --bits and --calibrate do anyway.",
        ),
    ] = None,
    calibrate: Annotated[
        pathlib.Path | None,
        typer.Option(
            metavar="TEXT",
            help="Fit a language model's weights to this text file. It is far more accurate, and "
            "takes minutes to hours.",
        ),
    ] = None,
    windows: Windows = None,
    window_length: WindowLength = None,
    model: Model = None,
    config: Config = None,
    tokenizer: Tokenizer = None,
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
            help="Where an export's settings and tokenizer come from, if not from the source: the "
            "float model's folder or hf:// name, or for GGUF also any GGUF of the same model."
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
    with _errors_as_one_line(), _exiting_on_signals() as exit_if_signalled, _warnings_as_lines():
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
        if (scaling or calibrate) and bits is None and not any(map(_quantizes, rules)):
            raise ValueError(
                "--scaling and --calibrate need a quantized --format, a rule or --bits"
            )
        if calibrate is None and any((windows, window_length, model, config, tokenizer)):
            raise ValueError(
                "--windows, --window-length, --model, --config and --tokenizer need --calibrate"
            )
        target = target_of(destination, to, replace="anything" if force else "nothing")
        if rules_copy:
            if rules_copy.exists() or rules_copy.resolve() == target.path.resolve():
                raise FileExistsError(
                    f"{rules_copy} exists or is the destination; name a new file for --save-rules"
                )
            Destination(rules_copy, "nothing", pathlib.Path.exists).check()
        target.refuse_unused(base=base, activations=activations, engine=engine)
        converter = Converter(
            source,
            target,
            base,
            float_dtype=float_dtype,
            drop_optimizer=drop_optimizer,
            headers_only=dry_run and bits is None,
        )
        on_text = None
        if calibrate is not None:
            options = calibrate, windows or _WINDOWS, window_length, model, config, tokenizer
            on_text = TextModel(converter.source, TextOptions(*options))
        if bits is not None:
            rules = [*_rules_for_budget(converter, rules, bits, target.exporter, scaling, on_text)]
        plans, fitted = converter.plan(rules, on_text.findings if on_text else None), {}
        if scaling:  # a bare format has no scaling, and the pattern "*" would take embeddings too
            plans = [_with_scaling(plan, scaling.value) for plan in plans]
            rules = [*rules_by_path(plans)]
        inputs = None if activations is None else _parse_rule(f"*={activations}")
        if on_text and not dry_run:
            converter.prepare(plans, inputs, engine, lambda *_: None)  # any refusal comes first
            rounded = inputs if inputs and inputs.format else None
            fitted = on_text.fitted(plans, converter.structure_of(plans), rounded)
        source_nbytes = nbytes_of([plan.leaf.value for plan in plans])
        is_estimated = sum(p.leaf.value.size for p in plans if p.quantizes) > _MAX_VALUES_MEASURED
        measure, powers = estimate_powers if is_estimated else measure_powers, {}
        with progress_bar("Converting", source_nbytes, keep=not dry_run) as advance:

            def observe(leaf: Leaf, q: QArray | None, original: jax.Array | None) -> None:
                if q is not None:
                    powers[leaf.keys] = measure(q, original)
                exit_if_signalled()
                advance(leaf.value.nbytes)

            tree, output = converter.prepare(plans, inputs, engine, observe, fitted)
            if not dry_run:
                converter.write(output)
        if rules_copy:
            save_rules(rules_copy, rules)
        is_estimated = is_estimated and bool(powers)
        facts: dict[str, Any] = {"sqnr_estimated": is_estimated}
        remarks = ["SQNR is estimated from a sample of each tensor's rows."] * is_estimated
        if dry_run:
            facts["would_write_nbytes"] = output.nbytes
            size = f"{output.nbytes:,} bytes" + " before compression" * (target.to == "orbax")
            remarks.append(f"Would write {size} to {target.path}")
        dequantized = (plan.leaf for plan in plans if converter.dequantizes(plan))
        excluded = (plan.leaf for plan in plans if plan.rule and not plan.rule.format)
        notes = {leaf.keys: "left alone: by a rule" for leaf in excluded}
        notes |= {leaf.keys: f"from {leaf.value.format}" for leaf in dequantized}
        result = summarize(unboxed(tree), powers, source_nbytes, notes)
        advised = target.exporter.embedding_format if target.exporter else "int8"
        if advised and (
            advice := embedding_advice(result, functools.partial(_as_options, advised))
        ):
            facts["advice"] = advice
            remarks.append(advice)
        _show(result, as_json, facts, remarks)


@app.command()
def compare(
    original: Source,
    quantized: Annotated[str, typer.Argument(help="The same language model, in any layout.")],
    text: Annotated[pathlib.Path, typer.Option(help="A text file that it was not fitted to.")],
    windows: Windows = None,
    window_length: WindowLength = None,
    model: Model = None,
    config: Config = None,
    tokenizer: Tokenizer = None,
    activations: Annotated[
        str | None,
        typer.Option(
            help="The format to round activations to, with dynamic scales, or none. The default is "
            "what the quantized model's config asks for."
        ),
    ] = None,
    shares: Annotated[
        bool, typer.Option(help="Whether to find each weight's share of the error.")
    ] = True,
    as_json: AsJson = False,
) -> None:
    """Measure what a language model lost by quantizing, and which weights are to blame."""
    with _errors_as_one_line(), _warnings_as_lines():
        inputs = None if activations is None else _parse_rule(f"*={activations}")
        first, second = map(open_named, (original, quantized))
        for checkpoint in first, second:
            refuse_bare_leaves(checkpoint, checkpoint.name)
        options = TextOptions(text, windows or _WINDOWS, window_length, model, config, tokenizer)
        result = TextModel(first, options).compare(second, inputs, shares)
        is_fused = second.quantization.get("quant_method") == "compressed-tensors"
        family = EXPORTERS["compressed-tensors"].format_family if is_fused else str
        as_rules = functools.partial(_as_rule_options, [row.path for row in result.rows], family)
        advice = comparison.advice_for(result, as_rules, "--calibrate")
        if as_json:
            typer.echo(json.dumps(comparison.as_plain_data(result, advice), indent=2))
        else:
            max_rows = comparison.MAX_ROWS if sys.stdout.isatty() else None
            typer.echo(comparison.table_of(result, max_rows, advice))


@app.command()
def inspect(source: Source, as_json: AsJson = False) -> None:
    """List a checkpoint's tensors, formats and sizes, without reading the weights."""
    with _errors_as_one_line():
        checkpoint = open_named(source, headers_only=True)
        refuse_bare_leaves(checkpoint, source)
        _show(report(unboxed(checkpoint.tree)), as_json, {}, [])


@app.command()
def formats(as_json: AsJson = False) -> None:
    """List the formats, and how to write others."""
    presets = {name: f"Short for {spelled}" for name, spelled in PRESETS.items()}
    named: list[dict[str, Any]] = []
    for name, about in (_COMMON_FORMATS | presets).items():
        q = jax.eval_shape(functools.partial(quantize, format=name), _EXAMPLE_WEIGHT)
        named.append({"name": name, "bits_per_weight": 8 * q.nbytes / q.size, "about": about})
    if as_json:
        listed = [
            {"name": n, "bits": x.bits, "aliases": aliases_of(n)} for n, x in ELEMENTS.items()
        ]
        typer.echo(json.dumps({"formats": named, "grammar": GRAMMAR, "elements": listed}, indent=2))
        return
    lines = [(row["name"], f"{row['bits_per_weight']:.2f}", row["about"]) for row in named]
    footnote = "Bits include the scales of a {} x {} weight.".format(*_EXAMPLE_WEIGHT.shape)
    typer.echo(Table(("format", "bits/weight", "about"), ["bits/weight"], lines, [footnote]))
    typer.echo(f"\nOr write your own: {GRAMMAR}\n")
    lines = [(f"{family}1..{family}8", "1..8", "") for family in FAMILIES]
    others = (name for name in ELEMENTS if name[:-1] not in FAMILIES)
    lines += [(name, str(ELEMENTS[name].bits), ", ".join(aliases_of(name))) for name in others]
    typer.echo(Table(("element", "bits", "also called"), ["bits"], lines))


@app.command()
def doctor(as_json: AsJson = False) -> None:
    """Check each kernel's bits and speed on this machine. A wrong bit gives exit status 1."""
    with _errors_as_one_line():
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


def _quantizes(rule: Rule | Format) -> bool:
    return not isinstance(rule, Rule) or rule.format is not None


def _with_scaling(plan: LeafPlan, scaling: Any) -> LeafPlan:
    if not plan.quantizes or plan.rule is None or plan.rule.scaling:
        return plan
    return dataclasses.replace(plan, rule=dataclasses.replace(plan.rule, scaling=scaling))


def _rules_for_budget(
    converter: Converter,
    given: list[Any],
    bits: float,
    exporter: Exporter | None,
    scaling: Any,
    on_text: TextModel | None,
) -> list[Rule]:
    """Reads each weight once, to measure its error in every format."""
    own = FORMATS_FOR_FIT if on_text else DEFAULT_FORMATS
    formats = list(map(Format.parse, exporter.budget_formats if exporter else own))
    plans = converter.plan([*given, formats[0]], on_text.findings if on_text else None)
    fisher = {}
    if on_text:
        data = on_text.fn, list(on_text.batches[:_PLANNED_WINDOWS])
        fisher = fisher_diagonal(*data, plans, converter.structure_of(plans), given)
    total = sum(plan.leaf.value.nbytes for plan in plans if plan.quantizes)
    with progress_bar("Planning", total) as advance:

        def read(x: Any) -> Any:
            advance(x.nbytes)
            return read_all(x)

        family = exporter.format_family if exporter else str
        asked: Any = scaling.value if scaling else "mse"
        return choose_formats(plans, bits, formats, given, asked, fisher, read, family)


def _as_options(format: str, paths: list[str]) -> str:
    return " ".join(f"--rule {shlex.quote(printable(path) + '=' + format)}" for path in paths)


def _as_rule_options(
    paths: Sequence[str], family: Any, option: str, rules: Sequence[tuple[str, str | None]]
) -> str:
    """For whole families of weights. The activations of one that is in floats are not rounded."""
    formats = {family(path): format or "none" for path, format in rules}
    taken = (path for path in dict.fromkeys(paths) if family(path) in formats)
    options = (f"{printable(glob.escape(path))}={formats[family(path)]}" for path in taken)
    return "convert with " + " ".join(f"--rule {shlex.quote(each)}" for each in options)


@contextlib.contextmanager
def _exiting_on_signals() -> Iterator[Callable[[], None]]:
    """Turns Ctrl-C and SIGTERM into SystemExit, so that the unfinished draft is removed.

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
def _errors_as_one_line() -> Iterator[None]:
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
def _warnings_as_lines() -> Iterator[None]:
    """Shown once each, and only on success, so that an error stands alone."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        yield
    for text in dict.fromkeys(_one_line(warning.message) for warning in caught):
        typer.echo(f"warning: {text}", err=True)


def _one_line(message: object) -> str:
    """A name from a file may hold escape codes."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in " ".join(str(message).split()))
