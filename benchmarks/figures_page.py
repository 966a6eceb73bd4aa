"""Writes the tables that `figures.py` recorded into docs/performance.md, and draws its plots."""

import json
import pathlib
import re

import numpy as np
from matplotlib.figure import Figure

DOCS = pathlib.Path(__file__).parent.parent / "docs"
LAYOUTS = {"inputs x outputs": "navy", "outputs x inputs": "cornflowerblue"}
METHODS = {
    "round": ("rounding", "silver"),
    "mse": ("scale search", "lightsteelblue"),
    "gptq": ("GPTQ", "cornflowerblue"),
    "fit": ("fit", "navy"),
    "Qwix": ("Qwix's rounding", "navajowhite"),
    "Qwix gptq": ("Qwix's GPTQ", "darkorange"),
}


def recorded(folder, name):
    """A benchmark's tables, each as a list of rows by heading, without the targets."""

    def cell(x):
        return re.sub(r" \([<>]= .*\)$", "", x) if isinstance(x, str) else x

    tables = map(json.loads, (folder / f"{name}.jsonl").read_text("utf-8").splitlines())
    return [
        [dict(zip(table["headings"], map(cell, row), strict=True)) for row in table["rows"]]
        for table in tables
    ]


def number(cell):
    return float(re.match(r"[\d.]+", str(cell))[0])


def markdown(rows, columns):
    """`columns` has the page's heading for each of the benchmark's that it shows."""

    def text(x):
        return f"{x:.{0 if x >= 100 else 1 if x >= 10 else 2}f}" if isinstance(x, float) else str(x)

    lines = [columns.values(), *([text(row[key]) for key in columns] for row in rows)]
    lines = [f"| {' | '.join(line)} |" for line in lines]
    return "\n".join([lines[0], "|---" * len(columns) + "|", *lines[1:]])


def bars(axes, title, labels, series, unit="x"):
    """A group of bars for each label, with one from each series."""
    height = 0.8 / len(series)
    for i, (name, (color, cells)) in enumerate(series.items()):
        values, places = [*map(number, cells)], np.arange(len(labels)) + height * (i + 0.5) - 0.4
        drawn = axes.barh(places, values, height, color=color, label=name)
        texts = [f" {x:.2f}x" if unit == "x" else f" {x:.{int(x < 100)}f}{unit}" for x in values]
        axes.bar_label(drawn, texts, fontsize=8)
    label_axes(axes, title, labels, x=0.25)


def label_axes(axes, title, labels, **margins):
    axes.set(yticks=range(len(labels)), yticklabels=labels, xticks=[])
    axes.set_title(title, fontsize=10)
    axes.margins(**margins)
    axes.invert_yaxis()
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def plot(name, count, height, draw):
    figure = Figure(figsize=(9, height), layout="constrained")
    panels = figure.subplots(1, count, squeeze=False)[0]
    draw(*panels)
    handles, labels = panels[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=len(labels), frameon=False)
    figure.savefig(DOCS / name, dpi=100)


def plot_accuracy(methods, formats):
    rows = [row for row in methods if row["method"]]
    rows += [row | {"weights": row["format"]} for row in formats if row["method"] == "fit"]
    rows.sort(key=lambda row: -number(row["KL"]))

    def draw(axes):
        for method, (label, color) in METHODS.items():
            own = {i: row for i, row in enumerate(rows) if row["method"] == method}
            values = [number(row["KL"]) for row in own.values()]
            texts = (
                f" {x:.3f} ({row['perplexity']:.1f})"
                for x, row in zip(values, own.values(), strict=True)
            )
            axes.bar_label(
                axes.barh([*own], values, color=color, label=label), [*texts], fontsize=8
            )
        labels = [f"{row['weights']}, {row['bits']:.2f} bits" for row in rows]
        title = "KL divergence from the float model (and perplexity)"
        label_axes(axes, title, labels, x=0.15, y=0.01)

    plot("accuracy.png", 1, 5.5, draw)


def plot_decoding(tables):
    titles = "A token in its own call", "A token in a compiled loop", "A prompt of 256 tokens"

    def draw(*panels):
        for axes, title, (peer, *rows) in zip(panels, titles, tables, strict=True):
            series = {"llama.cpp, Q4_0": ("darkorange", [peer["ms"]] * 2)}
            colors = {
                "float32": "silver",
                "jaxq": "cornflowerblue",
                "jaxq, int8 activations": "navy",
            }
            for name, color in colors.items():
                series[name] = color, [row["ms"] for row in rows if row["runtime"] == name]
            layers = list(dict.fromkeys(row["layers"] for row in rows))
            bars(axes, title, layers, series, " ms")

    plot("decoding.png", 3, 2.8, draw)


def plot_products(onnxruntime, dense):
    def draw(*panels):
        for axes, count in zip(panels, (1, 8, 256), strict=True):
            rows = [row for row in onnxruntime + dense if row["rows"] == count]
            labels = [row.get("format") or f"int4-g32, {row['x']} rows" for row in rows]
            series = {
                name: (color, [row[f"axis {axis} ms"] / row["dense ms"] for row in rows])
                for axis, (name, color) in enumerate(LAYOUTS.items())
            }
            bars(axes, f"{count} row{'s' * (count > 1)}", labels, series)
            axes.set_xlim(0, max(1.2, axes.dataLim.x1 * 1.2))  # so that the panels compare
            axes.tick_params(labelleft=count == 1)

    plot("products.png", 3, 4, draw)


def blocks(folder):
    """The page's generated text, by the name in its marker. It draws the plots too."""
    (methods,), (formats,) = recorded(folder, "methods"), recorded(folder, "formats")
    onnxruntime, dense, _ = recorded(folder, "matmul")
    plot_accuracy(methods, formats)
    plot_decoding(recorded(folder, "smollm2"))
    plot_products(onnxruntime, dense)
    versions = json.loads((folder / "versions.json").read_bytes())
    names = {".onnx": "ONNX", ".tflite": "LiteRT"}
    models = "ResNet-18, int8", "ResNet-18, int7", "MiniLM, int4"
    tables = recorded(folder, "export resnet") + recorded(folder, "export minilm")
    exports = [
        row | {"model": model, "runtime": names[row["runtime"]]}
        for model, rows in zip(models, tables, strict=True)
        for row in rows
    ]
    added = recorded(folder, "importing")[0][0]
    return {
        "versions": ", ".join(f"{name} {version}" for name, version in versions.items()) + ".",
        "perplexity": f"The float model's perplexity is {methods[0]['perplexity']:.1f}.",
        "importing": f"`import jaxq` adds {added['jaxq adds']} s to JAX's {added['jax']:.2f} s.",
        "exports": markdown(exports, COLUMNS["exports"]),
        **{x: markdown(recorded(folder, x)[0], COLUMNS[x]) for x in COLUMNS if x != "exports"},
    }


def headed(*headings, **renamed):
    return {each: each[0].upper() + each[1:] for each in headings} | renamed


COLUMNS = {
    "activations": headed("weights, activations", "method", "perplexity", "KL"),
    "gguf": headed("file", "MB", "perplexity", "increase", "KL"),
    "cache": headed("cache", "MB", "KL", "token, ms", "time / float32"),
    "tunix": headed("model", "MB", s="Seconds", time="Time / bfloat16") | headed("first call, s"),
    "matmul": headed(x="Activations", rows="Rows")
    | {"onnxruntime ms": "onnxruntime, ms"}
    | {"axis 0 / onnxruntime": "jaxq's time / that, inputs x outputs"}
    | {"axis 1 / onnxruntime": "Outputs x inputs"},
    "minilm": headed("tokens", "time / float32", "time / onnxruntime", "cosine to float32")
    | {"onnxruntime's": "onnxruntime's"},
    "resnet": headed("W8A8", "logits' SQNR, dB", "same top class", "time / float32"),
    "quantize": headed("format", "axis", "speed / Qwix", "time / cast"),
    "convert": headed("source", "GB", peak="Peak memory")
    | {"read s": "Only reading, s", "convert s": "Converting, s"},
    "exports": headed("model", "runtime", "its dB")
    | {"jaxq's dB": "jaxq's"}
    | headed("its MB")
    | {"jaxq's MB": "jaxq's"}
    | headed("time / its", "time / float"),
}


def write_page(folder):
    page = DOCS / "performance.md"
    text = page.read_text("utf-8")
    for name, block in blocks(folder).items():
        start, end = f"<!-- {name} -->\n", "\n<!-- end -->"
        before, _, rest = text.partition(start)
        text = f"{before}{start}\n{block}\n{rest[rest.index(end) :]}"
    page.write_text(text, "utf-8")
