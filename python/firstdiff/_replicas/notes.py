"""What a rank tells the others about its parameters, so that all can work out who must agree."""

import enum
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

# Rounding in bfloat16 stays under this. Gradients of different shards or batches are about 1 apart.
_NOISE = 0.02


class Role(str, enum.Enum):
    NORM = "norm"
    EMBEDDING = "embedding"
    # A framework has marked it as cut over ranks, or as not cut.
    SHARD = "shard"
    WHOLE = "whole"
    # The user has said who must agree on it.
    RULED = "ruled"
    OTHER = ""


class Claim(NamedTuple):
    """The copies that make the same claim must agree."""

    group: str
    reason: str
    is_certain: bool = True


class Gradient(NamedTuple):
    digest: int
    sketch: Sequence[float]


class Note(NamedTuple):
    rank: int
    name: str
    # Its dtype and shape and, after a bar, which shard of a DTensor it is.
    form: str
    # A digest of its value before its first update, and of that when the guard was made.
    start: int
    built: int | None = None
    is_constant: bool = False
    is_vector: bool = False
    # Both are empty for a tensor that only an optimizer holds.
    model: str = ""
    module: str = ""
    role: Role = Role.OTHER
    claims: Sequence[Claim] = ()
    # Its first gradient, unless that was zero or not finite, and the step that it came in.
    gradient: Gradient | None = None
    since: int = 0
    # It learns, but none of this rank's optimizers holds it.
    is_unstepped: bool = False

    @classmethod
    def from_json(cls, fields: Sequence[Any]) -> "Note":
        note = cls(*fields)
        gradient = note.gradient and Gradient(*note.gradient)
        return note._replace(role=Role(note.role), claims=[Claim(*claim) for claim in note.claims], gradient=gradient)


def are_close(gradients: Sequence[Gradient | None]) -> bool:
    """Whether they are one gradient, but for noise."""
    first = gradients[0]
    return first is not None and all(
        other is not None and math.dist(first.sketch, other.sketch) <= _NOISE * math.hypot(*first.sketch)
        for other in gradients
    )
