"""Rules as a JSON file that people can edit."""

import dataclasses
import json
import os
import pathlib
from typing import Any

from jaxq._formats.format import Format
from jaxq._transforms.rules import Rule, Rules, as_entries

_MAX_BYTES = 16 << 20
_OPTIONS = {f.name: f.default for f in dataclasses.fields(Rule) if f.kw_only}


def save_rules(path: str | os.PathLike[str], rules: Rules) -> None:
    """Writes rules as a JSON list, one on each line, for `load_rules` or `jaxq convert --rules`.

    >>> import jaxq, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     jaxq.save_rules(f"{folder}/rules.json", [jaxq.Rule("*/head/*", None), "mxfp4"])
    ...     print(open(f"{folder}/rules.json").read(), jaxq.load_rules(f"{folder}/rules.json")[1])
    [
      {"pattern": "*/head/*", "format": null},
      "mxfp4"
    ]
     mxfp4
    """
    lines = (json.dumps(_described(entry), default=int) for entry in as_entries(rules))
    pathlib.Path(path).write_text("[\n  " + ",\n  ".join(lines) + "\n]\n", encoding="utf-8")


def load_rules(path: str | os.PathLike[str]) -> list[Rule | Format]:
    """Reads a JSON list of formats, and of objects with the attributes of a `Rule`."""
    with open(path, "rb") as file:
        data = file.read(_MAX_BYTES + 1)
    try:
        if len(data) > _MAX_BYTES:
            raise ValueError(f"it is over the limit of {_MAX_BYTES >> 20} MiB")
        if not isinstance(entries := json.loads(data), list):
            raise ValueError("it is not a JSON list")
        return list(map(_parsed, entries))
    except (RecursionError, TypeError, ValueError) as error:
        raise ValueError(
            f'cannot read rules from {path}: {error}; write a list such as [{{"pattern": "*mlp*", '
            '"format": "int8"}, "mxfp4"]'
        ) from None


def _described(entry: Rule | Format | str) -> Any:
    if not isinstance(entry, Rule):
        return str(Format.parse(entry))
    changed = {
        name: value for name, value in vars(entry).items() if _OPTIONS.get(name, ...) != value
    }
    return changed | {"format": entry.format and str(entry.format)}


def _parsed(entry: Any) -> Rule | Format:
    return Rule(**entry) if isinstance(entry, dict) else Format.parse(entry)
