"""`Rule`, and which rule each leaf follows."""

import dataclasses
import difflib
import glob
import re
from collections.abc import Sequence
from fnmatch import translate

from jaxq._formats.format import Format
from jaxq._numerics.scales import Scaling, resolve_scaling
from jaxq._trees.conventions import Role
from jaxq._trees.paths import Leaf, listed
from jaxq.dtypes._codec import Rounding, check_rounding


@dataclasses.dataclass(frozen=True)
class Rule:
    """The format for the leaves whose path matches a pattern.

    Attributes:
        pattern: A glob over the whole "/"-joined path; `*` crosses slashes. It takes the weights,
            routers and embeddings that it matches. To take biases or norms, it must match only
            those, and end in their name.
        format: A `Format` or its string, or None to leave the leaves alone.
        axis: The contracted axis or axes. By default they are traced or follow convention.
        scaling: As in `quantize`.
        rounding: As in `quantize`. "stochastic" needs the `key` of `quantize_tree`.

    >>> Rule("*/embedding", "int8").format
    Format.parse('int8')
    """

    pattern: str
    format: Format | str | None
    _: dataclasses.KW_ONLY
    axis: int | tuple[int, ...] | None = None
    scaling: Scaling | None = None
    rounding: Rounding = "nearest_even"

    def __post_init__(self) -> None:
        if not isinstance(self.pattern, str):
            raise TypeError(f"a pattern is a glob string such as '*/kernel', got {self.pattern!r}")
        if isinstance(self.axis, list):
            object.__setattr__(self, "axis", tuple(self.axis))
        try:
            _check_axis(self.axis)
            if self.format is not None:
                object.__setattr__(self, "format", Format.parse(self.format))
                resolve_scaling(self.scaling, Format.parse(self.format))
                check_rounding(self.rounding, has_key=self.rounding == "stochastic")
        except (TypeError, ValueError) as error:
            raise type(error)(f"rule {self.pattern!r}: {error}") from None


Rules = Format | str | Rule | Sequence[Rule | Format | str]


def _check_axis(axis: object) -> None:
    axes = () if axis is None else axis if isinstance(axis, tuple | range) else (axis,)
    if not all(hasattr(a, "__index__") and not isinstance(a, bool) for a in axes):
        raise TypeError(f"axis is an integer or a list of them, such as 0 or [1, 2]; got {axis!r}")


def format_of(rule: Rule | None) -> Format | None:
    """What a rule quantizes to, if there is a rule and it quantizes."""
    return None if rule is None or rule.format is None else Format.parse(rule.format)


def as_entries(rules: Rules) -> Sequence[Rule | Format | str]:
    entries = [rules] if isinstance(rules, Format | str | Rule) else rules
    if not isinstance(entries, Sequence) or not all(
        isinstance(entry, Format | str | Rule) for entry in entries
    ):
        raise TypeError(
            "rules must be a format, or a sequence such as [Rule('*/embedding', 'int8'), 'int4']; "
            f"got {rules!r}"
        )
    return entries


def assign_rules(rules: Rules, leaves: Sequence[Leaf], roles: Sequence[Role]) -> list[Rule | None]:
    """The first rule that takes each leaf, at any of its paths. A bare format takes weights."""
    assigned: list[Rule | None] = [None] * len(leaves)
    firsts = [i if leaf.shares is None else leaf.shares for i, leaf in enumerate(leaves)]
    by_path: dict[str, list[int]] = {}
    for i, leaf in enumerate(leaves):
        by_path.setdefault(leaf.path, []).append(i)
    for entry in as_entries(rules):
        if isinstance(entry, Rule):
            rule, taken = entry, _taken(entry, _matching(entry.pattern, by_path), leaves, roles)
        else:
            rule = Rule("*", Format.parse(entry))
            taken = [i for i, role in enumerate(roles) if role is Role.WEIGHT]
        for i in taken:
            assigned[firsts[i]] = assigned[firsts[i]] or rule
    return [assigned[first] for first in firsts]


def _matching(pattern: str, by_path: dict[str, list[int]]) -> list[int]:
    """`plan` gives each weight a rule, so a path is looked up, not tried on every leaf."""
    unescaped = re.sub(r"\[([*?[])\]", r"\1", pattern)
    is_path = glob.escape(unescaped) == pattern
    matches = [unescaped] if is_path else filter(re.compile(translate(pattern)).match, by_path)
    paths = {pattern, *matches} & by_path.keys()  # a path with brackets may be written as it is
    return sorted(i for path in paths for i in by_path[path])


def _taken(
    rule: Rule, matched: list[int], leaves: Sequence[Leaf], roles: Sequence[Role]
) -> list[int]:
    """Of the leaves that a rule matches, the weights, or all of them if none is a weight."""
    kinds = Role.WEIGHT, Role.EMBEDDING, Role.ROUTER
    if not matched:
        weights = [leaf for leaf, role in zip(leaves, roles, strict=True) if role in kinds]
        if weights and rule.pattern[:1] == rule.pattern[-1:] == "*":
            weights.sort(key=lambda leaf: -leaf.value.size)
            paths = dict.fromkeys(re.sub(r"\b\d+\b", "*", leaf.path) for leaf in weights)
            fix = f"The weights, from the largest, are {listed(list(map(repr, paths)))}"
        else:
            fix = "A pattern must match the whole path, so try a `*` on each side. Nearest paths: "
            fix += nearest_paths(rule.pattern, leaves)
        raise ValueError(f"rule {rule.pattern!r} matches no path. {fix}")
    if rule.format is None:
        return matched
    taken = [i for i in matched if roles[i] in kinds]
    if not taken and rule.pattern.endswith("*"):
        raise ValueError(
            f"rule {rule.pattern!r} matches no weight or embedding, only paths such as "
            f"{leaves[matched[0]].path!r} ({roles[matched[0]].value}); "
            "to quantize those, end the pattern with their name"
        )
    return taken or matched


def nearest_paths(pattern: str, leaves: Sequence[Leaf]) -> str:
    text = pattern.replace("*", "").lower()

    def distance(path: str) -> tuple[int, int]:
        matcher = difflib.SequenceMatcher(None, text, path.lower())
        return -matcher.find_longest_match().size, -int(100 * matcher.ratio())

    paths = sorted((leaf.path for leaf in leaves), key=distance)
    return ", ".join(map(repr, paths[:6])) or "none, as the tree is empty"
