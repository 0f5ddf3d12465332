"""Where a DTensor's local part lies in the whole, and how a parameter is spread over ranks."""

from __future__ import annotations

import functools
import sys
from typing import Any, NamedTuple

import torch

_MEGATRON_ATTRIBUTES = ("tensor_model_parallel", "sequence_parallel", "partition_dim", "allreduce", "shared")


class Place(NamedTuple):
    global_shape: tuple[int, ...]
    global_offset: tuple[int, ...]
    is_partial: bool


class Cut(NamedTuple):
    """A tensor that was cut out of a flat buffer. It has no place if it is the whole."""

    tensor: torch.Tensor
    place: Place | None


def is_dtensor(tensor: torch.Tensor) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return isinstance(tensor, getattr(module, "DTensor", ()))


@functools.lru_cache(maxsize=4096)
def _place(spec: Any, local_shape: tuple[int, ...]) -> Place | None:
    """Worked out here, since PyTorch's own helper runs ops and has changed from release to release."""
    coordinate = spec.mesh.get_coordinate()
    if coordinate is None:
        return None
    size, offset = list(spec.shape), [0] * len(spec.shape)
    # A strided shard is cut after the shards of later mesh dimensions, as FSDP's is after tensor parallelism's.
    cuts = [(index, placement) for index, placement in enumerate(spec.placements) if hasattr(placement, "dim")]
    for index, placement in sorted(cuts, key=lambda cut: hasattr(cut[1], "split_factor")):
        dim = placement.dim
        if hasattr(placement, "split_factor"):
            later = [spec.mesh.size(other) for other, cut in cuts if other > index and cut.dim == dim]
            if later != [placement.split_factor]:
                return None
        chunk = -(-size[dim] // spec.mesh.size(index))
        start = min(chunk * coordinate[index], size[dim])
        offset[dim] += start
        size[dim] = min(chunk, size[dim] - start)
    is_partial = any(placement.is_partial() for placement in spec.placements)
    return Place(tuple(spec.shape), tuple(offset), is_partial) if tuple(size) == local_shape else None


def local_part(tensor: Any) -> tuple[torch.Tensor, Place | None]:
    """The tensor that this rank holds and, for a shard, where it lies."""
    if not is_dtensor(tensor):
        return tensor if type(tensor) is Cut else (tensor, None)
    local = tensor._local_tensor
    return local, _place(tensor._spec, tuple(local.shape))


def _describe_mesh(mesh: Any) -> str:
    names = mesh.mesh_dim_names or [str(index) for index in range(mesh.ndim)]
    dims = ",".join(f"{name}:{size}" for name, size in zip(names, mesh.shape, strict=True))
    ranks = mesh.mesh.flatten().tolist()
    is_counted = ranks == list(range(len(ranks)))
    return f"{dims}@{'all' if is_counted else ','.join(map(str, ranks))}"


def root_mesh(mesh: Any) -> Any:
    if hasattr(mesh, "_get_root_mesh"):
        return mesh._get_root_mesh()
    return sys.modules["torch.distributed.device_mesh"]._mesh_resources.get_root_mesh(mesh)


def describe_sharding(parameter: Any) -> list[str]:
    """Words of the form `key=value`, which docs/trace-format.md explains. It runs ops."""
    words = [
        f"{name}={int(vars(parameter)[name])}"
        for name in _MEGATRON_ATTRIBUTES
        if isinstance(vars(parameter).get(name), int)
    ]
    if is_dtensor(parameter):
        mesh = parameter.device_mesh
        words.append("placements=" + ",".join(str(placement).replace(" ", "") for placement in parameter.placements))
        words += [f"mesh={_describe_mesh(mesh)}", f"root_mesh={_describe_mesh(root_mesh(mesh))}"]
    return words
