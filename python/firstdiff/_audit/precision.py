"""What a short dtype loses: distinct integers in a cast, and updates that are too small to change a weight."""

import itertools
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .. import _adapters
from .._adapters import dtensor
from .._reproduce import contiguous, flatten, lost_update, mapped, widened
from . import places, tensors
from .bridge import Record, SavedCall, Trait
from .ops import Call

_SHORT = (torch.float16, torch.bfloat16)
_SAMPLED_ELEMENTS = 4096


def measure_cast(call: Call, result: Tensor) -> Record | None:
    if Trait.CONVERTS not in call.traits or result.dtype not in (*_SHORT, torch.float32):
        return None
    sources = [tensor for tensor in call.used(call.arguments, "r") if tensor.dtype != result.dtype]
    if not flatten(call.arguments):  # a range
        sources = call.try_twin(lambda values: _in_float64(call.uses, values)) or []
    for source in sources:
        if source.is_complex() or source.itemsize == 1 or not 1 < source.numel() <= tensors.MOST_WIDE_ELEMENTS:
            continue
        exact = source.double()
        if not exact.isfinite().all() or not exact.equal(exact.round()) or exact.equal(exact.to(result.dtype).double()):
            continue
        distinct = torch.unique(exact)
        rounded, gaps = distinct.to(result.dtype), distinct.diff()
        if (collisions := (rounded[1:] == rounded[:-1]).nonzero()).numel():
            first = int(collisions[0])
            return {
                "check": "cast",
                "op": call.name,
                "source": tensors.name_of(source.dtype),
                "is_integer": not source.is_floating_point(),
                "dtype": tensors.name_of(result.dtype),
                "distinct": len(distinct),
                "remaining": len(distinct) - len(collisions),
                "is_evenly_spaced": bool((gaps == gaps[0]).all()),
                "example": [*distinct[first : first + 2].tolist(), float(rounded[first])],
            }
    return None


def _in_float64(uses: str, values: list[Any]) -> list[Any]:
    """Also where the dtype is left to the default."""
    return [torch.float64 if use == "d" else value for use, value in zip(uses, values, strict=True)]


@dataclass
class _Weight:
    parameter: "weakref.ref[Tensor]"
    dtype: str
    elements: int
    rate: float = 0
    gain: float = 1  # of the schedule's highest learning rate over the present one
    # The sums of the magnitudes of the updates, and of those that left their element as it was.
    intended: float = 0
    lost: float = 0
    is_written: bool = False  # in this step
    is_compensated: bool = False
    name: str = ""


@dataclass
class Updates:
    """Follows one optimizer's steps. Each op that updates a short weight is done in float64 on a sample of it."""

    weights: dict[int, _Weight] = field(default_factory=dict)  # by the parameter's id
    rates: list[float] = field(default_factory=list)
    place: Record | None = None  # of the first op that intends an update
    _series: int = field(default_factory=itertools.count(2).__next__)  # 1 is that of the tallies
    _by_address: dict[int, _Weight] = field(default_factory=dict)
    _worst: tuple[Call, float] | None = None  # the call that has lost the most, with its gain
    _most_lost: float = 0  # in elements

    def begin_step(self, optimizer: Any) -> None:
        self._by_address, rate = {}, 0.0
        # A new parameter may have the id of one that is gone.
        self.weights = {key: weight for key, weight in self.weights.items() if weight.parameter() is not None}
        for group in optimizer.param_groups:
            present = float(group.get("lr") or 0)
            highest = max(present, *(float(group.get(key) or 0) for key in ("initial_lr", "max_lr")))
            rate = max(rate, highest)
            for parameter in group["params"]:
                local = dtensor.local(parameter)
                if type(local) in (Tensor, torch.nn.Parameter) and local.dtype in _SHORT and local.numel():
                    new = _Weight(weakref.ref(parameter), tensors.name_of(local.dtype), local.numel())
                    weight = self._by_address[local.data_ptr()] = self.weights.setdefault(id(parameter), new)
                    weight.gain, weight.is_written = highest / present if present else 1, False
        self.rates.append(rate)

    @property
    def is_active(self) -> bool:
        return bool(self._by_address)

    def watch(self, call: Call) -> bool:
        """Takes an op of the step before it runs. Returns whether it is the one to name."""
        # An optimizer that looks at a weight again may be carrying over what was lost, as Kahan's summation does.
        for tensor in call.used(call.live, "r"):
            if (weight := self._by_address.get(tensor.data_ptr())) and weight.is_written:
                weight.is_compensated = True
        targets = call.used(call.live[:1] + [None] * (len(call.uses) - 1), "u")
        weights = [self._by_address.get(target.data_ptr()) for target in targets]
        if not call.is_aten or not any(weights) or torch.Tag.nondeterministic_seeded in call.op.tags:
            return False
        # Weight decay alone is lost in most short weights, and what counts is the step that follows it.
        if len(flatten(call.live)) == len(targets) or not _is_elementwise(call, targets):
            return False
        call.arguments = mapped(call.live, _sample)
        results, total, lost_elements, gain = call.try_twin(widened) or [], 0.0, 0.0, 1.0
        for weight, old, new in zip(weights, flatten(call.arguments[0]), results, strict=False):
            if weight:
                intended, lost = lost_update(old, new, gain := weight.gain)
                weight.intended += intended
                weight.lost += lost
                weight.is_written = True
                total += intended
                lost_elements += lost and weight.elements * lost / intended
        if lost_elements > self._most_lost:
            call.live = []  # so that the job frees its gradients on time
            self._worst, self._most_lost = (call, gain), lost_elements
        return total > 0 and self.place is None

    def saved(self) -> SavedCall | None:
        """With the sampled elements only."""
        if self._worst is None:
            return None
        call, gain = self._worst
        return call.saved(call.try_twin(contiguous) or [], check="update", gain=gain)

    def measurement(self) -> Record:
        """Of all its steps so far."""
        weights = [weight for weight in self.weights.values() if weight.intended and not weight.is_compensated]
        if any(not weight.name for weight in weights):
            names = _parameter_names()
            for number, weight in enumerate(self.weights.values()):
                weight.name = names.get(id(weight.parameter()), f"parameter {number}")
        described = [
            {"name": each.name, "dtype": each.dtype, "elements": each.elements, "lost": each.lost / each.intended}
            for each in weights
        ]
        return {"check": "update", "series": self._series, "rates": self.rates, "parameters": described}


def _is_elementwise(call: Call, targets: list[Tensor]) -> bool:
    shapes = {target.shape for target in targets}
    is_product = Trait.MULTIPLIES_MATRICES in call.traits
    return not is_product and all(tensor.shape in shapes or not tensor.ndim for tensor in flatten(call.live))


def _sample(tensor: Tensor) -> Tensor:
    """An odd interval does not keep to one column of a matrix."""
    return tensor.reshape(-1)[:: tensor.numel() // _SAMPLED_ELEMENTS | 1].clone() if tensor.ndim else tensor.clone()


def _parameter_names() -> dict[int, str]:
    return {
        id(parameter): f"{name}.{key}" if name else key
        for model in places.models()
        for module, name in _adapters.walk(model, "", set())
        for key, parameter in vars(module).get("_parameters", {}).items()
        if parameter is not None
    }
