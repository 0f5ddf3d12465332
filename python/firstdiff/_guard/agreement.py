"""Which ranks must agree on which parameter. Every rank works it out from the same `ParamInfo`s.

Meshes, DDP and the user make claims. Beyond those, copies that start equal are taken for replicas, unless they look
like shards that merely start equal. Such an inference is proven when the copies also get the same gradient, and only
presumed otherwise. The guard reports a presumed agreement that breaks, and does not repair it.
"""

import ctypes
import enum
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from .._library import load
from .settings import matches

_Item = TypeVar("_Item")
# A rank, and its name for the parameter.
Member = tuple[int, str]
# Rounding in bfloat16 stays under this. Gradients of different shards or batches are about 1 apart.
_NOISE = 0.02
_SAME_START = "they started equal"
_NEAR_START = "they were nearly equal when first seen"
_SAME_GRADIENT = "they started equal and got the same gradient"


class Role(str, enum.Enum):
    NORM = "norm"
    EMBEDDING = "embedding"
    EXPERT = "expert"
    # A framework has marked it as cut over ranks, or as not cut.
    SHARD = "shard"
    WHOLE = "whole"
    # The user has said who must agree on it.
    USER_DEFINED = "ruled"
    OTHER = ""


class Claim(NamedTuple):
    """The copies that make the same claim must agree."""

    group: str
    reason: str
    is_certain: bool = True


class Gradient(NamedTuple):
    digest: int
    sketch: Sequence[float]


class ParamInfo(NamedTuple):
    """What a rank tells the others about one of its parameters."""

    rank: int
    name: str
    # Its dtype and shape and, after a bar, which shard of a DTensor it is.
    signature: str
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
    # Of its start, if that looks random.
    start_sketch: Sequence[float] = ()
    # Its `start` is that of another rank, which it is close to.
    is_near: bool = False
    shape: Sequence[int] = ()
    # It gets its master's update only after the step has returned.
    is_updated_late: bool = False

    @classmethod
    def from_json(cls, fields: Sequence[Any]) -> "ParamInfo":
        info = cls(*fields)
        gradient = info.gradient and Gradient(*info.gradient)
        return info._replace(role=Role(info.role), claims=[Claim(*claim) for claim in info.claims], gradient=gradient)


def are_close(gradients: Sequence[Gradient | None]) -> bool:
    """Whether they are one gradient, but for noise."""
    first = gradients[0]
    return first is not None and all(
        other is not None and math.dist(first.sketch, other.sketch) <= _NOISE * math.hypot(*first.sketch)
        for other in gradients
    )


@dataclass(frozen=True)
class Agreement:
    members: tuple[Member, ...]
    reason: str
    is_proven: bool
    # The step from which all its members have had gradients.
    since: int


class Plan(NamedTuple):
    # Presumed agreements come first, and may contain proven ones.
    agreements: list[Agreement]
    # Parameters that start equal on some ranks, and are taken for shards there.
    assumed_shards: list[str]
    # The job spreads each update after the optimizer's step, as ZeRO does, so replicas differ just then.
    syncs_after_step: bool


class _Link(NamedTuple):
    copies: Sequence[ParamInfo]
    reason: str
    is_proven: bool


def group_by(items: Iterable[_Item], key: Callable[[_Item], Hashable]) -> list[list[_Item]]:
    bins = defaultdict(list)
    for item in items:
        bins[key(item)].append(item)
    return list(bins.values())


def _share_gradient(copies: Sequence[ParamInfo]) -> bool:
    digests = {copy.gradient and copy.gradient.digest for copy in copies}
    return len(digests) == 1 and None not in digests


def _ranks(copies: Iterable[ParamInfo]) -> frozenset[int]:
    return frozenset(copy.rank for copy in copies)


def _with_starts(infos: Sequence[ParamInfo]) -> Iterator[ParamInfo]:
    """Values that changed on every rank after the guard was made were loaded. A change on some ranks is a drift."""
    for copies in group_by(infos, lambda info: (info.name, info.signature, info.built)):
        kept = next((copy for copy in copies if copy.start == copy.built), None)
        for copy in copies:
            yield copy._replace(start=kept.start, is_constant=kept.is_constant) if kept else copy


def _is_near(a: ParamInfo, b: ParamInfo) -> bool:
    size = math.hypot(*a.start_sketch)
    return bool(size and load().fd_is_near_start(ctypes.c_double(math.dist(a.start_sketch, b.start_sketch) / size)))


def _with_near_starts(infos: Sequence[ParamInfo]) -> Iterator[ParamInfo]:
    """Copies may have drifted before they were first seen, as in a job that was resumed."""
    for copies in group_by(infos, lambda info: (info.name, info.signature)):
        distinct: dict[int, ParamInfo] = {}
        for copy in copies:
            if copy.start_sketch and copy.start not in distinct and copy.role not in (Role.SHARD, Role.EXPERT):
                if near := next((other for other in distinct.values() if _is_near(other, copy)), None):
                    yield copy._replace(start=near.start, is_near=True)
                    continue
                distinct[copy.start] = copy
            yield copy


def _claimed(infos: Sequence[ParamInfo]) -> Iterator[_Link]:
    claims = [(info, claim) for info in infos for claim in info.claims]
    for same in group_by(claims, lambda pair: (pair[0].name, pair[0].signature, pair[1].group)):
        copies, claim = [info for info, _ in same], same[0][1]
        yield _Link(copies, claim.reason, claim.is_certain or len({copy.start for copy in copies}) == 1)


def _tied(infos: Sequence[ParamInfo], ties: Sequence[Sequence[str]]) -> Iterator[_Link]:
    """The n-th rank of a stage is tied to the n-th rank of each other stage."""
    for tie in ties:
        stages = [holders for name in tie if (holders := [info for info in infos if matches(info.name, [name])])]
        for copies in zip(*stages, strict=False):
            if len(_ranks(copies)) == len(copies):
                yield _Link(copies, "you said that they are tied", True)


class _Inference:
    def __init__(self, infos: Sequence[ParamInfo], peers: Mapping[int, Sequence[int]]) -> None:
        self._infos = [info for info in infos if info.role != Role.USER_DEFINED]
        self._peers = peers
        self._models = group_by(infos, lambda info: (info.rank, info.model))
        # Ranks with the same layout hold the same layers. With the same values too, they hold the same shards.
        self._layouts = self._numbered(self._models, lambda info: (info.name, info.signature.partition("|")[0]))
        self._values = self._numbered(self._models, lambda info: None if info.is_constant else info.start)
        modules = group_by(infos, lambda info: (info.rank, info.model, info.module))
        self._siblings = self._numbered(modules, lambda info: None if info.is_constant else info.start)
        self._modules = {(info.rank, info.name): module for module in modules for info in module}
        self._has_models = any(info.model for info in infos)
        self._whole_vectors: dict[frozenset[int], dict[str, int]] = defaultdict(dict)
        self.assumed_shards: list[Sequence[ParamInfo]] = []

    @staticmethod
    def _numbered(groups: Iterable[Sequence[ParamInfo]], trait: Callable[[ParamInfo], Hashable]) -> dict[Member, int]:
        """Numbers each member by its group. Two groups get the same number if their members have the same traits."""
        numbers: dict[Hashable, int] = {}
        numbered = {}
        for group in groups:
            number = numbers.setdefault(tuple(map(trait, group)), len(numbers))
            numbered.update(dict.fromkeys(((info.rank, info.name) for info in group), number))
        return numbered

    @staticmethod
    def _by(numbers: Mapping[Member, int], copies: Sequence[ParamInfo]) -> list[list[ParamInfo]]:
        return group_by(copies, lambda copy: numbers[copy.rank, copy.name])

    def _spans_stages(self, copies: Sequence[ParamInfo]) -> bool:
        ranks = _ranks(copies)
        return len(self._by(self._layouts, copies)) > 1 or any(ranks.intersection(self._peers[rank]) for rank in ranks)

    def _look_like_replicas(self, copies: Sequence[ParamInfo], holders: int) -> bool:
        first = copies[0]
        if self._spans_stages(copies) or (self._has_models and not first.model):
            return False
        holds_shards = len(self._by(self._values, copies)) > 1
        if first.role == Role.EXPERT:
            return False
        if first.role == Role.SHARD:
            # If every rank has these values, all shards came from one seed.
            return len(copies) < holders and not holds_shards
        if not holds_shards or first.role == Role.WHOLE:
            return True
        if len(self._by(self._siblings, copies)) > 1:
            return first.is_constant and self._is_as_wide_as_model(copies)
        if not first.is_constant:
            return True
        return first.is_vector and first.signature in self._whole_vectors[_ranks(copies)]

    def _is_as_wide_as_model(self, copies: Sequence[ParamInfo]) -> bool:
        """As a row-parallel layer's bias is. Beside a square shard, a column-parallel one has that width too."""
        first, whole = copies[0], self._whole_vectors[_ranks(copies)]
        width = whole.get(first.signature)
        is_ambiguous = any(list(other.shape) == [width, width] for other in self._modules[first.rank, first.name])
        return bool(width) and width == max(whole.values()) and not is_ambiguous

    def _infer_links(self, copies: Sequence[ParamInfo], holders: int) -> Iterator[_Link]:
        """`copies` start equal, and `holders` ranks have a parameter of that name."""
        if len(copies) < 2:
            return
        parts = self._by(self._values, copies)
        # Where residual branches start as zeros, the biases of all stages get one gradient.
        may_coincide = copies[0].is_constant and len(parts) > 1 and self._spans_stages(copies)
        is_likely = self._look_like_replicas(copies, holders)
        if is_likely and any(copy.is_near for copy in copies):
            yield _Link(copies, _NEAR_START, _share_gradient(copies))
        elif (_share_gradient(copies) and not may_coincide) or (is_likely and are_close([c.gradient for c in copies])):
            yield _Link(copies, _SAME_GRADIENT, True)
        elif is_likely:
            yield _Link(copies, _SAME_START, False)
        elif len(parts) > 1:
            self.assumed_shards.append(copies)
            for part in parts:
                yield from self._infer_links(part, holders)
        else:
            self.assumed_shards.append(copies)
            for part in group_by(copies, lambda copy: copy.gradient and copy.gradient.digest):
                yield _Link(part if _share_gradient(part) else (), _SAME_GRADIENT, True)

    def equal_starts(self) -> Iterator[_Link]:
        classes = [
            (copies, len(holders))
            for holders in group_by(self._infos, lambda info: (info.name, info.signature))
            for copies in group_by(holders, lambda info: info.start)
        ]
        for copies, _ in classes:
            if copies[0].is_vector and (copies[0].role == Role.NORM or are_close([copy.gradient for copy in copies])):
                self._whole_vectors[_ranks(copies)][copies[0].signature] = math.prod(copies[0].shape)
        for copies, holders in classes:
            yield from self._infer_links(copies, holders)

    def tied_weights(self) -> Iterator[_Link]:
        """Stages that are built from one seed start equal too, so a tie takes an embedding or a shared gradient."""
        varied = (info for info in self._infos if info.model and not info.is_constant and info.role != Role.EXPERT)
        for copies in group_by(varied, lambda info: (info.signature, info.start)):
            if len(_ranks(copies)) == len(copies) and self._spans_stages(copies):
                is_proven = _share_gradient(copies)
                if is_proven or any(copy.role == Role.EMBEDDING for copy in copies):
                    yield _Link(copies, "they are tied across stages", is_proven)

    def shared_gradients(self) -> Iterator[_Link]:
        """Ranks that share all their gradients train one model, even if they forgot to start it equal."""
        models = (
            [info for info in model if info.gradient and info.role != Role.USER_DEFINED] for model in self._models
        )
        for same in group_by(
            models, lambda model: tuple((n.name, n.signature, n.gradient and n.gradient.digest) for n in model)
        ):
            for copies in zip(*same, strict=True):
                if len({copy.start for copy in copies}) > 1:
                    yield _Link(copies, "all their model's gradients are the same", True)

    def is_unsynchronised_copy(self, link: _Link) -> bool:
        return len(self._by(self._values, link.copies)) == 1 and all(copy.gradient for copy in link.copies)


def _merge(links: Sequence[_Link], is_proven: bool) -> list[Agreement]:
    """Equality is transitive, so links that share a copy make one agreement."""
    parents: dict[Member, Member] = {}

    def root(info: ParamInfo) -> Member:
        member = info.rank, info.name
        while (parent := parents.setdefault(member, member)) != member:
            parents[member] = parents[parent]
            member = parent
        return member

    for link in links:
        for copy in link.copies:
            parents[root(copy)] = root(link.copies[0])
    agreements = []
    for joined in group_by(links, lambda link: root(link.copies[0])):
        copies = {(copy.rank, copy.name): copy for link in joined for copy in link.copies}
        # A link that covers them all is reason enough.
        whole = [link for link in joined if len(link.copies) == len(copies)]
        reasons = dict.fromkeys(link.reason for link in whole[:1] or joined)
        since = max(copy.since for copy in copies.values())
        agreements.append(Agreement(tuple(sorted(copies)), ", and ".join(reasons), is_proven, since))
    return agreements


def _syncs_after_step(infos: Sequence[ParamInfo], agreements: Sequence[Agreement]) -> bool:
    unstepped = {(info.rank, info.name) for info in infos if info.is_unstepped}
    has_masters = bool(unstepped) and any(not info.model for info in infos)
    has_masters |= any(info.is_updated_late for info in infos)
    return has_masters or any(0 < len(unstepped.intersection(a.members)) < len(a.members) for a in agreements)


def infer_agreements(
    infos: Sequence[ParamInfo], peers: Mapping[int, Sequence[int]], ties: Sequence[Sequence[str]] = ()
) -> Plan:
    """`peers` gives, for each rank, those that it passes activations to or from, as pipeline stages do."""
    infos = sorted(_with_starts(infos), key=lambda info: (info.rank, info.name))
    infos = sorted(_with_near_starts(infos), key=lambda info: (info.rank, info.name))
    inference = _Inference(infos, peers)
    found = [*_claimed(infos), *_tied(infos, ties)]
    found += [*inference.equal_starts(), *inference.tied_weights(), *inference.shared_gradients()]
    links = [link for link in found if len(link.copies) > 1]
    if not any(link.is_proven for link in links):
        # Nothing is shared at all, so this is no model parallelism: whole copies are training apart.
        links = [link._replace(is_proven=inference.is_unsynchronised_copy(link)) for link in links]
    proven = _merge([link for link in links if link.is_proven], is_proven=True)
    settled = {agreement.members for agreement in proven}
    presumed = [agreement for agreement in _merge(links, is_proven=False) if agreement.members not in settled]
    agreements = presumed + proven
    widest = {member: agreement.members for agreement in reversed(agreements) for member in agreement.members}
    assumed_shards = (
        copies[0].name
        for copies in inference.assumed_shards
        if len({widest.get((copy.rank, copy.name), copy.rank) for copy in copies}) > 1
    )
    return Plan(agreements, list(dict.fromkeys(assumed_shards)), _syncs_after_step(infos, agreements))
