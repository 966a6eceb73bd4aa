"""The packages that only some features need."""

import importlib
from typing import Any

# By package: the extra that has it, and its requirement in pyproject.toml.
EXTRAS = {
    "ai_edge_litert": ("litert", "ai-edge-litert>=2.3"),
    "gguf": ("gguf", "gguf>=0.19"),
    "huggingface_hub": ("hub", "huggingface_hub>=0.20"),
    "matplotlib": ("plot", "matplotlib>=3.8.4"),
    "onnx": ("onnx", "onnx>=1.21"),
    "onnxruntime": ("onnx", "onnxruntime>=1.27"),
    "tokenizers": ("text", "tokenizers>=0.22"),
    "webencodings": ("text", "webencodings>=0.5.1"),
}


def import_extra(package: str, needed_by: object) -> Any:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        extra, requirement = EXTRAS[package]
        # jaxq is not on PyPI, so no command here may ask an index for it by name.
        raise ImportError(
            f'{needed_by} needs the {extra} extra; run `pip install "{requirement}"`, or '
            f'`pip install ".[{extra}]"` in the jaxq checkout'
        ) from error
