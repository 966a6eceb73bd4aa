"""Shortens a long list of tensors, keeping what a reader looks for."""

from collections.abc import Sequence

from jaxq._report.row import Row, split_at_numbers, worst_first

Group = list[Row]


def fold(rows: Sequence[Row], most: int | None) -> tuple[list[Group], list[Row]]:
    """At most `most` groups of like tensors, in order, and the tensors that found no place."""
    if most is None or len(rows) <= most:
        return [[row] for row in rows], []
    similar: dict[object, Group] = {}
    for row in rows:
        text = tuple(split_at_numbers(row.path)[::2])
        key = text, row.shape, row.format, row.note, row.consumed_by, row.fallbacks
        similar.setdefault(key, []).append(row)
    groups = list(similar.values())
    places = range(len(groups))
    largest = sorted(places, key=lambda i: -sum(row.nbytes for row in groups[i]))
    measured = [i for i in places if groups[i][0].sqnr_db is not None]
    worst = sorted(measured, key=lambda i: min(map(worst_first, groups[i])))
    falling_back = [i for i in largest if groups[i][0].fallbacks]
    kept = set(list(dict.fromkeys(falling_back + worst[: most // 3] + largest))[:most])
    rest = [row for i in places if i not in kept for row in groups[i]]
    return [groups[i] for i in sorted(kept)], rest


def pattern_of(group: Group) -> str:
    """The path, with a `*` for each number that differs within the group."""
    columns = zip(*(split_at_numbers(row.path) for row in group), strict=True)
    return "".join(parts[0] if len(set(parts)) == 1 else "*" for parts in columns)
