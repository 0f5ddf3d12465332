"""Decides over which ranks each gradient still needs reducing, and whether by an average or a sum.

A case is one parameter and one mesh axis along which it is copied, and which FSDP, DDP and DTensor do not reduce. The
first of these that applies decides it: the user's patterns and a framework's marks; the placements; the autograd graph
(`regions.py`); and whether the ranks' first gradients are equal. If none does, all ranks raise an error.
"""

import enum
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch.distributed as dist

from .. import _adapters
from .._adapters import ddp, dtensor
from .._adapters.dtensor import local
from .._report import Error
from . import listeners
from .agreement import Gradient, are_close, group_by
from .declarations import Relation, declarations_of
from .meshes import Axis, Meshes
from .messages import format_list
from .param_scan import first_gradient
from .param_table import ParamEntry, live_modules, try_fingerprint
from .regions import Edge, Region, find_regions
from .settings import matches

# A gradient this much smaller than its neighbour's is rounding alone, as that of attention's key bias is.
_NEGLIGIBLE = 1e-4


class SyncOptions(NamedTuple):
    replicated: Sequence[str]
    partial: Sequence[str]
    skip: Sequence[str]
    group: Any


class Reduction(NamedTuple):
    averaged: tuple[Axis, ...]
    summed: tuple[Axis, ...]
    # The DDP that rewrites this gradient at the end of backward, if any does.
    wrapper: Any


class Verdict(enum.Enum):
    """What a gradient needs along one axis. A value that is a sentence is the reason for an error."""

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
    entry: ParamEntry
    axis: Axis
    relation: Relation


def _axis_of(group: Any, name: str) -> Axis:
    return Axis(frozenset(dist.get_process_group_ranks(group)), name, lambda: group)


def _gather(message: Any, axis: Axis) -> list[Any]:
    answers: list[Any] = [None] * len(axis.ranks)
    dist.all_gather_object(answers, message, group=axis.get_group())
    return answers


def _sample(entry: ParamEntry) -> _Sample:
    seen = try_fingerprint(local(entry.parameter))
    return _Sample(seen.digest if seen else None, first_gradient(entry.parameter.grad))


def _size(sample: _Sample) -> float:
    return math.hypot(*sample.gradient.sketch) if sample.gradient else 0


def _agree(name: str, samples: Mapping[str, Sequence[_Sample]]) -> bool:
    module = name.rpartition(".")[0]
    siblings = [own for other, own in samples.items() if other.rpartition(".")[0] == module]
    largest = max(siblings, key=lambda own: _size(own[0]))
    is_rounding = all(_size(sample) <= _NEGLIGIBLE * _size(largest[0]) for sample in samples[name])
    return are_close([sample.gradient for sample in (largest if is_rounding else samples[name])])


class SyncPlanner:
    def __init__(self, entries: Sequence[ParamEntry], options: SyncOptions) -> None:
        self._options = options
        self._entries = entries
        modules = live_modules(entries)
        declarations = declarations_of(entries, modules)
        self._declarations = {entry.name: own for entry, own in zip(entries, declarations, strict=True)}
        self._meshes = Meshes(entries, declarations)
        self._wrappers = ddp.wrappers_by_parameter(modules)
        self._in_reducers = {
            id(parameter) for wrapper in set(self._wrappers.values()) for parameter in ddp.reduced_parameters(wrapper)
        }
        self._world = _axis_of(dist.group.WORLD, "the job")
        self._given = None if options.group is None else _axis_of(options.group, "the group")
        self._regions: dict[str, Region] = {}
        # The DTensor gradients as autograd made them, before FSDP took their local parts.
        self._specs: dict[str, Any] = {}
        self._is_first = True

    def watch_placements(self, entry: ParamEntry) -> Any:
        """Returns the handle of a hook, for the length of one backward pass."""

        def keep_spec(gradient: Any) -> None:
            self._specs[entry.name] = dtensor.spec_of(gradient)

        return _leaf(entry).register_hook(keep_spec) if _leaf(entry).requires_grad else None

    def read_graph(self, roots: Any) -> None:
        if self._meshes.axes:
            regions = find_regions(roots, self._meshes.axes_of)
            found = ((entry.name, regions.get(id(_leaf(entry)))) for entry in self._entries)
            self._regions.update((name, region) for name, region in found if region)

    def _reducer(self, entry: ParamEntry) -> Any:
        return self._wrappers.get(id(entry.parameter)) if id(entry.parameter) in self._in_reducers else None

    def _replicated_over(self, entry: ParamEntry) -> Iterator[tuple[Axis, Relation]]:
        wrapper = self._wrappers.get(id(entry.parameter))
        if wrapper is not None and self._reducer(entry) is None:
            # It was frozen when DDP was made.
            yield _axis_of(wrapper.process_group, "ddp"), Relation.PLAIN
        relations = dict(self._meshes.relations(self._declarations[entry.name]))
        if self._given is None and not self._meshes.used:
            yield self._world, Relation.UNKNOWN
        elif self._given is not None and self._given not in self._meshes.axes:
            yield self._given, Relation.UNKNOWN
        yield from relations.items()

    def _cases(self, entry: ParamEntry) -> Iterator[_Case]:
        if matches(entry.name, self._options.skip) or self._declarations[entry.name].is_marked_shard:
            return
        reduced = self._meshes.reduced_by_fsdp(entry)
        if (wrapper := self._reducer(entry)) is not None:
            reduced = [*reduced, _axis_of(wrapper.process_group, "ddp")]
        if spec := self._specs.get(entry.name):
            # DTensor sums these itself.
            placements = zip(self._meshes.axes_of(spec.mesh), spec.placements, strict=True)
            reduced = [*reduced, *(axis for axis, placement in placements if placement.is_partial())]
        for axis, relation in self._replicated_over(entry):
            if relation != Relation.APART and len(axis.ranks) > 1 and not any(axis.ranks <= r.ranks for r in reduced):
                reduced = [*reduced, axis]
                yield _Case(entry, axis, relation)

    def _declared(self, case: _Case) -> Verdict | None:
        """The verdict that the user's patterns or a framework's marks give, if any."""
        name, parameter = case.entry.name, case.entry.parameter
        if matches(name, self._options.replicated):
            return Verdict.AVERAGE
        if matches(name, self._options.partial) or _adapters.has_partial_gradient(parameter):
            return Verdict.AVERAGE if case.axis.is_for_data else Verdict.SUM
        return None

    def _judge(self, case: _Case, samples: Mapping[str, Sequence[_Sample]]) -> Verdict:
        name, is_unknown = case.entry.name, case.relation == Relation.UNKNOWN
        declared = self._declared(case)
        if name not in samples or len({sample.value for sample in samples[name]}) > 1:
            return Verdict.LEAVE if is_unknown and declared is None else Verdict.UNEQUAL
        if declared or case.relation == Relation.REPLICATED or (case.axis.is_for_data and not is_unknown):
            return declared or Verdict.AVERAGE
        region = self._regions.get(name, Region())
        edges = region.edges[case.axis]
        if edges in ({Edge.WHOLE}, {Edge.TOKENS}) and not region.is_opaque:
            return Verdict.AVERAGE if edges == {Edge.WHOLE} else Verdict.SUM
        if any(sample.gradient is None for sample in samples[name]):
            return Verdict.WAIT
        is_sharded_only = bool(edges) and Edge.WHOLE not in edges
        return Verdict.AVERAGE if _agree(name, samples) and not is_sharded_only else Verdict.UNCLEAR

    def _judge_all(self, cases: Sequence[_Case]) -> list[Verdict]:
        """All the cases are of one axis."""
        axis = cases[0].axis
        is_guessed = axis is self._world or (
            axis in self._meshes.axes and axis not in (*self._meshes.used, self._given)
        )
        # Stages run backward at different times, and would wait for each other for ever.
        if is_guessed and axis.ranks & listeners.peers:
            return [Verdict.NO_GROUP] * len(cases)
        answers = _gather({case.entry.name: _sample(case.entry) for case in cases}, axis)
        names = [name for name in answers[0] if all(name in answer for answer in answers)]
        samples = {name: [answer[name] for answer in answers] for name in names}
        kinds = (len({sample.value for sample in own}) for own in samples.values())
        if axis is self._world and (self._in_reducers or any(1 < k < len(answers) for k in kinds)):
            return [Verdict.NO_GROUP] * len(cases)
        return [self._judge(case, samples) for case in cases]

    def _raise_on_all_ranks(self, refusals: list[str]) -> None:
        if self._is_first:
            self._is_first = False
            for axis in self._meshes.axes or [self._world]:
                if not axis.is_for_stages and not axis.ranks & listeners.peers:
                    refusals = max(_gather(refusals, axis), key=len)
        if refusals:
            raise Error("\n".join(["keep_replicas_equal does not guess:", *refusals]))

    def plan(self, arrived: Sequence[ParamEntry]) -> dict[str, Reduction | None]:
        """For parameters with their first gradient. None means that one needs nothing; those left out must wait."""
        cases = sorted((case for entry in arrived for case in self._cases(entry)), key=lambda case: case.axis.name)
        judged = [
            pair for same in group_by(cases, lambda c: c.axis) for pair in zip(same, self._judge_all(same), strict=True)
        ]
        refused = [(case, verdict) for case, verdict in judged if isinstance(verdict.value, str)]
        self._raise_on_all_ranks([_refusal(same) for same in group_by(refused, lambda pair: (pair[0].axis, pair[1]))])
        reductions: dict[str, Reduction | None] = dict.fromkeys(entry.name for entry in arrived)
        for own in group_by(judged, lambda pair: pair[0].entry.name):
            entry = own[0][0].entry
            averaged, summed = (tuple(c.axis for c, v in own if v == kind) for kind in (Verdict.AVERAGE, Verdict.SUM))
            if any(verdict == Verdict.WAIT for _, verdict in own):
                del reductions[entry.name]
            elif averaged or summed:
                reductions[entry.name] = Reduction(averaged, summed, self._reducer(entry))
        return reductions


def _leaf(entry: ParamEntry) -> Any:
    """The tensor that stands for the parameter in the autograd graph."""
    return entry.managed_by_fsdp.graph_leaf if entry.managed_by_fsdp else entry.parameter


def _refusal(same: Sequence[tuple[_Case, Verdict]]) -> str:
    axis, verdict = same[0][0].axis, same[0][1]
    where = axis.name if " " in axis.name else repr(axis.name)
    return f"  {format_list(case.entry.name for case, _ in same)}: {str(verdict.value).format(where)}"
