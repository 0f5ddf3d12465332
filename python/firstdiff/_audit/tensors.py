"""Copies of tensors, and the distances between them."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from .._reproduce import flatten, mapped
from .bridge import Unchecked
from .isolation import storage_of

# An op's tensors are held three times over, and its float64 twin's take several times more.
_MOST_BYTES = 1 << 30
MOST_WIDE_ELEMENTS = 1 << 26
MEASURABLE = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128)


def _span(tensor: Tensor) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def _copy_span(tensor: Tensor) -> Tensor:
    lead = tensor.data_ptr() % (256 if tensor.is_cuda else 64) // tensor.itemsize
    if tensor.numel() == 0 or (lead == 0 and tensor.is_contiguous()):
        return tensor.clone()
    memory = tensor.new_empty(lead + _span(tensor))
    memory[lead:] = tensor.as_strided((_span(tensor),), (1,))
    return memory.as_strided(tensor.shape, tensor.stride(), lead)


def copies(values: Any, with_storages: bool = False) -> Any:
    """Strides and alignment choose the kernel, so they stay. A faulty kernel may also read around its tensors."""
    tensors = flatten(values)
    if any(tensor.is_conj() or tensor.is_neg() for tensor in tensors):
        raise Unchecked("layout")
    if sum(_span(tensor) * tensor.itemsize for tensor in tensors if tensor.numel()) > _MOST_BYTES:
        raise Unchecked("size")
    if not with_storages:
        return mapped(values, _copy_span)
    storages: dict[int, Any] = {storage_of(tensor): tensor.untyped_storage() for tensor in tensors}
    if sum(storage.nbytes() for storage in storages.values()) > _MOST_BYTES:
        raise Unchecked("size")
    clones = {key: storage.clone() for key, storage in storages.items()}
    return mapped(values, lambda x: x.new_empty(0).set_(clones[storage_of(x)], x.storage_offset(), x.shape, x.stride()))


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8).view(-1, tensor.itemsize)


def differing_elements(a: Tensor, b: Tensor) -> int:
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return max(a.numel(), b.numel())
    return 0 if torch.equal(a, b) else int((_bytes_of(a) != _bytes_of(b)).any(1).sum())


def are_same(these: Iterable[Tensor], those: Iterable[Tensor]) -> bool:
    return not any(differing_elements(a, b) for a, b in zip(these, those, strict=True))


def as_reals(tensor: Tensor) -> Tensor:
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).double()


def norm(tensor: Tensor) -> float:
    """Over the finite elements."""
    return float(torch.linalg.vector_norm(as_reals(tensor).nan_to_num(0, 0, 0)))


def largest(tensor: Tensor) -> float:
    """The largest finite magnitude."""
    return float(as_reals(tensor).nan_to_num(0, 0, 0).abs().max()) if tensor.numel() else 0


def distance(a: Tensor, b: Tensor) -> float:
    """Over the elements that are finite in both, since a short dtype may rightly overflow."""
    return norm(as_reals(a) - as_reals(b)) if a.shape == b.shape else math.inf


def epsilon_of(dtypes: Iterable[torch.dtype]) -> float:
    """That of the coarsest."""
    return max((torch.finfo(dtype).eps for dtype in dtypes if dtype.is_floating_point or dtype.is_complex), default=0)


def product_epsilon(tensors: Iterable[Tensor]) -> float:
    """Products of float32 matrices may be made in TF32 or bfloat16. cuDNN and Triton use TF32 unasked."""
    settings = [getattr(torch.backends.mkldnn, kind, None) for kind in ("matmul", "conv", "rnn")]
    is_lowered = any(getattr(setting, "fp32_precision", "") in ("bf16", "tf32") for setting in settings)
    try:
        is_lowered |= torch.get_float32_matmul_precision() != "highest"
    except RuntimeError:  # the job mixes the old and the new way to set it
        is_lowered = True
    if is_lowered:
        return torch.finfo(torch.bfloat16).eps
    return torch.finfo(torch.float16).eps if any(not tensor.is_cpu for tensor in tensors) else 0


def noise_like(tensor: Tensor, seed: int) -> Tensor:
    """Of 0.5 to 1.5 in size, with either sign, from a generator of our own."""
    generator = torch.Generator(tensor.device).manual_seed(seed)
    uniform = torch.rand(tensor.shape, generator=generator, dtype=torch.float32, device=tensor.device) * 2 - 1
    return uniform.add(uniform.sign(), alpha=0.5).double()


def describe(values: Any) -> list[str]:
    return [f"{name_of(tensor.dtype)}{list(tensor.shape)}" for tensor in flatten(values)[:8]]


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
