"""ResNet-18 with int8 weights and activations, beside onnxruntime's static quantization."""

import functools
import pathlib
import tempfile
from typing import Annotated

import jax
import numpy as np
import onnx
import onnxruntime
import resnet_model
import typer
from measure import against, print_table, race
from onnxruntime import quantization
from PIL import Image
from published import load_variables

import jaxq

MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def crops(paths, count):
    """[count, 1, 3, 224, 224], of squares that span at least half of each photograph."""
    rng, found = np.random.default_rng(0), []
    for path in np.resize(paths, count):
        image = Image.open(path).convert("RGB")
        side = rng.uniform(0.5, 1) * min(image.size)
        left, top = (rng.uniform(0, length - side) for length in image.size)
        found.append(image.resize((224, 224), box=(left, top, left + side, top + side)))
    return ((np.float32(found) / 255 - MEAN) / DEVIATION).transpose(0, 3, 1, 2)[:, None]


def as_onnx(params):
    """With each batch norm folded into its convolution, as onnxruntime advises."""
    nodes, constants = [], {name: params[name] for name in ("fc.weight", "fc.bias")}

    def node(kind, *inputs, **options):
        nodes.append(onnx.helper.make_node(kind, inputs, [f"y{len(nodes)}"], **options))
        return nodes[-1].output[0]

    def conv_norm(conv, norm, x, stride=1):
        kernel = params[f"{conv}.weight"]
        factor = params[f"{norm}.weight"] / np.sqrt(params[f"{norm}.running_var"] + 1e-5)
        constants[conv] = kernel * factor[:, None, None, None]
        constants[norm] = params[f"{norm}.bias"] - factor * params[f"{norm}.running_mean"]
        return node("Conv", x, conv, norm, strides=[stride] * 2, pads=[kernel.shape[-1] // 2] * 4)

    x = node("Relu", conv_norm("conv1", "bn1", "x", 2))
    x = node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for block in (f"layer{stage}.{i}" for stage in range(1, 5) for i in range(2)):
        shrinks = f"{block}.downsample.0.weight" in params
        y = node("Relu", conv_norm(f"{block}.conv1", f"{block}.bn1", x, 1 + shrinks))
        if shrinks:
            x = conv_norm(f"{block}.downsample.0", f"{block}.downsample.1", x, 2)
        x = node("Relu", node("Add", x, conv_norm(f"{block}.conv2", f"{block}.bn2", y)))
    y = node(
        "Gemm", node("Flatten", node("GlobalAveragePool", x)), "fc.weight", "fc.bias", transB=1
    )
    inputs, outputs = (
        [onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)]
        for name, shape in (("x", [1, 3, 224, 224]), (y, [1, 1000]))
    )
    tensors = [onnx.numpy_helper.from_array(np.asarray(v), name) for name, v in constants.items()]
    graph = onnx.helper.make_graph(nodes, "resnet", inputs, outputs, tensors)
    return onnx.helper.make_model(
        graph, opset_imports=[onnx.helper.make_opsetid("", 21)], ir_version=10
    )


class Reader(quantization.CalibrationDataReader):
    def __init__(self, batches):
        self.feeds = ({"x": x} for x in batches)

    def get_next(self):
        return next(self.feeds, None)


def in_onnxruntime(params, batches, **options):
    with tempfile.TemporaryDirectory() as folder:
        path, settings = f"{folder}/model.onnx", onnxruntime.SessionOptions()
        options |= {"per_channel": True, "activation_type": quantization.QuantType.QUInt8}
        quantization.quantize_static(as_onnx(params), path, Reader(batches), **options)
        settings.add_session_config_entry("session.force_spinning_stop", "1")
        session = onnxruntime.InferenceSession(path, settings)
    return lambda x: session.run(None, {"x": x})[0]


def main(
    photographs: Annotated[list[pathlib.Path], typer.Argument(exists=True, dir_okay=False)],
    count: int = 64,
    rounds: int = 15,
):
    """Every second photograph calibrates, and the others are scored."""
    if len(photographs) < 2:
        raise typer.BadParameter("give at least two photographs")
    params, apply = load_variables(resnet_model), resnet_model.apply
    batches, held_out = crops(photographs[::2], count), crops(photographs[1::2], count)
    calibration = jaxq.calibrate(apply, params, batches, hessians=False)
    weights = jaxq.quantize_tree(params, "int8", trace=lambda tree: apply(tree, batches[0]))

    def in_jaxq(**options):
        return functools.partial(jax.jit(jaxq.with_qarrays(apply, **options)), weights)

    runs = {
        "float32": functools.partial(jax.jit(apply), params),
        "onnxruntime, static": in_onnxruntime(params, batches),
        "onnxruntime, static, products only": in_onnxruntime(
            params,
            batches,
            op_types_to_quantize=["Conv", "Gemm"],
            extra_options={"OpTypesToExcludeOutputQuantization": ["Conv", "Gemm"]},
        ),
        "jaxq, static uint8-asym": in_jaxq(activations="uint8-asym", calibration=calibration),
        "jaxq, static int8": in_jaxq(activations="int8", calibration=calibration),
        "jaxq, dynamic int8": in_jaxq(activations="int8"),
    }
    logits = {name: np.concatenate(list(map(run, held_out))) for name, run in runs.items()}
    times = race({name: functools.partial(run, held_out[0]) for name, run in runs.items()}, rounds)
    exact, rows = logits.pop("float32"), []
    signal = np.var(exact, 1).mean()  # a shift that all classes share changes no probability
    decibels = {
        name: 10 * np.log10(signal / np.var(y - exact, 1).mean()) for name, y in logits.items()
    }
    least = round(max(float(db) for name, db in decibels.items() if "onnx" in name) - 3, 1)
    for name, y in logits.items():
        quality = against(decibels[name], at_least=least if "jaxq" in name else None, unit="")
        agreement = f"{(y.argmax(1) == exact.argmax(1)).mean():.0%}"
        rows.append(
            (
                name,
                quality,
                agreement,
                times[name],
                against(times[name] / times["float32"], at_most=0.4 if "jaxq" in name else None),
            )
        )
    headings = "W8A8", "logits' SQNR, dB", "same top class", "ms", "time / float32"
    print_table(f"ResNet-18 on {count} crops", headings, rows)


if __name__ == "__main__":
    typer.run(main)
