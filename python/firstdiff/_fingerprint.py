"""`firstdiff.fingerprint`: the C fingerprint of one tensor."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import math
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


class _Sparse(ctypes.Structure):
    _fields_ = (("starts", ctypes.c_void_p), ("count", ctypes.c_int64), ("length", ctypes.c_int64))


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

    if tensor.is_nested or tensor.is_meta:
        raise Error("a nested or meta tensor has no plain elements to fingerprint; pass a nested one's values()")
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    elif tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    elif tensor._is_zerotensor():
        tensor = torch.zeros((), dtype=tensor.dtype, device="cpu").expand(tensor.shape)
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


def _compute_sparse(tensor: torch.Tensor) -> _Fingerprint:
    """Without making it dense, which may not fit in memory."""
    import torch

    entries = tensor.detach().cpu().to_sparse(layout=torch.sparse_coo).coalesce()
    # Adding to zeros, as to_dense does, turns -0.0 into 0.0.
    values = entries.values().new_zeros(entries.values().shape).add_(entries.values())
    strides = [math.prod(tensor.shape[dim + 1 :]) for dim in range(entries.sparse_dim())]
    starts = (entries.indices() * torch.tensor(strides, dtype=torch.int64, device="cpu")[:, None]).sum(0).sort()
    values = values[starts.indices].contiguous()
    sparse = _Sparse(starts.values.data_ptr(), len(values), math.prod(values.shape[1:]))
    view = _Tensor(values.data_ptr(), _view_of(values).dtype, tensor.ndim, as_dims(tensor.shape))
    out, message = _Fingerprint(), Message()
    read = load().fd_fingerprint_sparse
    if read(ctypes.byref(view), ctypes.byref(sparse), _FULL, ctypes.byref(out), ctypes.byref(message)):
        raise Error(str(message))
    return out


def _combined(wrapper: torch.Tensor, parts: dict[str, Fingerprint]) -> Fingerprint:
    """A wrapper of one tensor of its own dtype and shape has that one's values. Any other's are known only by parts."""
    dtype, shape = str(wrapper.dtype).removeprefix("torch."), tuple(wrapper.shape)
    each = list(parts.values())
    if len(each) == 1 and (each[0].dtype, each[0].shape) == (dtype, shape):
        return each[0]
    identities = repr(sorted((name, part._identity()) for name, part in parts.items()))
    return Fingerprint(
        dtype=dtype,
        shape=shape,
        digest=int.from_bytes(hashlib.blake2b(identities.encode(), digest_size=8).digest(), "little"),
        sketch=(math.nan,) * len(each[0].sketch),
        norm=math.nan,
        max_abs=math.nan,
        has_nan=any(part.has_nan for part in each),
        has_inf=any(part.has_inf for part in each),
        exact_bytes=None,
    )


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
    """Fingerprint a tensor's values, or a shard that starts at `global_offset` in a tensor of `global_shape`.

    A DTensor is fingerprinted as the shard that this rank holds. A tensor on an NVIDIA GPU is read there, on the
    current stream, which the call waits for. One on another device is copied to the host first. On the host, a large
    tensor is read by up to `torch.get_num_threads()` threads.
    """
    import torch

    from ._adapters.dtensor import local_part
    from ._adapters.wrappers import inner_tensors, untransformed

    if not isinstance(tensor, torch.Tensor):
        raise Error(f"fingerprint takes a torch.Tensor, not a {type(tensor).__name__}; convert it with torch.as_tensor")
    tensor, place = local_part(untransformed(tensor))
    if wait := getattr(type(tensor), "trigger_wait", None):
        # An AsyncCollectiveTensor has no value before that.
        tensor = wait(tensor)
    if place is not None and global_shape is None and global_offset is None:
        global_shape, global_offset = place.global_shape, place.global_offset
    if {None if dims is None else len(dims) for dims in (global_shape, global_offset)} not in ({None}, {tensor.ndim}):
        raise Error(f"give both global_shape and global_offset, each with {tensor.ndim} numbers")
    with torch._C._DisableFuncTorch():
        if not tensor.is_nested and (inner := inner_tensors(tensor)):
            where = {"global_shape": global_shape, "global_offset": global_offset}
            parts = {
                name: fingerprint(part, **(where if part.shape == tensor.shape else {})) for name, part in inner.items()
            }
            return _combined(tensor, parts)
        if "sparse" in str(tensor.layout) and global_shape is None and not tensor.is_meta:
            out = _compute_sparse(tensor)
        else:
            plain = _readable(tensor)
            view = _view_of(plain, global_shape, global_offset)
            out = _compute_on_gpu([view], _FULL, plain.device)[0] if plain.is_cuda else _compute_on_host(view)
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
        if tensor.dtype in numbers and _is_plain(tensor) and _is_dense_on_host(tensor):
            row.data, row.dtype, length.value = tensor.data_ptr(), numbers[tensor.dtype], tensor.numel()
            if read(*arguments):
                raise Error(str(message))
            found.append(out.digest)
        elif tensor.is_cuda and torch.version.cuda and _is_plain(tensor):
            on_gpus.setdefault(tensor.device, {})[len(found)] = _readable(tensor)
            found.append(0)
        else:
            found.append(fingerprint(tensor).digest)
    for device, held in on_gpus.items():
        results = _compute_on_gpu([_view_of(tensor) for tensor in held.values()], _DIGEST_ONLY, device)
        for place, result in zip(held, results, strict=True):
            found[place] = result.digest
    return found


def _is_plain(tensor: torch.Tensor) -> bool:
    import torch

    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided


def _is_dense_on_host(tensor: torch.Tensor) -> bool:
    return (
        tensor.is_cpu
        and not (tensor.is_nested or tensor.is_conj() or tensor.is_neg())
        and tensor.is_contiguous()
        and tensor.storage_offset() * tensor.itemsize + tensor.nbytes <= tensor.untyped_storage().nbytes()
    )
