"""Files from `export_model`, beside each runtime's own quantizer on the same float model."""

import functools
import pathlib
import tempfile
import time
from typing import Annotated

import jax
import llama_model
import minilm_model
import numpy as np
import onnx
import onnxruntime
import resnet_model
import typer
from ai_edge_litert import interpreter
from huggingface_hub import hf_hub_download
from measure import against, print_table, race
from onnxruntime import quantization
from onnxruntime.quantization import matmul_nbits_quantizer
from published import load_variables, tokenizer_of
from resnet import crops
from tokenizers import Tokenizer
from vit_whisper_models import vit, whisper

import jaxq

app = typer.Typer(help=__doc__)
File = Annotated[pathlib.Path, typer.Argument(exists=True, dir_okay=False)]
Files = Annotated[list[pathlib.Path], typer.Argument(exists=True, dir_okay=False)]
SCRATCH = tempfile.TemporaryDirectory()
FOLDER = pathlib.Path(SCRATCH.name)


def opened(path):
    """On one thread, and otherwise with the runtime's default options."""
    if path.suffix == ".tflite":
        runner = interpreter.Interpreter(str(path), num_threads=1).get_signature_runner()

        given, taken = (
            runner.get_input_details()["input_0"],
            runner.get_output_details()["output_0"],
        )

        def run(first, *rest):
            scale, zero = given["quantization"]  # LiteRT's own static files take and give bytes
            first = np.rint(first / scale + zero).clip(-128, 127).astype("i1") if scale else first
            results = runner(**{f"input_{i}": x for i, x in enumerate([first, *rest])})
            first, *rest = (results[f"output_{i}"] for i in range(len(results)))
            scale, zero = taken["quantization"]
            return [(first.astype("f4") - zero) * scale if scale else first, *rest]

        return run
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    return lambda *xs: session.run(None, {f"input_{i}": x for i, x in enumerate(xs)})


def smollm2_step():
    model, tokens = llama_model.Llama(), np.ones(1, np.int32)
    return model.apply, (tokens, model.empty_cache(64), np.int32(0))


@app.command()
def agreement():
    """Five models in ONNX with float activations: their agreement with jaxq, and their size."""
    rng, rows = np.random.default_rng(0), []
    image, tokens = (
        rng.standard_normal((1, 3, 224, 224), "f4"),
        rng.integers(999, 9999, (1, 32), "i4"),
    )
    sound = rng.standard_normal((1, 80, 3000), "f4") / 3
    for name, module, format, apply, args in [
        ("ResNet-18", resnet_model, "int8", resnet_model.apply, [image]),
        ("MiniLM", minilm_model, "int4-g32", minilm_model.apply, [tokens]),
        ("ViT", vit, "int4-g32", vit.apply, [image]),
        ("Whisper-tiny", whisper, "int4-g32", whisper.apply, [sound, tokens]),
        ("SmolLM2, a step", llama_model, "int4-g32", *smollm2_step()),
    ]:
        params = load_variables(module)
        has_words = any("embed_tokens" in k or "word_" in k for k in params.get("params", params))
        rules = [
            jaxq.Rule("*word_embeddings*" if module is minilm_model else "*embed_tokens*", format)
        ]
        trace = functools.partial(lambda apply, args, tree: apply(tree, *args), apply, args)
        params = jaxq.quantize_tree(params, [*rules * has_words, format], trace=trace)
        start = time.perf_counter()
        result = jaxq.export_model(FOLDER / "model.onnx", apply, params, *args)
        seconds, packed = (
            time.perf_counter() - start,
            sum(x.nbytes for x in jax.tree.leaves(params)),
        )
        attention = sum(node.op_type == "Attention" for node in onnx.load(result.path).graph.node)
        figures = (
            against(result.sqnr_db, at_least=100, unit=""),
            against(result.nbytes / packed, at_most=1.15),
        )
        rows.append((name, format, result.nbytes / 1e6, *figures, attention, seconds))
    headings = (
        "model",
        "format",
        "MB",
        "dB from jaxq",
        "size / packed",
        "Attention nodes",
        "seconds",
    )
    print_table("ONNX with float activations", headings, rows)


@app.command()
def generate(prompt: str = "The capital of France is", count: int = 12):
    """SmolLM2's greedy tokens in jaxq and in both runtimes."""
    (apply, args), tokenizer, format = smollm2_step(), tokenizer_of(llama_model), "int4-g32-bf16"
    params = jaxq.quantize_tree(
        load_variables(llama_model), [jaxq.Rule("*embedding", format), format]
    )
    served, structure = jax.jit(jaxq.with_qarrays(apply)), jax.tree.structure(args)
    steps = {"jaxq": lambda *xs: jax.tree.leaves(served(params, *structure.unflatten(xs)))}
    for name, activations in ("a.onnx", None), ("b.onnx", "int8"), ("c.tflite", "int8"):
        result = jaxq.export_model(FOLDER / name, apply, params, *args, activations=activations)
        steps[f"{result.path.suffix}, {activations or 'float'} activations"] = opened(result.path)
    rows, first = [], None
    for name, step in steps.items():
        tokens, cache = (
            list(tokenizer.encode(prompt).ids),
            map(np.asarray, jax.tree.leaves(args[1])),
        )
        for position in range(len(tokens) + count - 1):
            inputs = np.int32([tokens[position]]), *cache, np.array(position, np.int32)
            logits, *cache = step(*inputs)
            tokens += [int(logits.argmax())] * (position == len(tokens) - 1)
        milliseconds = race({name: functools.partial(step, *inputs)}, 9)[name]
        rows.append(
            (
                name,
                repr(tokenizer.decode(tokens)),
                tokens == (first := first or tokens),
                milliseconds,
            )
        )
    print_table(f"SmolLM2 in {format}", ("runtime", "text", "jaxq's tokens", "ms a token"), rows)


class Reader(quantization.CalibrationDataReader):
    def __init__(self, batches):
        self.feeds = ({"input_0": x} for x in batches)

    def get_next(self):
        return next(self.feeds, None)


def by_litert(floats, path, recipe, batches=None):
    from litert_quantizer import quantizer
    from litert_quantizer import recipe as recipes

    own = quantizer.Quantizer(str(floats), getattr(recipes, recipe)())
    feeds = {"serving_default": [{"input_0": x} for x in batches]} if batches is not None else None
    path.write_bytes(own.quantize(feeds and own.calibrate(feeds)).quantized_model)


def contest(title, apply, params, held_out, files, rounds):
    """`files` are the float one, the runtime's own and jaxq's, for each runtime."""
    exact = np.concatenate([jax.jit(apply)(params, x) for x in held_out])
    rows = []
    for paths in files:
        runs = [opened(path) for path in paths]
        results = (np.concatenate([run(x)[0] for x in held_out]) for run in runs[1:])
        theirs, ours = (
            10 * np.log10(exact.var(1).mean() / (y - exact).var(1).mean()) for y in results
        )
        ms = race({i: functools.partial(run, held_out[0]) for i, run in enumerate(runs)}, rounds)
        figures = against(ours - theirs, at_least=5, unit=""), against(ms[2] / ms[1], at_most=1.1)
        sizes = (path.stat().st_size / 1e6 for path in paths[1:])
        rows.append(
            (paths[0].suffix, float(theirs), float(ours), *figures, against(ms[2] / ms[0]), *sizes)
        )
    headings = "its dB", "jaxq's dB", "gain", "time / its", "time / float", "its MB", "jaxq's MB"
    print_table(title, ("runtime", *headings), rows)


def three_files(suffix):
    return [FOLDER / f"{name}{suffix}" for name in ("float", "theirs", "ours")]


@app.command()
def resnet(photographs: Files, count: int = 64, rounds: int = 31):
    """ResNet-18 in full int8. Every second photograph calibrates, and the others are scored."""
    params, apply = load_variables(resnet_model), resnet_model.apply
    batches, held_out = crops(photographs[::2], count), crops(photographs[1::2], count)
    files = three_files(".onnx"), three_files(".tflite")
    for floats, theirs, _ in files:
        jaxq.export_model(floats, apply, params, batches[0])
        if floats.suffix == ".tflite":
            by_litert(floats, theirs, "static_wi8_ai8", batches)
            continue
        settings = {"per_channel": True, "activation_type": quantization.QuantType.QUInt8}
        quantization.quantize_static(as_plain_onnx(floats), theirs, Reader(batches), **settings)
    # Seven bits are the most that onnxruntime's fastest kernels for AVX2 multiply exactly.
    for format, chosen in ("int8", files), ("int7", files[:1]):
        names = "conv?", "downsample.0", "fc"
        rules = [jaxq.Rule(f"*{name}.weight", format, scaling="range") for name in names]
        fitted = jaxq.fit(apply, params, rules, batches, activations="uint8-asym")
        seen = jaxq.calibrate(apply, fitted, batches, hessians=False)
        for *_, ours in chosen:
            options = {"activations": "uint8-asym", "calibration": seen}
            jaxq.export_model(ours, apply, fitted, batches[0], **options)
        title = f"ResNet-18 in integers, with {format} weights, on {count} crops"
        contest(title, apply, params, held_out, chosen, rounds)


def as_plain_onnx(path):
    """With its constants folded, as onnxruntime's quantizers expect."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(FOLDER / "plain.onnx")
    onnxruntime.InferenceSession(path, options, disabled_optimizers=["MatMulAddFusion"])
    return onnx.load(options.optimized_model_filepath)


@app.command()
def minilm(text: File, count: int = 32, rounds: int = 31):
    """MiniLM in int4, embeddings included, on windows of 128 tokens."""
    params, apply = load_variables(minilm_model), minilm_model.apply
    tokenizer = Tokenizer.from_file(hf_hub_download(minilm_model.REPOSITORY, "tokenizer.json"))
    tokenizer = tokenizer.compile()
    paragraphs = [line for line in text.read_text("utf-8-sig").splitlines() if len(line) > 800]
    ids = [tokenizer.encode(line).ids[:128] for line in paragraphs[: 3 * count]]
    windows = np.array([[*row, *[0] * (128 - len(row))] for row in ids], np.int32)[:, None]
    batches, held_out, files = (
        windows[count:],
        windows[:count],
        (three_files(".onnx"), three_files(".tflite")),
    )
    for floats, theirs, ours in files:
        is_onnx = floats.suffix == ".onnx"
        format, scaling = ("int4-g32", "mse") if is_onnx else ("int4-g32-bf16", "range")
        patterns = "*word_embeddings*", "*dense.weight", "*attention.self.*.weight"
        rules = [jaxq.Rule(pattern, format, scaling=scaling) for pattern in patterns]
        fitted = jaxq.fit(apply, params, rules, batches)
        jaxq.export_model(floats, apply, params, batches[0])
        jaxq.export_model(ours, apply, fitted, batches[0], activations="int8")
        if not is_onnx:
            by_litert(floats, theirs, "dynamic_wi4b32_afp32")
            continue
        settings = {"block_size": 32, "is_symmetric": True, "accuracy_level": 4}
        own = matmul_nbits_quantizer.MatMulNBitsQuantizer(
            as_plain_onnx(floats), op_types_to_quantize=("MatMul", "Gather"), **settings
        )
        own.process()
        own.model.save_model_to_file(str(theirs))
    contest(f"MiniLM in int4, on {count} paragraphs", apply, params, held_out, files, rounds)


if __name__ == "__main__":
    app()
