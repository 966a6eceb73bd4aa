"""Rules as a JSON file that people can edit."""

import collections
import contextlib
import dataclasses
import json
import os
import pathlib
from typing import Any

from jaxq._checkpoints.destination import Destination
from jaxq._formats.format import Format
from jaxq._trees.rules import Rule, Rules, as_entries

_MAX_BYTES = 16 << 20
_KEYS = [f.name for f in dataclasses.fields(Rule)]
_OPTIONS = {f.name: f.default for f in dataclasses.fields(Rule) if f.kw_only}


def save_rules(path: str | os.PathLike[str], rules: Rules, *, force: bool = False) -> None:
    """Writes rules as a JSON list, one on each line, for `load_rules` or `jaxq convert --rules`.

    It replaces a file of rules in its own layout, and with `force` any other.

    >>> import jaxq, pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "rules.json")
    ...     jaxq.save_rules(path, [jaxq.Rule("*/head/*", None), "mxfp4"])
    ...     print(path.read_text(), jaxq.load_rules(path)[1])
    [
      {"pattern": "*/head/*", "format": null},
      "mxfp4"
    ]
     mxfp4
    """
    text = _to_text(rules)
    file = pathlib.Path(os.path.expanduser(path))
    with Destination(file, "anything" if force else "own", _is_own).draft() as draft:
        draft.write_text(text, encoding="utf-8")


def _to_text(rules: Rules) -> str:
    lines = (json.dumps(_to_json(entry), default=int) for entry in as_entries(rules))
    return "[\n  " + ",\n  ".join(lines) + "\n]\n"


def _is_own(path: pathlib.Path) -> bool:
    """A JSON list has no room for a marker, so a file is jaxq's if it is formatted as jaxq's."""
    with contextlib.suppress(ValueError):
        return _to_text(load_rules(path)) == path.read_text(encoding="utf-8")
    return False


def load_rules(path: str | os.PathLike[str]) -> list[Rule | Format]:
    """Reads a JSON list of formats, and of objects with the attributes of a `Rule`.

    Values other than patterns may be in any case. The format "none" is the same as null.
    """
    with open(os.path.expanduser(path), "rb") as file:
        data = file.read(_MAX_BYTES + 1)
    try:
        if len(data) > _MAX_BYTES:
            raise ValueError(f"it is over the limit of {_MAX_BYTES >> 20} MiB")
        if not isinstance(entries := json.loads(data, object_pairs_hook=_without_duplicates), list):
            raise ValueError("it is not a JSON list")
        return list(map(_from_json, entries))
    except (RecursionError, TypeError, ValueError) as error:
        raise ValueError(
            f'cannot read rules from {path}: {error}; write a list such as [{{"pattern": "*mlp*", '
            '"format": "int8"}, "mxfp4"]'
        ) from None


def _to_json(entry: Rule | Format | str) -> Any:
    if not isinstance(entry, Rule):
        return str(Format.parse(entry))
    changed = {
        name: value for name, value in vars(entry).items() if _OPTIONS.get(name, ...) != value
    }
    return changed | {"format": entry.format and str(entry.format)}


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """`json` would keep the last of two values, and say nothing."""
    if len(entry := dict(pairs)) < len(pairs):
        [(key, _)] = collections.Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"rule {entry.get('pattern')!r:.80} has the key {key!r:.80} twice")
    return entry


def _from_json(entry: Any) -> Rule | Format:
    if not isinstance(entry, dict):
        return Rule("*", None) if entry and _normalized(entry) is None else Format.parse(entry)
    name = f"rule {entry.get('pattern', entry)!r:.80}"
    if unknown := entry.keys() - {*_KEYS}:
        raise ValueError(f"{name} has the key {min(unknown)!r:.80}; choose from {', '.join(_KEYS)}")
    if missing := {*_KEYS} - _OPTIONS.keys() - entry.keys():
        raise ValueError(f"{name} lacks the key {min(missing)!r}")
    pattern, format = entry["pattern"], _normalized(entry["format"])
    options = {key: _normalized(entry[key]) for key in _OPTIONS if entry.get(key) is not None}
    return Rule(pattern, format, **options)


def _normalized(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    return None if (text := value.strip().lower()) == "none" else text
