"""`firstdiff.fingerprint`: the C fingerprint of one tensor."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ._library import Dims, Message, as_dims, load
from ._report import Error

if TYPE_CHECKING:
    import torch

_DIGEST_ONLY, _FULL = 0, 1
_HAS_NAN, _HAS_INF, _HAS_BYTES = 1, 2, 8


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("dtype", ctypes.c_int),
        ("ndim", ctypes.c_int),
        ("shape", Dims),
        ("strides", Dims),
        ("global_shape", Dims),
        ("global_offset", Dims),
    )


class _Fingerprint(ctypes.Structure):
    _fields_ = (
        ("digest", ctypes.c_uint64),
        ("sketch", ctypes.c_float * 16),
        ("norm", ctypes.c_float),
        ("max_abs", ctypes.c_float),
        ("flags", ctypes.c_uint8),
        ("byte_count", ctypes.c_uint8),
        ("bytes", ctypes.c_uint8 * 16),
    )


class _Stream(ctypes.Structure):
    _fields_ = (("device_index", ctypes.c_uint32), ("handle", ctypes.c_void_p))


@dataclass(frozen=True, eq=False)
class Fingerprint:
    """Two fingerprints are equal when their dtypes, shapes and digests are."""

    dtype: str
    shape: tuple[int, ...]
    digest: int
    sketch: tuple[float, ...]
    norm: float
    max_abs: float
    has_nan: bool
    has_inf: bool
    exact_bytes: bytes | None

    def _identity(self) -> tuple[str, tuple[int, ...], int]:
        return self.dtype, self.shape, self.digest

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Fingerprint) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())


@functools.cache
def _dtype_numbers() -> dict[str, int]:
    name_of = load().fd_dtype_name
    name_of.restype = ctypes.c_char_p
    numbers: dict[str, int] = {}
    while (name := name_of(len(numbers) + 1).decode()) != "unknown":
        numbers[name] = len(numbers) + 1
    return numbers


def _readable(tensor: torch.Tensor) -> torch.Tensor:
    import torch

    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized or tensor.is_meta:
        raise Error(
            "a sparse, nested, quantized or meta tensor has no plain elements to fingerprint; "
            "pass its to_dense(), values() or int_repr()"
        )
    if tensor.is_conj() or tensor.is_neg():
        tensor = tensor.resolve_conj().resolve_neg()
    if not tensor.is_cpu and not (tensor.is_cuda and torch.version.cuda):
        tensor = tensor.cpu()
    last = tensor.storage_offset() + sum(
        (size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    )
    if tensor.numel() and (
        not torch._C._has_storage(tensor)
        or not tensor.data_ptr()
        or (last + 1) * tensor.element_size() > tensor.untyped_storage().nbytes()
    ):
        raise Error("this tensor has no memory of its own: it was freed, or it wraps others; pass those instead")
    return tensor


def _view_of(
    tensor: torch.Tensor, global_shape: Sequence[int] | None = None, global_offset: Sequence[int] | None = None
) -> _Tensor:
    dtype = str(tensor.dtype).removeprefix("torch.")
    if dtype not in _dtype_numbers():
        raise Error(f"{dtype} cannot be fingerprinted; pass tensor.view(torch.uint8)")
    dims = (as_dims(dims) for dims in (tensor.shape, tensor.stride(), global_shape, global_offset))
    return _Tensor(tensor.data_ptr(), _dtype_numbers()[dtype], tensor.ndim, *dims)


def _threads() -> ctypes.c_size_t:
    import torch

    return ctypes.c_size_t(torch.get_num_threads())


def _compute_on_host(view: _Tensor) -> _Fingerprint:
    out, message = _Fingerprint(), Message()
    read = load().fd_fingerprint_on_threads
    if read(ctypes.byref(view), _FULL, _threads(), ctypes.byref(out), ctypes.byref(message)):
        raise Error(str(message))
    return out


def _compute_on_gpu(views: Sequence[_Tensor], detail: int, device: torch.device) -> ctypes.Array[_Fingerprint]:
    """In one launch, and with one wait for the current stream."""
    import torch

    stream = _Stream(device.index, torch.cuda.current_stream(device).cuda_stream)
    tensors, count = (_Tensor * len(views))(*views), ctypes.c_size_t(len(views))
    out, message = (_Fingerprint * len(views))(), Message()
    if load().fd_fingerprint_on_gpu(tensors, count, detail, ctypes.byref(stream), out, ctypes.byref(message)):
        raise Error(str(message))
    return out


def fingerprint(
    tensor: torch.Tensor, *, global_shape: Sequence[int] | None = None, global_offset: Sequence[int] | None = None
) -> Fingerprint:
    """Fingerprint a tensor, or a shard that starts at `global_offset` in a tensor of `global_shape`.

    A DTensor is fingerprinted as the shard that this rank holds. A tensor on an NVIDIA GPU is read there, on the
    current stream, which the call waits for. One on another device is copied to the host first. On the host, a large
    tensor is read by up to `torch.get_num_threads()` threads.
    """
    import torch

    from ._adapters.dtensor import local_part

    if not isinstance(tensor, torch.Tensor):
        raise Error(f"fingerprint takes a torch.Tensor, not a {type(tensor).__name__}; convert it with torch.as_tensor")
    tensor, place = local_part(tensor)
    if place is not None and global_shape is None and global_offset is None:
        global_shape, global_offset = place.global_shape, place.global_offset
    if {None if dims is None else len(dims) for dims in (global_shape, global_offset)} not in ({None}, {tensor.ndim}):
        raise Error(f"give both global_shape and global_offset, each with {tensor.ndim} numbers")
    tensor = _readable(tensor)
    view = _view_of(tensor, global_shape, global_offset)
    out = _compute_on_gpu([view], _FULL, tensor.device)[0] if tensor.is_cuda else _compute_on_host(view)
    return Fingerprint(
        dtype=str(tensor.dtype).removeprefix("torch."),
        shape=tuple(tensor.shape),
        digest=out.digest,
        sketch=tuple(out.sketch),
        norm=out.norm,
        max_abs=out.max_abs,
        has_nan=bool(out.flags & _HAS_NAN),
        has_inf=bool(out.flags & _HAS_INF),
        exact_bytes=bytes(out.bytes[: out.byte_count]) if out.flags & _HAS_BYTES else None,
    )


def digests(tensors: Iterable[torch.Tensor]) -> list[int]:
    """`fingerprint(tensor).digest` of each plain tensor, at a fraction of the cost for small ones."""
    import torch

    numbers = {getattr(torch, name, None): number for name, number in _dtype_numbers().items()}
    length, out, message = ctypes.c_int64(), _Fingerprint(), Message()
    # A digest goes by the elements' logical order, so a contiguous tensor may be read as one row.
    row = _Tensor(ndim=1, shape=ctypes.pointer(length))
    arguments = ctypes.byref(row), _DIGEST_ONLY, _threads(), ctypes.byref(out), ctypes.byref(message)
    read = load().fd_fingerprint_on_threads
    found: list[int] = []
    on_gpus: dict[torch.device, dict[int, torch.Tensor]] = {}
    for tensor in tensors:
        if tensor.dtype in numbers and tensor.layout == torch.strided and _is_dense_on_host(tensor):
            row.data, row.dtype, length.value = tensor.data_ptr(), numbers[tensor.dtype], tensor.numel()
            if read(*arguments):
                raise Error(str(message))
            found.append(out.digest)
        elif tensor.is_cuda and torch.version.cuda and type(tensor) in (torch.Tensor, torch.nn.Parameter):
            on_gpus.setdefault(tensor.device, {})[len(found)] = _readable(tensor)
            found.append(0)
        else:
            found.append(fingerprint(tensor).digest)
    for device, held in on_gpus.items():
        results = _compute_on_gpu([_view_of(tensor) for tensor in held.values()], _DIGEST_ONLY, device)
        for place, result in zip(held, results, strict=True):
            found[place] = result.digest
    return found


def _is_dense_on_host(tensor: torch.Tensor) -> bool:
    return (
        tensor.is_cpu
        and not (tensor.is_nested or tensor.is_conj() or tensor.is_neg())
        and tensor.is_contiguous()
        and tensor.storage_offset() * tensor.itemsize + tensor.nbytes <= tensor.untyped_storage().nbytes()
    )
