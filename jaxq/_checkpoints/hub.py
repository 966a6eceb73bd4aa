"""Sources on the Hugging Face Hub."""

import pathlib

_SCHEME = "hf://"


def local_file(source: str) -> pathlib.Path:
    """A local path as it is; `hf://owner/model[/file]` after downloading it to the Hub's cache."""
    if not source.startswith(_SCHEME):
        return pathlib.Path(source)
    owner, model, name = [*source.removeprefix(_SCHEME).split("/", 2), "", ""][:3]
    if not owner or not model:
        raise ValueError(f"{source!r} names no model; write hf://OWNER/MODEL")
    try:
        from huggingface_hub import errors, hf_hub_download
    except ImportError:
        raise ImportError(
            'hf:// needs the hub extra; run `pip install ".[hub]"` in the jaxq checkout'
        ) from None
    name = name or "model.safetensors"
    try:
        return pathlib.Path(hf_hub_download(f"{owner}/{model}", name))
    except (OSError, errors.EntryNotFoundError) as error:
        raise FileNotFoundError(
            f"cannot download {name} from {owner}/{model}; check the name and your access, or "
            f"name another file as hf://OWNER/MODEL/FILE ({error})"
        ) from None
