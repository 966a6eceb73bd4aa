"""Where a checkpoint goes, and as what."""

import contextlib
import dataclasses
import os
import pathlib
import re
from collections.abc import Iterator
from typing import Any

from jaxq._checkpoints.destination import check_destination, drafting
from jaxq._checkpoints.exporters.exporter import Exporter
from jaxq._checkpoints.exporters.registry import EXPORTERS
from jaxq._checkpoints.writers import WRITERS

KINDS = (*WRITERS, *EXPORTERS)


@dataclasses.dataclass(frozen=True)
class Target:
    """`to` is one of `KINDS`. With `new_folder`, the file appears together with its folder."""

    path: pathlib.Path
    to: str
    replace: bool
    new_folder: bool = False

    @property
    def exporter(self) -> Exporter | None:
        return EXPORTERS.get(self.to)

    def check(self) -> None:
        if self.to in WRITERS:
            WRITERS[self.to].check_path(self.path)
        check_destination(*self._what_appears(), replace=self.replace)

    @contextlib.contextmanager
    def draft(self) -> Iterator[pathlib.Path]:
        self.check()
        with drafting(*self._what_appears(), replace=self.replace) as draft:
            if self.new_folder:
                draft.mkdir()
            yield draft / self.path.name if self.new_folder else draft

    def refuse_unused(self, **options: Any) -> None:
        """Takes the options that only exporters have: base, activations and calibration."""
        for option, value in options.items():
            kinds = [k for k, row in EXPORTERS.items() if row.takes_activations or option == "base"]
            if value is not None and self.to not in kinds:
                raise ValueError(
                    f"{option} applies only when writing {' or '.join(kinds)}, not {self.to}; "
                    "leave it out, or choose one of those"
                )

    def _what_appears(self) -> tuple[pathlib.Path, str | None]:
        if self.new_folder:
            return self.path.parent, self.path.name
        return self.path, _marker(self.to)


def target_of(name: str, to: str | None, *, replace: bool) -> Target:
    """Without `to`, the name's suffix tells the kind. A name that ends in a slash is a folder."""
    if (url := re.match(r"\w{2,}://", name)) and not os.path.lexists(name):
        raise ValueError(
            f"cannot write {name}: jaxq writes local paths, not {url[0]} URLs; write to this "
            "machine and upload the result, or mount the bucket"
        )
    path = pathlib.Path(os.path.expanduser(name))
    suffix = path.suffix[1:].lower()
    kind = (suffix if suffix in KINDS else "safetensors") if to is None else str(to).strip().lower()
    if kind not in KINDS:
        raise ValueError(f"cannot save to {to!r}; choose from {', '.join(KINDS)}")
    if name.endswith(("/", os.sep)) and _marker(kind) is None:
        return Target(path / f"model.{kind}", kind, replace, new_folder=not os.path.lexists(path))
    return Target(path, kind, replace)


def _marker(kind: str) -> str | None:
    return EXPORTERS[kind].marker if kind in EXPORTERS else WRITERS[kind].marker
