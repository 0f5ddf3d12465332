"""Marks what a job leaves behind besides its training state: its final models, what it saves and what it watches.

What it reads out needs no mark, since the recorder sees those reads as ops. Nothing here keeps a tensor or a module.
"""

from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.nn import Module

from .. import _adapters
from .._adapters.layout import cut
from .bindings import Role
from .models import Models
from .trace import Trace

# Far deeper than any checkpoint, and far from Python's limit on recursion.
_DEEPEST_NESTING = 48
_HOLD_NO_TENSOR = (int, float, str, bytes, type(None), type, FunctionType, ModuleType)


def _holds_values(value: object) -> bool:
    """Compilers copy modules, and fill the copies with stand-ins."""
    return issubclass(type(value), torch.Tensor) and not issubclass(type(value), FakeTensor)


def _own_tensors(module: Module) -> list[tuple[str, Any]]:
    """A module whose `__init__` failed has no tables, and a scripted one has tables that are no dicts."""
    tables = [vars(module).get(kind, {}) for kind in ("_parameters", "_buffers")]
    return [(key, tensor) for table in tables for key, tensor in list(table.items()) if _holds_values(tensor)]


def _parts_of(value: Any) -> list[tuple[object, Any]]:
    """What pickle goes on to, with the keys. It calls no method that the user's classes could have overridden."""
    kind = type(value)
    if issubclass(kind, dict):
        return list(dict.items(value))
    if issubclass(kind, (list, tuple)):
        return list(enumerate((list if issubclass(kind, list) else tuple).__iter__(value)))
    if issubclass(kind, Module):
        return [*_own_tensors(value), *_adapters.children(value)]
    if issubclass(kind, torch.optim.Optimizer):
        return [("state", list(value.state.values()))]
    # A class that says itself what is pickled may leave out any of its attributes.
    chooses = any("__getstate__" in vars(base) for base in kind.__mro__[:-1])
    if chooses or not kind.__dictoffset__:
        return []
    return list(object.__getattribute__(value, "__dict__").items())


def _saved_tensors(
    value: Any, path: str, seen: dict[int, object], depth: int = 0
) -> Iterator[tuple[str, torch.Tensor]]:
    """Like pickle, it looks into each object once. `seen` holds them, so that no id is used again meanwhile."""
    if issubclass(type(value), torch.Tensor):
        yield path, value
    elif depth < _DEEPEST_NESTING and id(value) not in seen:
        seen[id(value)] = value
        for index, (key, part) in enumerate(_parts_of(value)):
            if issubclass(type(part), _HOLD_NO_TENSOR):
                continue
            if type(key) is str:
                inner = f"{path}.{key}" if path else key
            else:
                inner = f"{path}[{key if type(key) is int else index}]"
            yield from _saved_tensors(part, inner, seen, depth + 1)


class Results:
    def __init__(self, trace: Trace, models: Models) -> None:
        self._trace = trace
        self._models = models
        # The ids of modules that are older than the recording, and so may be left over from other work.
        self._older: set[int] = set()

    def note_existing(self) -> None:
        self._older = {id(module) for module in self._models.live_modules()}

    def _mark_final(self, module: Module) -> None:
        """Only its own tensors: a child may outlive it, as those of a slice of a Sequential do."""
        if not (tensors := _own_tensors(module)):
            return
        prefix, owner = self._models.last_name(module)
        for key, tensor in tensors:
            if partition := _adapters.partition_of(tensor):
                with self._trace.muted(), torch._C._DisableTorchDispatch():
                    tensor = cut(*partition)
            if tensor is not None:
                is_older = id(module) in self._older
                self._trace.mark(Role.FINAL_STATE, [(prefix + key, self._trace.id_of(owner), tensor)], is_older)

    def mark_freed_module(self, module: Module) -> None:
        self._mark_final(module)
        self._older.discard(id(module))

    def mark_live_modules(self) -> None:
        for module in self._models.live_modules():
            self._mark_final(module)

    def mark_saved(self, value: object) -> None:
        self._trace.mark(Role.SAVED, [(path, 0, tensor) for path, tensor in _saved_tensors(value, "", {})])

    def mark_watched(self, name: str, tensor: torch.Tensor) -> None:
        self._trace.mark(Role.WATCHED, [(name, 0, tensor)])
