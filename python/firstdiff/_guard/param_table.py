"""The parameters that a rank holds now, under the names of the unwrapped model.

Nothing here is kept between steps: FSDP swaps parameters, and `swap_tensors` refuses one that has a weak reference.
"""

import gc
import math
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import Module

from .._adapters import accumulated_gradient, ddp, fsdp, gradient_for_optimizer, megatron, partition_of, walk
from .._adapters.dtensor import local
from .._adapters.layout import Cut, Master, Span, part_of
from .._adapters.masters import MasterTable
from .._fingerprint import Fingerprint, fingerprint
from .._report import Error
from .drift import PARAMETER_KEY

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_remembered_modules: weakref.WeakValueDictionary[int, Module] = weakref.WeakValueDictionary()


@dataclass
class ParamEntry:
    name: str
    parameter: Any
    # None for a tensor that only an optimizer holds.
    model: Module | None = None
    owner: Module | None = None
    managed_by_fsdp: fsdp.ManagedParameter | None = None
    is_stepped: bool = False
    # Such as "model 0".
    holder: str = ""
    is_in_trained_model: bool = True
    # What the optimizer holds in its place, and which of its elements.
    master: tuple[Master, Span] | None = None

    @property
    def gradient(self) -> Any:
        """None if there is none, or if only a part of it is reduced here."""
        if self.master is None:
            return accumulated_gradient(self.parameter)
        master, span = self.master
        if master.gathered_over is not None:
            return None
        own = gradient_for_optimizer(master.buffer) if master.is_copied_late else None
        return accumulated_gradient(self.parameter) if own is None else _span_of(own, span)


def _span_of(buffer: torch.Tensor, span: Span) -> Any:
    part = part_of(buffer, span) if span.length else None
    return part.tensor if type(part) is Cut else part


def trained_by(optimizer: Any) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def as_models(model: Any) -> list[Module]:
    models = list(model) if isinstance(model, (list, tuple)) else [model]
    if not models or not all(isinstance(each, Module) for each in models):
        raise Error(f"the model is a {type(model).__name__}; pass a torch.nn.Module, or a list of them")
    return models


def as_optimizers(optimizer: Any) -> list[Any]:
    """Unwraps wrappers, such as Accelerate's, down to the optimizers whose steps call PyTorch's hooks."""
    if isinstance(optimizer, (list, tuple)) and optimizer:
        return [inner for each in optimizer for inner in as_optimizers(each)]
    if isinstance(optimizer, torch.optim.Optimizer) and getattr(type(optimizer).step, "hooked", False):
        return [optimizer]
    if chained := megatron.inner_optimizers(optimizer):
        return chained
    inner = next(filter(None, (getattr(optimizer, key, None) for key in ("optimizer", "optimizers", "optim"))), None)
    if inner is None:
        raise Error(f"the optimizer is a {type(optimizer).__name__}; pass a torch.optim.Optimizer, or a list of them")
    return as_optimizers(inner)


def as_group(group: Any) -> Any:
    if hasattr(group, "get_group") and group.ndim == 1:
        return group.get_group()
    if not hasattr(group, "group_name"):
        raise Error(
            f"group is a {type(group).__name__}; pass a process group of this rank's, or a mesh of one dimension"
        )
    return group


def _parameters_of(model: Module) -> Iterator[ParamEntry]:
    modules = list(walk(model, "", set()))
    managed = fsdp.managed_parameters(module for module, _ in modules)
    for module, path in modules:
        for key, parameter in module.__dict__.get("_parameters", {}).items():
            if parameter is not None:
                record = managed.get(id(parameter))
                name = f"{path}.{key}" if path else key
                yield ParamEntry(name, record.shard if record else parameter, model, module, record)


def list_parameters(
    models: Sequence[Module | None],
    optimizers: Sequence[Any],
    holders: dict[str, str],
    untrained: Mapping[str, Module] | None = None,
    masters: MasterTable | None = None,
) -> list[ParamEntry]:
    """Each parameter once. A name that an earlier model or optimizer has taken gets a suffix, such as " of model 1".

    `holders` remembers who took each name, since ranks free a model at different times and must still name alike.
    The parameters of the `untrained` models always get their model's key as a suffix.
    """
    entries: dict[int, ParamEntry] = {}

    def add(entry: ParamEntry, holder: str) -> None:
        entry.name += f" of {holder}" if holders.setdefault(entry.name, holder) != holder else ""
        entry.holder = holder
        entries[id(entry.parameter)] = entry

    for number, model in enumerate(models):
        for entry in () if model is None else _parameters_of(model):
            if id(entry.parameter) not in entries:
                add(entry, f"model {number}")
    own = {key: entry.parameter for key, entry in entries.items()}
    for number, optimizer in enumerate(optimizers):
        buffers = set()
        for master in masters.masters(optimizer, own) if masters else ():
            buffers.add(id(master.buffer))
            for parameter, span in master.spans:
                entries[id(parameter)].master, entries[id(parameter)].is_stepped = (master, span), True
        for group_number, group in enumerate(optimizer.param_groups):
            for index, parameter in enumerate(group["params"]):
                if id(parameter) in buffers:
                    continue
                if id(parameter) not in entries:
                    add(ParamEntry(f"param_groups[{group_number}][{index}]", parameter), f"optimizer {number}")
                entries[id(parameter)].is_stepped = True
    for holder, model in (untrained or {}).items():
        for entry in _parameters_of(model):
            entry.name, entry.holder, entry.is_in_trained_model = f"{entry.name} of {holder}", holder, False
            entries.setdefault(id(entry.parameter), entry)
    # ZeRO stage 3 leaves no rank a copy.
    return [entry for entry in entries.values() if not partition_of(entry.parameter)]


def remember_module(module: Module, *_: object) -> None:
    if not torch.compiler.is_dynamo_compiling():
        _remembered_modules[id(module)] = module


def live_modules(entries: Iterable[ParamEntry] = ()) -> list[Module]:
    """The collector does not list what `gc.freeze` has frozen, so those that are known are added."""
    found = [candidate for candidate in gc.get_objects() if issubclass(type(candidate), Module)]
    found += [module for reference in _remembered_modules.valuerefs() if (module := reference()) is not None]
    found += [entry.model for entry in entries if entry.model is not None]
    return list({id(module): module for module in found}.values())


def models_holding(parameters: Sequence[Any], modules: Sequence[Module]) -> list[Module]:
    """The fewest outermost modules that hold these parameters, in an order that every rank finds."""
    places = {id(parameter): place for place, parameter in enumerate(parameters)}
    children = {id(child) for module in modules for child in vars(module).get("_modules", {}).values()}
    candidates = []
    for root in (module for module in modules if id(module) not in children):
        entries = list(_parameters_of(root))
        if own := {places[id(each.parameter)] for each in entries if id(each.parameter) in places}:
            candidates.append(((-len(entries), -len(list(walk(root, "", set()))), min(own)), own, root))
    models, covered = [], set[int]()
    for _, own, root in sorted(candidates, key=lambda candidate: candidate[0]):
        if not own <= covered:
            # A job may wrap one model in DDP again and again.
            models.append(ddp.unwrap(root))
            covered |= own
    return models


def plain_tensors(tensor: Any, key: str = PARAMETER_KEY) -> Iterator[tuple[str, torch.Tensor]]:
    """The plain tensors that hold this rank's part of it."""
    own = local(tensor)
    if type(own) in _PLAIN:
        yield key, own
    elif hasattr(type(own), "__tensor_flatten__"):
        for part in own.__tensor_flatten__()[0]:
            yield from plain_tensors(getattr(own, part), f"{key}.{part}")
    elif isinstance(own, torch.Tensor) and not torch.nn.parameter.is_lazy(own):
        yield key, own


def _is_whole_state(state: Any, shape: Sequence[int]) -> bool:
    """Factored moments count. A slice does not: that optimizer has cut its state over the ranks."""
    if not isinstance(state, torch.Tensor):
        return False
    sizes = state.shape
    if not sizes or sizes == shape:
        return True
    return len(sizes) == len(shape) and all(size in (1, whole) for size, whole in zip(sizes, shape, strict=True))


def _master_tensors(master: Master, span: Span, optimizers: Sequence[Any]) -> Iterator[tuple[str, torch.Tensor]]:
    """A slice has its range in its key, so it is compared only with the same slice."""
    where = "" if span.length == math.prod(span.shape) else f"[{span.first}:{span.first + span.length}]"
    held = {"master": master.buffer} if master.is_copy else {}
    for optimizer in optimizers:
        if isinstance(state := optimizer.state.get(master.buffer), dict):
            held.update(state)
    for key, value in held.items() if span.length else ():
        if isinstance(value, torch.Tensor) and value.shape == master.buffer.shape:
            yield from plain_tensors(_span_of(value, span), f"{key}{where}")
        elif _is_whole_state(value, span.shape):
            yield from plain_tensors(value, str(key))


def tensors_of(entry: ParamEntry, optimizers: Sequence[Any]) -> dict[str, torch.Tensor]:
    """The parameter and its optimizer state."""
    tensors, shape = dict(plain_tensors(entry.parameter)), entry.parameter.shape
    if entry.master is not None:
        tensors.update(_master_tensors(*entry.master, optimizers))
    for optimizer in optimizers:
        state = optimizer.state.get(entry.parameter)
        for key, value in state.items() if isinstance(state, dict) else ():
            if _is_whole_state(value, shape):
                tensors.update(plain_tensors(value, str(key)))
    return tensors


def try_fingerprint(tensor: torch.Tensor) -> Fingerprint | None:
    """None where there are no plain elements to read, as on the meta device."""
    try:
        return fingerprint(tensor)
    except Error:
        return None
