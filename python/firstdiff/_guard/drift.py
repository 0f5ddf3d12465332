"""Compares the ranks' digests: by one number for all of them, and one by one when that shows a difference."""

import hashlib
import struct
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .._report import Error
from .agreement import Agreement, Member, group_by

# The key of the parameter itself, beside those of its optimizer state.
PARAMETER_KEY = ""
# The sum over 65,536 ranks fits in an int64.
_TERM_BYTES = 5


class Value(NamedTuple):
    signature: str
    digest: int
    is_finite: bool


# One rank's values, by the parameter's name and then by key.
RankDigests = Mapping[str, Mapping[str, Value]]


class Comparison(NamedTuple):
    """One tensor, and its copies that must be equal."""

    agreement: Agreement
    key: str
    members: tuple[Member, ...]


@dataclass(frozen=True)
class Drift:
    """A parameter, or one tensor of its optimizer state, whose replicas differ."""

    name: str
    state: str | None
    ranks: tuple[int, ...]
    # The rank that a repair copies from, and those that differ from it.
    source: int
    odd_ranks: tuple[int, ...]
    odd_hosts: tuple[str, ...]
    has_majority: bool
    reason: str
    is_repaired: bool = False


class ReplicaDriftError(Error, RuntimeError):
    """Replicas differ. Every rank raises it at the same check."""

    def __init__(self, message: str, drifts: Sequence[Drift] = ()) -> None:
        super().__init__(message)
        self.drifts = list(drifts)


class ReplicaDriftWarning(UserWarning):
    """Replicas differ or have been repaired, or the guard cannot check them."""


def comparisons(agreements: Sequence[Agreement], digests_by_rank: Mapping[int, RankDigests]) -> Iterator[Comparison]:
    """Optimizer state is compared among the ranks that hold it, which under ZeRO is one."""
    for agreement in agreements:
        held = [
            (key, value.signature, (rank, name))
            for rank, name in agreement.members
            for key, value in digests_by_rank[rank].get(name, {}).items()
        ]
        for copies in group_by(held, lambda copy: copy[:2]):
            if len(copies) > 1:
                yield Comparison(agreement, copies[0][0], tuple(member for _, _, member in copies))


def find_drift(
    comparison: Comparison, digests_by_rank: Mapping[int, RankDigests], hosts: Mapping[int, str]
) -> Drift | None:
    values = {rank: digests_by_rank[rank][name][comparison.key] for rank, name in comparison.members}
    votes = Counter(value.digest for value in values.values())
    if len(votes) == 1:
        return None
    source = min(values, key=lambda rank: (not values[rank].is_finite, -votes[values[rank].digest], rank))
    odd = tuple(rank for rank, value in values.items() if value.digest != values[source].digest)
    return Drift(
        name=dict(comparison.members)[odd[0]],
        state=comparison.key or None,
        ranks=tuple(values),
        source=source,
        odd_ranks=odd,
        odd_hosts=tuple(hosts[rank] for rank in odd),
        has_majority=2 * len(odd) < len(values),
        reason=comparison.agreement.reason,
    )


class Checksum:
    """A term for each rank, such that the terms add up to zero when all replicas agree.

    Around each ring of replicas, a rank adds a hash of its digests under its own number, and takes away the hash of the
    same digests under the next rank's number. Equal digests cancel. So a check is one sum, whatever the model's size.
    """

    def __init__(self, rank: int, compared: Collection[Comparison]) -> None:
        self._rank = rank
        rings: dict[tuple[int, ...], list[tuple[str, str]]] = {}
        for comparison in compared:
            names = dict(comparison.members)
            if rank in names:
                rings.setdefault(tuple(names), []).append((names[rank], comparison.key))
        # The name and the key of each tensor that takes part.
        self.tensors = [tensor for tensors in rings.values() for tensor in tensors]
        self._rings = [(ring[(ring.index(rank) + 1) % len(ring)], len(tensors)) for ring, tensors in rings.items()]

    def term(self, digests: Sequence[int]) -> int:
        """From the digests of `tensors`."""
        total = start = 0
        for following, count in self._rings:
            packed = struct.pack(f"<{count}Q", *digests[start : start + count])
            total += _hash(packed, self._rank) - _hash(packed, following)
            start += count
        return total


def _hash(digests: bytes, rank: int) -> int:
    hashed = hashlib.blake2b(digests, digest_size=_TERM_BYTES, salt=rank.to_bytes(8, "little"))
    return int.from_bytes(hashed.digest(), "little")
