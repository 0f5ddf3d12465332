"""Puts Python's strings and tensors into this process's open trace."""

import array
import contextlib
import ctypes
import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from .._adapters.dtensor import local_part
from .._adapters.layout import Place
from .._adapters.wrappers import inner_tensors, is_transformed, untransformed, wrapped_gradients
from .._library import Dims, as_dims
from .bindings import Hook, Role, encode

_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)
_DEEPEST_NESTING = 3
# A longer list is data, such as token ids, and walking it at each call would be slow.
_LONGEST_LIST = 256

# A value's name, the id of its model's class or 0, and the tensor.
Named = tuple[str, int, Any]


class _Shard(ctypes.Structure):
    _fields_ = (("global_shape", Dims), ("global_offset", Dims), ("is_partial", ctypes.c_bool))


@functools.lru_cache(maxsize=4096)
def _as_shard(place: Place) -> _Shard:
    return _Shard(as_dims(place.global_shape), as_dims(place.global_offset), place.is_partial)


def _tensors_in(value: Any, depth: int = 0) -> Iterator[torch.Tensor]:
    """It calls no method that the user's containers could have overridden."""
    kind = type(value)
    if issubclass(kind, torch.Tensor):
        yield value
        return
    parts: Any = ()
    if issubclass(kind, dict):
        parts = list(itertools.islice(dict.values(value), _LONGEST_LIST))
    elif issubclass(kind, (tuple, list)):
        parts = (tuple if issubclass(kind, tuple) else list).__getitem__(value, slice(_LONGEST_LIST))
    elif dataclasses.is_dataclass(kind):
        parts = list(getattr(value, "__dict__", {}).values())
    for part in parts if depth < _DEEPEST_NESTING else ():
        yield from _tensors_in(part, depth + 1)


def named_tensors(name: str, owner: int, value: Any) -> list[Named]:
    """The tensors that a value is, or holds."""
    if type(value) is torch.Tensor:
        return [(name, owner, value)]
    return [(f"{name}[{index}]" if index else name, owner, tensor) for index, tensor in enumerate(_tensors_in(value))]


class Trace:
    def __init__(self, hook: Hook) -> None:
        self.hook = hook
        self._ids: dict[str, int] = {}
        self._facts: dict[str, str] = {}

    def id_of(self, text: str) -> int:
        known = self._ids.get(text)
        if known is None:
            known = self._ids[text] = self.hook.string(encode(text))
        return known

    def fact(self, key: str, value: object) -> None:
        text = str(value)
        if self._facts.get(key) != text:
            self._facts[key] = text
            self.hook.fact(encode(key), encode(text))

    @contextlib.contextmanager
    def muted(self) -> Iterator[None]:
        try:
            self.hook.mute(1)
            yield
        finally:
            self.hook.mute(-1)

    @contextlib.contextmanager
    def untrusted(self) -> Iterator[None]:
        """For code that may write through pointers, between its ops too."""
        try:
            self.hook.distrust(1)
            yield
        finally:
            self.hook.distrust(-1)

    def _describe(self, tensors: Iterable[Named], fields: list[int], held: list[object]) -> None:
        """Adds the fields of hook/ops.h's NamedTensor, and holds what they point to."""
        ids = self._ids
        for name, owner, tensor in tensors:
            if type(tensor) is torch.Tensor and is_transformed(tensor):
                tensor = untransformed(tensor)
            shard = 0
            if type(tensor) not in _PLAIN_TENSORS:
                tensor, place = local_part(tensor)
                # An AsyncCollectiveTensor: the recorder leaves its memory alone while it is in flight.
                tensor = vars(tensor).get("elem", tensor) if hasattr(type(tensor), "trigger_wait") else tensor
                if parts := inner_tensors(tensor):
                    self._describe([(f"{name}.{part}", owner, inner) for part, inner in parts.items()], fields, held)
                    continue
                if place:
                    held.append(_as_shard(place))
                    shard = ctypes.addressof(held[-1])  # type: ignore[arg-type]
            held.append(tensor)
            fields += ids.get(name) or self.id_of(name), owner, tensor._cdata, shard

    def mark(self, role: Role, tensors: Iterable[Named], only_if_written: bool = False) -> None:
        """In one call, and on a GPU in one launch."""
        fields: list[int] = []
        held: list[object] = []
        self._describe(tensors, fields, held)
        if fields:
            packed = array.array("Q", fields)
            self.hook.mark(role, packed.buffer_info()[0], len(fields) // 4, only_if_written)

    def mark_all(self, role: Role, name: str, value: Any) -> None:
        self.mark(role, named_tensors(name, 0, value))

    def mark_wrapped_gradients(self, roots: Any) -> None:
        """The hook marks the other leaves' gradients, as backward delivers them."""
        self.mark(Role.LEAF_GRADIENT, [("", 0, gradient) for gradient in wrapped_gradients(roots)])

    def hyperparameters(self, name: str, group: dict[str, Any]) -> None:
        """A value that is a tensor, as a learning rate may be, shows in the ops that read it."""
        numbers: dict[str, float] = {}
        for key, value in group.items():
            if isinstance(value, (int, float)):
                numbers[key] = value
            elif isinstance(value, (tuple, list)) and key != "params":
                numbers.update((f"{key}[{i}]", part) for i, part in enumerate(value) if isinstance(part, (int, float)))
        values = (ctypes.c_double * len(numbers))(*numbers.values())
        self.hook.hyperparameters(self.id_of(name), self.id_of(",".join(map(str, numbers))), values, len(numbers))
