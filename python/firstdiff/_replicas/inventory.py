"""The parameters that a rank holds now, under the names of the unwrapped model.

Nothing here is kept between steps: FSDP swaps parameters, and `swap_tensors` refuses one that has a weak reference.
"""

import gc
import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from .._fingerprint import Fingerprint, fingerprint
from .._models import walk
from .._report import Error
from .drift import ITSELF

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_noticed: weakref.WeakValueDictionary[int, Module] = weakref.WeakValueDictionary()


@dataclass
class Held:
    name: str
    parameter: Any
    # None for a tensor that only an optimizer holds.
    model: Module | None = None
    owner: Module | None = None
    # FSDP's record of it.
    fsdp: Any = None
    is_stepped: bool = False


def trained_by(optimizer: Any) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def as_models(model: Any) -> list[Module]:
    models = list(model) if isinstance(model, (list, tuple)) else [model]
    if not models or not all(isinstance(each, Module) for each in models):
        raise Error(f"the model is a {type(model).__name__}; pass a torch.nn.Module, or a list of them")
    return models


def as_optimizers(optimizer: Any) -> list[Any]:
    """Wrappers, such as Accelerate's, give way to the optimizers whose steps PyTorch announces."""
    if isinstance(optimizer, (list, tuple)) and optimizer:
        return [inner for each in optimizer for inner in as_optimizers(each)]
    if isinstance(optimizer, torch.optim.Optimizer) and getattr(type(optimizer).step, "hooked", False):
        return [optimizer]
    inner = getattr(optimizer, "optimizer", None) or getattr(optimizer, "optimizers", None)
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


def _fsdp_records(module: Module) -> Iterator[Any]:
    if hasattr(type(module), "_get_fsdp_state"):
        state = module._get_fsdp_state()  # type: ignore[operator]
        for group in getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]:
            yield from group.fsdp_params if group else ()


def _parameters_of(model: Module) -> Iterator[Held]:
    modules = list(walk(model, "", set()))
    # After a forward pass a module may still hold FSDP's gathered copy, and not the shard that is trained.
    records = {
        id(getattr(record._module_info.module, record._module_info.param_name)): record
        for module, _ in modules
        for record in _fsdp_records(module)
    }
    for module, path in modules:
        for key, parameter in module.__dict__.get("_parameters", {}).items():
            if parameter is not None:
                record = records.get(id(parameter))
                name = f"{path}.{key}" if path else key
                yield Held(name, record.sharded_param if record else parameter, model, module, record)


def take_inventory(models: Sequence[Module | None], optimizers: Sequence[Any], holders: dict[str, str]) -> list[Held]:
    """`holders` remembers who had each name first. Ranks free a model at different times, and must still name alike."""
    inventory: dict[int, Held] = {}

    def add(held: Held, holder: str) -> None:
        held.name += f" of {holder}" if holders.setdefault(held.name, holder) != holder else ""
        inventory[id(held.parameter)] = held

    for number, model in enumerate(models):
        for held in () if model is None else _parameters_of(model):
            if id(held.parameter) not in inventory:
                add(held, f"model {number}")
    for number, optimizer in enumerate(optimizers):
        for group_number, group in enumerate(optimizer.param_groups):
            for index, parameter in enumerate(group["params"]):
                if id(parameter) not in inventory:
                    add(Held(f"param_groups[{group_number}][{index}]", parameter), f"optimizer {number}")
                inventory[id(parameter)].is_stepped = True
    return list(inventory.values())


def local(tensor: Any) -> Any:
    """This rank's part of a DTensor; anything else as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def notice_module(module: Module, *_: object) -> None:
    if not torch.compiler.is_dynamo_compiling():
        _noticed[id(module)] = module


def live_modules(inventory: Iterable[Held] = ()) -> list[Module]:
    """The collector does not list what `gc.freeze` has frozen, so those that are known are added."""
    found = [candidate for candidate in gc.get_objects() if issubclass(type(candidate), Module)]
    found += [module for reference in _noticed.valuerefs() if (module := reference()) is not None]
    found += [held.model for held in inventory if held.model is not None]
    return list({id(module): module for module in found}.values())


def _unwrapped(model: Module) -> Module:
    """A job may wrap one model in DDP again and again."""
    return model.module if isinstance(model, DistributedDataParallel) else model


def models_holding(parameters: Sequence[Any], modules: Sequence[Module]) -> list[Module]:
    """The fewest outermost modules that hold these parameters, in an order that every rank finds."""
    places = {id(parameter): place for place, parameter in enumerate(parameters)}
    children = {id(child) for module in modules for child in vars(module).get("_modules", {}).values()}
    candidates = []
    for root in (module for module in modules if id(module) not in children):
        held = list(_parameters_of(root))
        if own := {places[id(each.parameter)] for each in held if id(each.parameter) in places}:
            candidates.append(((-len(held), -len(list(walk(root, "", set()))), min(own)), own, root))
    models, covered = [], set[int]()
    for _, own, root in sorted(candidates, key=lambda candidate: candidate[0]):
        if not own <= covered:
            models.append(_unwrapped(root))
            covered |= own
    return models


def ddp_wrappers(modules: Iterable[Module]) -> dict[int, Any]:
    """By the id of each parameter that one has made equal across its group."""
    wrappers = [each for each in modules if isinstance(each, DistributedDataParallel) and "reducer" in vars(each)]
    return {id(parameter): wrapper for wrapper in wrappers for parameter in wrapper._module_parameters}


def pieces(tensor: Any, key: str = ITSELF) -> Iterator[tuple[str, torch.Tensor]]:
    """The plain tensors that hold this rank's part of it."""
    own = local(tensor)
    if type(own) in _PLAIN:
        yield key, own
    elif hasattr(type(own), "__tensor_flatten__"):
        for part in own.__tensor_flatten__()[0]:
            yield from pieces(getattr(own, part), f"{key}.{part}")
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


def tensors_of(held: Held, optimizers: Sequence[Any]) -> dict[str, torch.Tensor]:
    """The parameter and its optimizer state."""
    tensors, shape = dict(pieces(held.parameter)), held.parameter.shape
    for optimizer in optimizers:
        state = optimizer.state.get(held.parameter)
        for key, value in state.items() if isinstance(state, dict) else ():
            if _is_whole_state(value, shape):
                tensors.update(pieces(value, str(key)))
    return tensors


def read(tensor: torch.Tensor) -> Fingerprint | None:
    """None where there are no plain elements to read, as on the meta device."""
    try:
        return fingerprint(tensor)
    except Error:
        return None
