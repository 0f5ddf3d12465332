"""Finds the parameters that an optimizer's master copies stand for, where no framework says.

    masters = [p.detach().clone().float() for p in model.parameters()]
    optimizer = AdamW(masters)

Before a step, a master that is cast to its parameter's dtype equals that parameter, and so does each part of a flat
one. Parameters that start constant equal each other too. Those pair in order, if the others are seen to be in order,
and the next steps' values settle it. The table holds ids only, so the job frees its memory on time.
"""

import itertools
import weakref
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from .._fingerprint import digests
from .._report import Error
from .dtensor import local
from .layout import Master, Span

# Reading waits for the GPU, so only an optimizer's first steps do.
_STEPS_READ = 3

# By a master's id: the id and the span of each parameter in it.
_Pairs = dict[int, list[tuple[int, Span]]]


def held_by(optimizer: Any) -> list[Any]:
    return [tensor for group in vars(optimizer).get("param_groups", ()) for tensor in group["params"]]


def whole(parameter: Any) -> Span:
    return Span(tuple(parameter.shape), 0, parameter.numel())


def _digest(tensor: Any, dtype: torch.dtype) -> int:
    return digests([local(tensor).detach().to(dtype)])[0]


def _is_constant(tensor: Any) -> bool:
    values = local(tensor).detach()
    return values.numel() < 2 or digests([values]) == digests([values[(0,) * values.ndim].expand_as(values)])


def _pair_copies(masters: Sequence[Any], parameters: Sequence[Any]) -> _Pairs:
    shapes = {master.shape for master in masters}
    by_value: dict[object, list[int]] = defaultdict(list)
    dtypes: dict[torch.Size, set[torch.dtype]] = defaultdict(set)
    for place, parameter in enumerate(parameters):
        if parameter.shape in shapes:
            by_value[parameter.shape, parameter.dtype, _digest(parameter, parameter.dtype)].append(place)
            dtypes[parameter.shape].add(parameter.dtype)
    claims: dict[object, list[Any]] = defaultdict(list)
    for master in masters:
        keys = ((master.shape, dtype, _digest(master, dtype)) for dtype in sorted(dtypes[master.shape], key=str))
        if key := next((key for key in keys if key in by_value), None):
            claims[key].append(master)
    matches = [(same, by_value[key]) for key, same in claims.items() if len(same) == len(by_value[key])]
    unique = [places[0] for _, places in matches if len(places) == 1]
    # Zeros and ones are equal by chance.
    if all(_is_constant(parameters[place]) for place in unique):
        return {}
    # Each parameter group may begin again at the model's start, but a reversed list falls more often than it rises.
    rises = sum(1 if a < b else -1 for a, b in itertools.pairwise(unique))
    return {
        id(master): [(id(parameters[place]), whole(parameters[place]))]
        for same, places in matches
        if len(places) == 1 or rises >= 0
        for master, place in zip(same, places, strict=True)
    }


def _split_flat(master: Any, parameters: Iterable[Any]) -> list[tuple[int, Span]]:
    """Empty unless parameters, in the model's order, make up all of it."""
    spans, start, is_varied = [], 0, False
    for parameter in parameters:
        part = master.detach()[start : start + parameter.numel()]
        if 0 < len(part) == parameter.numel() and _digest(part, parameter.dtype) == _digest(parameter, parameter.dtype):
            spans.append((id(parameter), whole(parameter)._replace(start_in_buffer=start)))
            start, is_varied = start + len(part), is_varied or not _is_constant(part)
    return spans if is_varied and len(spans) > 1 and start == len(master) else []


def _pair(masters: Sequence[Any], parameters: Sequence[Any]) -> _Pairs:
    pairs = _pair_copies(masters, parameters)
    claimed = {key for spans in pairs.values() for key, _ in spans}
    for master in masters:
        may_be_flat = id(master) not in pairs and master.ndim == 1 and local(master) is master
        if may_be_flat and (spans := _split_flat(master, (each for each in parameters if id(each) not in claimed))):
            pairs[id(master)] = spans
            claimed.update(key for key, _ in spans)
    return pairs


@dataclass
class _Known:
    optimizer: weakref.ref[Any]
    pairs: _Pairs = field(default_factory=dict)
    # Without their tensors, by the same ids, if a framework has given them.
    declared: dict[int, Master] = field(default_factory=dict)
    steps_read: set[int] = field(default_factory=set)


class MasterTable:
    """`parameters` are the models' own, by id and in order."""

    def __init__(self) -> None:
        self._known: dict[int, _Known] = {}

    def _entry(self, optimizer: Any) -> _Known:
        known = self._known.get(id(optimizer))
        if known is None or known.optimizer() is not optimizer:
            self._known = {key: each for key, each in self._known.items() if each.optimizer() is not None}
            known = self._known[id(optimizer)] = _Known(weakref.ref(optimizer))
        return known

    def declare(self, optimizer: Any, masters: Sequence[Master]) -> None:
        known, nothing = self._entry(optimizer), torch.empty(0, device="cpu")
        known.pairs = {id(each.buffer): [(id(parameter), span) for parameter, span in each.spans] for each in masters}
        known.declared = {id(each.buffer): each._replace(buffer=nothing, spans=[]) for each in masters}

    def has_masters(self, optimizer: Any) -> bool:
        return bool(self._entry(optimizer).pairs)

    def wants_reading(self, optimizer: Any, step: int) -> bool:
        known = self._entry(optimizer)
        return not known.declared and len(known.steps_read) < _STEPS_READ and step not in known.steps_read

    def infer(self, optimizer: Any, step: int, parameters: Mapping[int, Any]) -> None:
        """Before the optimizer steps. It runs ops."""
        known = self._entry(optimizer)
        known.steps_read.add(step)
        masters = [tensor for tensor in held_by(optimizer) if id(tensor) not in parameters]
        if not masters or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):  # type: ignore[no-untyped-call]
            return
        taken = set(map(id, held_by(optimizer)))
        for other in self._known.values():
            if other is not known and (live := other.optimizer()) is not None:
                taken.update(map(id, held_by(live)), (key for spans in other.pairs.values() for key, _ in spans))
        free = [
            each for key, each in parameters.items() if key not in taken and each.requires_grad and not each.is_meta
        ]
        try:
            found = _pair(masters, [each for each in free if not torch.nn.parameter.is_lazy(each)])
        except Error:
            return
        # If none agrees any more, they were clones that are not copied back, as under `functional_call`.
        known.pairs = {**known.pairs, **found} if found else {}

    def masters(self, optimizer: Any, parameters: Mapping[int, Any]) -> list[Master]:
        known = self._entry(optimizer)
        buffers = {id(tensor): tensor for tensor in held_by(optimizer)} if known.pairs else {}
        masters = []
        for key, spans in known.pairs.items():
            own = [(parameters[each], span) for each, span in spans if each in parameters]
            if declared := known.declared.get(key):
                masters.append(declared._replace(buffer=buffers.get(key, declared.buffer), spans=own))
            elif key in buffers and key not in parameters and len(own) == len(spans):
                masters.append(Master(buffers[key], own, is_copied_late=True))
        return masters
