"""`Rule`, and which rule each leaf follows."""

import dataclasses
import difflib
import fnmatch
from collections.abc import Sequence

from jaxq._formats.format import Format
from jaxq._numerics.scales import Scaling, resolve_scaling
from jaxq._transforms.conventions import Role
from jaxq._transforms.paths import Leaf
from jaxq.dtypes._rounding import Rounding, check_rounding


@dataclasses.dataclass(frozen=True)
class Rule:
    """The format for the leaves whose path matches a pattern.

    Attributes:
        pattern: A glob over the whole "/"-joined path; `*` crosses slashes. It takes the weights
            and embeddings that it matches. To take biases or norms, it must match only those, and
            end in their name.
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
        if self.format is not None:
            try:
                object.__setattr__(self, "format", Format.parse(self.format))
                resolve_scaling(self.scaling, Format.parse(self.format))
                check_rounding(self.rounding, has_key=self.rounding == "stochastic")
            except ValueError as error:
                raise ValueError(f"rule {self.pattern!r}: {error}") from None


def format_of(rule: Rule | None) -> Format | None:
    """What a rule quantizes to, if there is a rule and it quantizes."""
    return None if rule is None or rule.format is None else Format.parse(rule.format)


Rules = Format | str | Rule | Sequence[Rule | Format | str]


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
    """The first rule that takes each leaf. A bare format takes every weight."""
    assigned: list[Rule | None] = [None] * len(leaves)
    for entry in as_entries(rules):
        if isinstance(entry, Rule):
            rule, taken = entry, _taken(entry, leaves, roles)
        else:
            rule = Rule("*", Format.parse(entry))
            taken = [i for i, role in enumerate(roles) if role is Role.WEIGHT]
        for i in taken:
            assigned[i] = assigned[i] or rule
    return assigned


def _taken(rule: Rule, leaves: Sequence[Leaf], roles: Sequence[Role]) -> list[int]:
    matched = [
        i
        for i, leaf in enumerate(leaves)
        if leaf.path == rule.pattern or fnmatch.fnmatchcase(leaf.path, rule.pattern)
    ]
    if not matched:
        raise ValueError(
            f"rule {rule.pattern!r} matches no path. A pattern must match the whole path, so try "
            f"a `*` on each side. Nearest paths: {_nearest(rule.pattern, leaves)}"
        )
    if rule.format is None:
        return matched
    taken = [i for i in matched if roles[i] in (Role.WEIGHT, Role.EMBEDDING)]
    if not taken and rule.pattern.endswith("*"):
        raise ValueError(
            f"rule {rule.pattern!r} matches no weight or embedding, only paths such as "
            f"{leaves[matched[0]].path!r} ({roles[matched[0]].value}); "
            "to quantize those, end the pattern with their name"
        )
    return taken or matched


def _nearest(pattern: str, leaves: Sequence[Leaf]) -> str:
    text = pattern.replace("*", "").lower()

    def distance(path: str) -> tuple[int, int]:
        matcher = difflib.SequenceMatcher(None, text, path.lower())
        return -matcher.find_longest_match().size, -int(100 * matcher.ratio())

    paths = sorted((leaf.path for leaf in leaves), key=distance)
    return ", ".join(map(repr, paths[:6])) or "none, as the tree is empty"
