"""What would make a converted checkpoint much smaller."""

import shlex
from typing import Any

from jaxq._checkpoints.conversion import Conversion
from jaxq._checkpoints.tensor import nbytes_of
from jaxq._qarray.qarray import is_qarray
from jaxq._report.row import printable
from jaxq._trees.conventions import Role

_WORTH_MENTIONING = 0.15  # of the result's bytes


def advice_for(plan: Conversion, result: Any) -> str | None:
    """A bare format leaves embeddings alone, and in a small model they are most of what is left."""
    total = nbytes_of(result)
    tables = [
        step.leaf
        for step in plan.steps
        if step.kind.role is Role.EMBEDDING and step.rule is None
        if not is_qarray(step.leaf.value)
        if step.leaf.value.nbytes > _WORTH_MENTIONING * total
    ]
    if not tables or not any(step.quantizes for step in plan.steps):
        return None
    share = sum(leaf.value.nbytes for leaf in tables) / total
    rules = " ".join(f"--rule {shlex.quote(printable(leaf.path) + '=int8')}" for leaf in tables)
    return f"Embeddings in floats are {share:.0%} of the result. To quantize them, add {rules}"
