"""Which ranks must agree on which parameter. Every rank works it out from the same notes.

Meshes, DDP and the user make claims. Beyond those, copies that start equal are taken for replicas, unless they look
like shards that merely start equal. Such an inference is proven when the copies also get the same gradient, and only
presumed otherwise. The guard reports a presumed agreement that breaks, and does not repair it.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from .notes import Note, Role, are_close
from .rules import matches

_Item = TypeVar("_Item")
# A rank, and its name for the parameter.
Member = tuple[int, str]
_SAME_START = "they started equal"
_SAME_GRADIENT = "they started equal and got the same gradient"


@dataclass(frozen=True)
class Agreement:
    members: tuple[Member, ...]
    reason: str
    is_proven: bool
    # The step from which all its members have had gradients.
    since: int


class Plan(NamedTuple):
    # A wider agreement stands before the proven ones inside it.
    agreements: list[Agreement]
    # Parameters that start equal on some ranks, and are taken for shards there.
    doubted: list[str]
    # The job spreads each update after the optimizer's step, as ZeRO does, so replicas differ just then.
    settles_late: bool


class _Link(NamedTuple):
    copies: Sequence[Note]
    reason: str
    is_proven: bool


def split(items: Iterable[_Item], key: Callable[[_Item], Hashable]) -> list[list[_Item]]:
    bins = defaultdict(list)
    for item in items:
        bins[key(item)].append(item)
    return list(bins.values())


def _share_gradient(copies: Sequence[Note]) -> bool:
    digests = {copy.gradient and copy.gradient.digest for copy in copies}
    return len(digests) == 1 and None not in digests


def _ranks(copies: Iterable[Note]) -> frozenset[int]:
    return frozenset(copy.rank for copy in copies)


def _with_starts(notes: Sequence[Note]) -> Iterator[Note]:
    """Values that changed on every rank after the guard was made were loaded. A change on some ranks is a drift."""
    for copies in split(notes, lambda note: (note.name, note.form, note.built)):
        kept = next((copy for copy in copies if copy.start == copy.built), None)
        for copy in copies:
            yield copy._replace(start=kept.start, is_constant=kept.is_constant) if kept else copy


def _claimed(notes: Sequence[Note]) -> Iterator[_Link]:
    claims = [(note, claim) for note in notes for claim in note.claims]
    for same in split(claims, lambda pair: (pair[0].name, pair[0].form, pair[1].group)):
        copies, claim = [note for note, _ in same], same[0][1]
        yield _Link(copies, claim.reason, claim.is_certain or len({copy.start for copy in copies}) == 1)


def _tied(notes: Sequence[Note], ties: Sequence[Sequence[str]]) -> Iterator[_Link]:
    """Each rank of a stage is tied to its like in the other stages."""
    for tie in ties:
        stages = [holders for name in tie if (holders := [note for note in notes if matches(note.name, [name])])]
        for copies in zip(*stages, strict=False):
            if len(_ranks(copies)) == len(copies):
                yield _Link(copies, "you said that they are tied", True)


class _Inference:
    def __init__(self, notes: Sequence[Note], peers: Mapping[int, Sequence[int]]) -> None:
        self._notes = [note for note in notes if note.role != Role.RULED]
        self._peers = peers
        self._models = split(notes, lambda note: (note.rank, note.model))
        # Ranks with the same layout hold the same layers. With the same values too, they hold the same shards.
        self._layouts = self._numbered(self._models, lambda note: (note.name, note.form.partition("|")[0]))
        self._values = self._numbered(self._models, lambda note: None if note.is_constant else note.start)
        modules = split(notes, lambda note: (note.rank, note.model, note.module))
        self._siblings = self._numbered(modules, lambda note: None if note.is_constant else note.start)
        self._has_models = any(note.model for note in notes)
        self._whole_vectors: dict[frozenset[int], set[str]] = defaultdict(set)
        self.doubted: list[Sequence[Note]] = []

    @staticmethod
    def _numbered(families: Iterable[Sequence[Note]], trait: Callable[[Note], Hashable]) -> dict[Member, int]:
        """Gives the members of two families the same number if the families have the same traits."""
        numbers: dict[Hashable, int] = {}
        numbered = {}
        for family in families:
            number = numbers.setdefault(tuple(map(trait, family)), len(numbers))
            numbered.update(dict.fromkeys(((note.rank, note.name) for note in family), number))
        return numbered

    @staticmethod
    def _by(numbers: Mapping[Member, int], copies: Sequence[Note]) -> list[list[Note]]:
        return split(copies, lambda copy: numbers[copy.rank, copy.name])

    def _spans_stages(self, copies: Sequence[Note]) -> bool:
        ranks = _ranks(copies)
        return len(self._by(self._layouts, copies)) > 1 or any(ranks.intersection(self._peers[rank]) for rank in ranks)

    def _look_like_replicas(self, copies: Sequence[Note], holders: int) -> bool:
        first = copies[0]
        if self._spans_stages(copies) or (self._has_models and not first.model):
            return False
        holds_shards = len(self._by(self._values, copies)) > 1
        if first.role == Role.SHARD:
            # If every rank has these values, all shards came from one seed.
            return len(copies) < holders and not holds_shards
        if not holds_shards or first.role == Role.WHOLE:
            return True
        if len(self._by(self._siblings, copies)) > 1:
            return False
        if not first.is_constant:
            return True
        whole = self._whole_vectors[_ranks(copies)]
        return first.is_vector and (first.form in whole if whole else first.role == Role.NORM)

    def _settle(self, copies: Sequence[Note], holders: int) -> Iterator[_Link]:
        """`copies` start equal, and `holders` ranks have a parameter of that name."""
        if len(copies) < 2:
            return
        parts = self._by(self._values, copies)
        # Where residual branches start as zeros, the biases of all stages get one gradient.
        may_coincide = copies[0].is_constant and len(parts) > 1 and self._spans_stages(copies)
        is_likely = self._look_like_replicas(copies, holders)
        if (_share_gradient(copies) and not may_coincide) or (is_likely and are_close([c.gradient for c in copies])):
            yield _Link(copies, _SAME_GRADIENT, True)
        elif is_likely:
            yield _Link(copies, _SAME_START, False)
        elif len(parts) > 1:
            self.doubted.append(copies)
            for part in parts:
                yield from self._settle(part, holders)
        else:
            self.doubted.append(copies)
            for part in split(copies, lambda copy: copy.gradient and copy.gradient.digest):
                yield _Link(part if _share_gradient(part) else (), _SAME_GRADIENT, True)

    def equal_starts(self) -> Iterator[_Link]:
        classes = [
            (copies, len(holders))
            for holders in split(self._notes, lambda note: (note.name, note.form))
            for copies in split(holders, lambda note: note.start)
        ]
        for copies, _ in classes:
            if copies[0].is_vector and _share_gradient(copies):
                self._whole_vectors[_ranks(copies)].add(copies[0].form)
        for copies, holders in classes:
            yield from self._settle(copies, holders)

    def tied_weights(self) -> Iterator[_Link]:
        """Stages that are built from one seed start equal too, so a tie takes an embedding or a shared gradient."""
        varied = (note for note in self._notes if note.model and not note.is_constant)
        for copies in split(varied, lambda note: (note.form, note.start)):
            if len(_ranks(copies)) == len(copies) and self._spans_stages(copies):
                is_proven = _share_gradient(copies)
                if is_proven or any(copy.role == Role.EMBEDDING for copy in copies):
                    yield _Link(copies, "they are tied across stages", is_proven)

    def shared_gradients(self) -> Iterator[_Link]:
        """Ranks that share all their gradients train one model, even if they forgot to start it equal."""
        models = ([note for note in model if note.gradient and note.role != Role.RULED] for model in self._models)
        for same in split(
            models, lambda model: tuple((n.name, n.form, n.gradient and n.gradient.digest) for n in model)
        ):
            for copies in zip(*same, strict=True):
                if len({copy.start for copy in copies}) > 1:
                    yield _Link(copies, "all their model's gradients are the same", True)

    def is_unsynchronised_copy(self, link: _Link) -> bool:
        return len(self._by(self._values, link.copies)) == 1 and all(copy.gradient for copy in link.copies)


def _merge(links: Sequence[_Link], is_proven: bool) -> list[Agreement]:
    """Equality is transitive, so links that share a copy make one agreement."""
    parents: dict[Member, Member] = {}

    def root(note: Note) -> Member:
        member = note.rank, note.name
        while (parent := parents.setdefault(member, member)) != member:
            parents[member] = parents[parent]
            member = parent
        return member

    for link in links:
        for copy in link.copies:
            parents[root(copy)] = root(link.copies[0])
    agreements = []
    for joined in split(links, lambda link: root(link.copies[0])):
        copies = {(copy.rank, copy.name): copy for link in joined for copy in link.copies}
        # A link that covers them all is reason enough.
        whole = [link for link in joined if len(link.copies) == len(copies)]
        reasons = dict.fromkeys(link.reason for link in whole[:1] or joined)
        since = max(copy.since for copy in copies.values())
        agreements.append(Agreement(tuple(sorted(copies)), ", and ".join(reasons), is_proven, since))
    return agreements


def _settles_late(notes: Sequence[Note], agreements: Sequence[Agreement]) -> bool:
    unstepped = {(note.rank, note.name) for note in notes if note.is_unstepped}
    has_masters = bool(unstepped) and any(not note.model for note in notes)
    return has_masters or any(0 < len(unstepped.intersection(a.members)) < len(a.members) for a in agreements)


def work_out(notes: Sequence[Note], peers: Mapping[int, Sequence[int]], ties: Sequence[Sequence[str]] = ()) -> Plan:
    """`peers` gives, for each rank, those that it passes activations to or from, as pipeline stages do."""
    notes = sorted(_with_starts(notes), key=lambda note: (note.rank, note.name))
    inference = _Inference(notes, peers)
    found = [*_claimed(notes), *_tied(notes, ties)]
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
    doubted = (
        copies[0].name
        for copies in inference.doubted
        if len({widest.get((copy.rank, copy.name), copy.rank) for copy in copies}) > 1
    )
    return Plan(agreements, list(dict.fromkeys(doubted)), _settles_late(notes, agreements))
