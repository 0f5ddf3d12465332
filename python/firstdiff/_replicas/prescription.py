"""Decides over which ranks each gradient still needs reducing, and whether by an average or a sum."""

import enum
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch.distributed as dist

from .._report import Error
from . import events
from .agreement import split
from .census import first_gradient, is_marked_shard
from .inventory import Held, ddp_wrappers, live_modules, local, read
from .meshes import Axis, Meshes, Relation
from .notes import Gradient, are_close
from .regions import Edge, Region, find_regions
from .rules import matches
from .words import listed

# A gradient this much smaller than its neighbour's is rounding alone, as that of attention's key bias is.
_NEGLIGIBLE = 1e-4


class Orders(NamedTuple):
    replicated: Sequence[str]
    partial: Sequence[str]
    skip: Sequence[str]
    group: Any


class Treatment(NamedTuple):
    averaged: tuple[Axis, ...]
    summed: tuple[Axis, ...]
    # The DDP that rewrites this gradient at the end of backward, if any does.
    wrapper: Any


class Verdict(enum.Enum):
    """Those with a sentence are refusals."""

    AVERAGE = enum.auto()
    SUM = enum.auto()
    LEAVE = enum.auto()
    # Its gradient is zero or has overflowed, and so tells nothing yet.
    WAIT = enum.auto()
    UNCLEAR = (
        "cannot tell whether their gradients over {} are replicated or partial; name them in replicated=[...] to "
        "average them, in partial=[...] to sum them, or in skip=[...] if they are shards or you reduce them yourself"
    )
    UNEQUAL = (
        "they already differ across {}, and equal gradients would not bring them together; start them from one seed "
        "or one checkpoint, or name them in skip=[...] if they are shards"
    )
    NO_GROUP = (
        "cannot tell which ranks of {} hold their replicas; pass that process group as group=, or, if it is a mesh "
        "dimension of pipeline stages, call it 'pp'"
    )


class _Sample(NamedTuple):
    value: int | None
    gradient: Gradient | None


class _Case(NamedTuple):
    held: Held
    axis: Axis
    relation: Relation


def _axis_of(group: Any, name: str) -> Axis:
    return Axis(frozenset(dist.get_process_group_ranks(group)), name, lambda: group)


def _gather(message: Any, axis: Axis) -> list[Any]:
    answers: list[Any] = [None] * len(axis.ranks)
    dist.all_gather_object(answers, message, group=axis.get_group())
    return answers


def _sample(held: Held) -> _Sample:
    seen = read(local(held.parameter))
    return _Sample(seen.digest if seen else None, first_gradient(held.parameter))


def _size(sample: _Sample) -> float:
    return math.hypot(*sample.gradient.sketch) if sample.gradient else 0


def _agree(name: str, samples: Mapping[str, Sequence[_Sample]]) -> bool:
    module = name.rpartition(".")[0]
    siblings = [own for other, own in samples.items() if other.rpartition(".")[0] == module]
    largest = max(siblings, key=lambda own: _size(own[0]))
    is_rounding = all(_size(sample) <= _NEGLIGIBLE * _size(largest[0]) for sample in samples[name])
    return are_close([sample.gradient for sample in (largest if is_rounding else samples[name])])


class Prescriber:
    def __init__(self, inventory: Sequence[Held], orders: Orders) -> None:
        self._orders = orders
        self._inventory = inventory
        self._meshes = Meshes(inventory)
        self._wrappers = ddp_wrappers(live_modules(inventory))
        self._in_reducers = {
            id(parameter)
            for wrapper in set(self._wrappers.values())
            for bucket in wrapper.reducer._get_zeros_like_grad_buckets()
            for parameter in bucket.parameters()
        }
        self._world = _axis_of(dist.group.WORLD, "the job")
        self._given = None if orders.group is None else _axis_of(orders.group, "the group")
        self._regions: dict[str, Region] = {}
        # The DTensor gradients as autograd made them, before FSDP took their local parts.
        self._specs: dict[str, Any] = {}
        self._is_first = True

    def watch_placements(self, held: Held) -> Any:
        """Returns the handle of a hook, for the length of one backward pass."""

        def note(gradient: Any) -> None:
            self._specs[held.name] = getattr(gradient, "_spec", None)

        return _leaf(held).register_hook(note) if _leaf(held).requires_grad else None

    def study_graph(self, roots: Any) -> None:
        if self._meshes.axes:
            regions = find_regions(roots, self._meshes.axes_of)
            found = ((held.name, regions.get(id(_leaf(held)))) for held in self._inventory)
            self._regions.update((name, region) for name, region in found if region)

    def _reducer(self, held: Held) -> Any:
        return self._wrappers.get(id(held.parameter)) if id(held.parameter) in self._in_reducers else None

    def _replicated_over(self, held: Held) -> Iterator[tuple[Axis, Relation]]:
        wrapper = self._wrappers.get(id(held.parameter))
        if wrapper is not None and self._reducer(held) is None:
            # It was frozen when DDP was made.
            yield _axis_of(wrapper.process_group, "ddp"), Relation.PLAIN
        relations = dict(self._meshes.relations(held))
        if self._given is None and not self._meshes.used:
            yield self._world, Relation.UNKNOWN
        elif self._given is not None and self._given not in self._meshes.axes:
            yield self._given, Relation.UNKNOWN
        yield from relations.items()

    def _cases(self, held: Held) -> Iterator[_Case]:
        if matches(held.name, self._orders.skip) or is_marked_shard(held.parameter):
            return
        reduced = self._meshes.reduced_by_fsdp(held)
        if (wrapper := self._reducer(held)) is not None:
            reduced = [*reduced, _axis_of(wrapper.process_group, "ddp")]
        if spec := self._specs.get(held.name):
            # DTensor sums these itself.
            placements = zip(self._meshes.axes_of(spec.mesh), spec.placements, strict=True)
            reduced = [*reduced, *(axis for axis, placement in placements if placement.is_partial())]
        for axis, relation in self._replicated_over(held):
            if relation != Relation.APART and len(axis.ranks) > 1 and not any(axis.ranks <= r.ranks for r in reduced):
                reduced = [*reduced, axis]
                yield _Case(held, axis, relation)

    def _by_word(self, case: _Case) -> Verdict | None:
        """What the user, or the user's framework, has said."""
        name, parameter = case.held.name, case.held.parameter
        if matches(name, self._orders.replicated):
            return Verdict.AVERAGE
        if matches(name, self._orders.partial) or vars(parameter).get("sequence_parallel"):
            return Verdict.AVERAGE if case.axis.is_for_data else Verdict.SUM
        return None

    def _judge(self, case: _Case, samples: Mapping[str, Sequence[_Sample]]) -> Verdict:
        name, is_unknown = case.held.name, case.relation == Relation.UNKNOWN
        word = self._by_word(case)
        if name not in samples or len({sample.value for sample in samples[name]}) > 1:
            return Verdict.LEAVE if is_unknown and word is None else Verdict.UNEQUAL
        if word or case.relation == Relation.REPLICATED or (case.axis.is_for_data and not is_unknown):
            return word or Verdict.AVERAGE
        region = self._regions.get(name, Region())
        edges = region.edges[case.axis]
        if edges in ({Edge.WHOLE}, {Edge.TOKENS}) and not region.is_opaque:
            return Verdict.AVERAGE if edges == {Edge.WHOLE} else Verdict.SUM
        if any(sample.gradient is None for sample in samples[name]):
            return Verdict.WAIT
        is_sharded_only = bool(edges) and Edge.WHOLE not in edges
        return Verdict.AVERAGE if _agree(name, samples) and not is_sharded_only else Verdict.UNCLEAR

    def _judge_all(self, cases: Sequence[_Case]) -> list[Verdict]:
        """They share one axis."""
        axis = cases[0].axis
        is_guessed = axis is self._world or (
            axis in self._meshes.axes and axis not in (*self._meshes.used, self._given)
        )
        # Stages run backward at different times, and would wait for each other for ever.
        if is_guessed and axis.ranks & events.peers:
            return [Verdict.NO_GROUP] * len(cases)
        answers = _gather({case.held.name: _sample(case.held) for case in cases}, axis)
        names = [name for name in answers[0] if all(name in answer for answer in answers)]
        samples = {name: [answer[name] for answer in answers] for name in names}
        kinds = (len({sample.value for sample in own}) for own in samples.values())
        if axis is self._world and (self._in_reducers or any(1 < k < len(answers) for k in kinds)):
            return [Verdict.NO_GROUP] * len(cases)
        return [self._judge(case, samples) for case in cases]

    def _refuse_together(self, refusals: list[str]) -> None:
        if self._is_first:
            self._is_first = False
            for axis in self._meshes.axes or [self._world]:
                if not axis.is_for_stages and not axis.ranks & events.peers:
                    refusals = max(_gather(refusals, axis), key=len)
        if refusals:
            raise Error("\n".join(["keep_replicas_equal does not guess:", *refusals]))

    def prescribe(self, arrived: Sequence[Held]) -> dict[str, Treatment | None]:
        """For parameters with their first gradient. None means that one needs nothing; those left out must wait."""
        cases = sorted((case for held in arrived for case in self._cases(held)), key=lambda case: case.axis.name)
        judged = [
            pair for same in split(cases, lambda c: c.axis) for pair in zip(same, self._judge_all(same), strict=True)
        ]
        refused = [(case, verdict) for case, verdict in judged if isinstance(verdict.value, str)]
        self._refuse_together([_refusal(same) for same in split(refused, lambda pair: (pair[0].axis, pair[1]))])
        treatments: dict[str, Treatment | None] = dict.fromkeys(held.name for held in arrived)
        for own in split(judged, lambda pair: pair[0].held.name):
            held = own[0][0].held
            averaged, summed = (tuple(c.axis for c, v in own if v == kind) for kind in (Verdict.AVERAGE, Verdict.SUM))
            if any(verdict == Verdict.WAIT for _, verdict in own):
                del treatments[held.name]
            elif averaged or summed:
                treatments[held.name] = Treatment(averaged, summed, self._reducer(held))
        return treatments


def _leaf(held: Held) -> Any:
    """The tensor that stands for the parameter in the autograd graph."""
    return getattr(held.fsdp, "_unsharded_param", held.parameter)


def _refusal(same: Sequence[tuple[_Case, Verdict]]) -> str:
    axis, verdict = same[0][0].axis, same[0][1]
    where = axis.name if " " in axis.name else repr(axis.name)
    return f"  {listed(case.held.name for case, _ in same)}: {str(verdict.value).format(where)}"
