"""Tensors that hold their values in others: those of `torch.func`, and subclasses with `__torch_dispatch__`."""

import array
import dataclasses
import enum
from collections.abc import Iterator
from typing import Any

import torch
from torch._C import _functorch

is_transformed = _functorch.is_functorch_wrapped_tensor

# Attributes of these types say nothing that a wrapper's tensors, dtype and shape do not.
_LABELS = (type(None), bool, str, enum.Enum, torch.dtype, torch.device, torch.layout, torch.Size)


def untransformed(tensor: torch.Tensor) -> torch.Tensor:
    """What a tensor inside `torch.func` holds. Under `vmap` that is the whole batch, stacked as `vmap` returns it."""
    batch_dims = []
    while is_transformed(tensor):
        if _functorch.is_batchedtensor(tensor):
            batch_dims.append(_functorch.maybe_get_bdim(tensor))
        elif _functorch.is_functionaltensor(tensor):
            torch._sync(tensor)
        tensor = _functorch.get_unwrapped(tensor)
    if not any(batch_dims):
        return tensor
    others = list(range(tensor.ndim))
    order = [others.pop(dim) for dim in reversed(batch_dims)]
    with torch._C._DisableFuncTorch(), torch._C._DisableTorchDispatch(), torch.no_grad():
        return tensor.permute(order + others)


def _numbers_in(value: Any) -> Iterator[float]:
    if isinstance(value, (int, float)) and not isinstance(value, _LABELS):
        yield value
    elif isinstance(value, (tuple, list, dict)) and not isinstance(value, torch.Size):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _numbers_in(part)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        yield from _numbers_in([getattr(value, field.name, None) for field in dataclasses.fields(value)])


def inner_tensors(tensor: Any) -> dict[str, torch.Tensor]:
    """All that a subclass makes its values from, by name; nothing if it wraps none, or that is not known.

    Numbers that it keeps beside its tensors, such as a scale, come as one more tensor.
    """
    kind = type(tensor)
    if kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
        return {}
    if tensor.is_nested:
        # Its other tensors are caches. With lengths, some of its values are no part of it.
        return {"values": tensor._values, "offsets": tensor._offsets} if tensor._lengths is None else {}
    if hasattr(kind, "__tensor_flatten__"):
        names, context = tensor.__tensor_flatten__()
        inner = {name: part for name in names if isinstance(part := getattr(tensor, name), torch.Tensor)}
        if inner and (numbers := array.array("d", _numbers_in(context))):
            inner["metadata"] = torch.frombuffer(numbers, dtype=torch.float64)
        return inner
    if not torch._C._has_storage(tensor) or torch._C._data_address(tensor):
        return {}
    # It does not say which attributes count. Any other than a tensor or a label could be a scale, or a mere counter.
    slots = [name for base in kind.__mro__ for name in vars(base).get("__slots__", ())]
    attributes = {**vars(tensor), **{name: getattr(tensor, name, None) for name in slots}}
    inner = {name: part for name, part in attributes.items() if not isinstance(part, _LABELS)}
    return inner if all(isinstance(part, torch.Tensor) for part in inner.values()) else {}
