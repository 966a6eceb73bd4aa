"""The exporters, by the name that `to` gives them."""

from jaxq._checkpoints.destination import FolderKind
from jaxq._checkpoints.exporters import compressed_tensors_model, gguf_model, hf_base, hf_modules
from jaxq._checkpoints.exporters.exporter import Exporter

EXPORTERS = {
    "compressed-tensors": Exporter(
        hf_base.open_base,
        compressed_tensors_model.adapted,
        compressed_tensors_model.exported,
        ("int4-g64-bf16", "int4-g32-bf16", "int8-bf16"),
        prepared=compressed_tensors_model.prepared,
        family=hf_modules.format_family,
        options=("base", "activations", "calibration", "engine"),
        folder=FolderKind(hf_base.WEIGHTS_FILE, hf_base.weight_files, hf_base.own_files),
    ),
    "gguf": Exporter(
        gguf_model.open_base,
        gguf_model.adapted,
        gguf_model.exported,
        ("int4-g32-f16", "int5-g32-f16", "int8-g32-f16"),
        is_own=gguf_model.is_own,
    ),
}
