"""Tensors that hold their values in others: those of `torch.func`, and subclasses with `__torch_dispatch__`."""

import array
import enum
import hashlib
from collections.abc import Iterable, Iterator
from types import BuiltinFunctionType, FunctionType, SimpleNamespace
from typing import Any

import torch
from torch._C import _functorch

is_transformed = _functorch.is_functorch_wrapped_tensor

# Attributes of these types say nothing that a wrapper's tensors, dtype and shape do not.
_INCIDENTAL = (type(None), bool, torch.dtype, torch.device, torch.layout, torch.Size)
# These may say how its tensors are to be read, as the name of a number format does.
_LABELS = (str, enum.Enum)
# These say where it lives, which changes no value.
_PLACES = ("device", "DeviceMesh", "ProcessGroup")
_DEEPEST_NESTING = 8


class _OpaqueError(Exception):
    """An object does not show what it holds."""


def untransformed(tensor: torch.Tensor) -> torch.Tensor:
    """What a tensor inside `torch.func` holds. Under `vmap` that is the whole batch, stacked as `vmap` returns it."""
    batch_dims = []
    while is_transformed(tensor):
        if _functorch.is_batchedtensor(tensor):
            batch_dims.append(_functorch.maybe_get_bdim(tensor))
        elif _functorch.is_functionaltensor(tensor):
            torch._functionalize_sync(tensor)
        tensor = _functorch.get_unwrapped(tensor)
    if not any(batch_dims):
        return tensor
    others = list(range(tensor.ndim))
    order = [others.pop(dim) for dim in reversed(batch_dims)]
    with torch._C._DisableFuncTorch(), torch._C._DisableTorchDispatch(), torch.no_grad():
        return tensor.permute(order + others)


def is_wrapper(tensor: torch.Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def _attributes(value: object) -> dict[str, Any]:
    slots = [vars(base).get("__slots__", ()) for base in type(value).__mro__]
    names = [name for each in slots for name in ([each] if isinstance(each, str) else each)]
    own = {name: getattr(value, name, None) for name in names if name not in ("__dict__", "__weakref__")}
    return {**getattr(value, "__dict__", {}), **own}


def _is_python_class(kind: type) -> bool:
    """One that is written in C has a `__new__` of that kind, and may hold what no attribute shows."""
    return not isinstance(vars(kind).get("__new__"), BuiltinFunctionType) and kind.__module__ != "builtins"


def _contents(value: Any, path: str = "", depth: int = 0) -> Iterator[tuple[str, torch.Tensor | float | str]]:
    """The tensors and numbers in a value, and all else as text that is the same in every process."""
    kind = type(value)
    if value is None or any(base.__name__ in _PLACES for base in kind.__mro__):
        return
    if depth > _DEEPEST_NESTING:
        raise _OpaqueError
    parts: dict[Any, Any] = {}
    if isinstance(value, enum.Enum):
        yield path, f"{kind.__name__}.{value.name}"
    elif isinstance(value, (torch.Tensor, float)) or (kind is int and abs(value) <= 2**53):
        yield path, value
    elif isinstance(value, (int, complex, str, torch.dtype, torch.layout, torch.memory_format, torch.qscheme)):
        yield path, repr(value)
    elif isinstance(value, (type, BuiltinFunctionType, torch._ops.OpOverload, torch._ops.OpOverloadPacket)):
        yield path, value.__name__
    elif isinstance(value, FunctionType):
        yield path, value.__code__.co_code.hex()
        closure = [cell.cell_contents for cell in value.__closure__ or ()]
        parts = dict(enumerate([value.__code__.co_consts, value.__code__.co_names, value.__defaults__, closure]))
    elif isinstance(value, (set, frozenset, dict)) and all(isinstance(key, (str, int, enum.Enum)) for key in value):
        parts = {key: value[key] if isinstance(value, dict) else True for key in sorted(value, key=repr)}
    elif isinstance(value, (tuple, list)):
        parts = dict(enumerate(value))
    elif kind is SimpleNamespace or all(_is_python_class(base) for base in kind.__mro__[:-1]):
        yield path, kind.__name__
        parts = dict(sorted(_attributes(value).items()))
    else:
        yield path, memoryview(value).tobytes().hex()
    for key, part in parts.items():
        yield from _contents(part, f"{path}/{key!r}", depth + 1)


def _context_tensors(context: Any) -> dict[str, torch.Tensor]:
    """Numbers stay numbers, so that a scale's error has a size. Text, and the place of each part, become a digest."""
    try:
        contents = list(_contents(context))
    except (TypeError, ValueError):
        raise _OpaqueError from None
    tensors = {f"context[{i}]": part for i, (_, part) in enumerate(contents) if isinstance(part, torch.Tensor)}
    if numbers := array.array("d", (part for _, part in contents if isinstance(part, (int, float)))):
        tensors["metadata"] = torch.frombuffer(numbers, dtype=torch.float64)
    if contents:
        text = ascii([(path, part if isinstance(part, str) else None) for path, part in contents])
        digest = hashlib.blake2b(text.encode(), digest_size=8).digest()
        tensors["labels"] = torch.frombuffer(bytearray(digest), dtype=torch.int64)
    return tensors


def inner_tensors(tensor: Any) -> dict[str, torch.Tensor]:
    """All that a subclass makes its values from, by name; nothing if it wraps none, or that is not known.

    What it keeps beside its tensors, such as a scale or the name of a format, comes as further tensors.
    """
    kind = type(tensor)
    if not is_wrapper(tensor):
        return {}
    if tensor.is_nested:
        # Its other tensors are caches. With lengths, some of its values are no part of it.
        return {"values": tensor._values, "offsets": tensor._offsets} if tensor._lengths is None else {}
    if hasattr(kind, "__tensor_flatten__"):
        names, context = tensor.__tensor_flatten__()
        inner = {name: part for name in names if isinstance(part := getattr(tensor, name), torch.Tensor)}
        try:
            return inner and {**inner, **_context_tensors(context)}
        except _OpaqueError:
            return {}
    if not torch._C._has_storage(tensor) or torch._C._data_address(tensor):  # type: ignore[attr-defined]
        return {}
    # It does not say which attributes count. Any other than a tensor or a label could be a scale, or a mere counter.
    attributes = {name: part for name, part in _attributes(tensor).items() if not isinstance(part, _INCIDENTAL)}
    inner = {name: part for name, part in attributes.items() if isinstance(part, torch.Tensor)}
    labels = {name: part for name, part in attributes.items() if isinstance(part, _LABELS)}
    return {**inner, **_context_tensors(labels)} if inner and len(inner) + len(labels) == len(attributes) else {}


def wrapped_gradients(roots: Iterable[Any]) -> Iterator[torch.Tensor]:
    """The gradients that are wrappers, of the leaves behind these tensors or gradient edges."""
    pending: list[Any] = [root.grad_fn if isinstance(root, torch.Tensor) else root.node for root in roots]
    seen: set[Any] = {None}
    while pending:
        if (node := pending.pop()) in seen:
            continue
        seen.add(node)
        pending.extend(following for following, _ in node.next_functions)
        if node.name() == "torch::autograd::AccumulateGrad":
            gradient = node.variable.grad
            if gradient is not None and is_wrapper(gradient):
                yield gradient
