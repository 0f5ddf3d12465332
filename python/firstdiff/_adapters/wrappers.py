"""Tensors that hold their values in others: those of `torch.func`, and subclasses with `__torch_dispatch__`."""

import array
import dataclasses
import enum
from collections.abc import Iterable, Iterator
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


def _contents(value: Any) -> Iterator[Any]:
    if isinstance(value, _LABELS):
        return
    if isinstance(value, (tuple, list, dict)):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _contents(part)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        yield from _contents([getattr(value, field.name, None) for field in dataclasses.fields(value)])
    else:
        yield value


def inner_tensors(tensor: Any) -> dict[str, torch.Tensor]:
    """All that a subclass makes its values from, by name; nothing if it wraps none, or that is not known.

    Numbers that it keeps beside its tensors, such as a scale, come as one more tensor.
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
        contents = list(_contents(context))
        inner.update((f"context[{i}]", part) for i, part in enumerate(contents) if isinstance(part, torch.Tensor))
        if inner and (numbers := array.array("d", (part for part in contents if isinstance(part, (int, float))))):
            inner["metadata"] = torch.frombuffer(numbers, dtype=torch.float64)
        return inner
    if not torch._C._has_storage(tensor) or torch._C._data_address(tensor):  # type: ignore[attr-defined]
        return {}
    # It does not say which attributes count. Any other than a tensor or a label could be a scale, or a mere counter.
    slots = [name for base in kind.__mro__ for name in vars(base).get("__slots__", ())]
    attributes = {**vars(tensor), **{name: getattr(tensor, name, None) for name in slots}}
    inner = {name: part for name, part in attributes.items() if not isinstance(part, _LABELS)}
    return inner if all(isinstance(part, torch.Tensor) for part in inner.values()) else {}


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
