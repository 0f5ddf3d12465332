"""DTensor: where a rank's local part lies in the whole, and the meshes and placements that say so."""

from __future__ import annotations

import functools
import sys
from typing import Any

import torch

from .layout import Cut, Place

# The autograd nodes at which a plain tensor becomes a DTensor, and the reverse.
FROM_LOCAL_NODE, TO_LOCAL_NODE = "_FromTorchTensorBackward", "_ToTorchTensorBackward"


def is_dtensor(tensor: torch.Tensor) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return isinstance(tensor, getattr(module, "DTensor", ()))


def local(tensor: Any) -> Any:
    """This rank's part of a DTensor; anything else as it is."""
    return getattr(tensor, "_local_tensor", tensor)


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
    is_in_order = ranks == list(range(len(ranks)))
    return f"{dims}@{'all' if is_in_order else ','.join(map(str, ranks))}"


def root_mesh(mesh: Any) -> Any:
    if hasattr(mesh, "_get_root_mesh"):
        return mesh._get_root_mesh()
    return sys.modules["torch.distributed.device_mesh"]._mesh_resources.get_root_mesh(mesh)


def describe_sharding(parameter: Any) -> list[str]:
    if not is_dtensor(parameter):
        return []
    mesh = parameter.device_mesh
    placements = ",".join(str(placement).replace(" ", "") for placement in parameter.placements)
    return [f"placements={placements}", f"mesh={_describe_mesh(mesh)}", f"root_mesh={_describe_mesh(root_mesh(mesh))}"]


def spec_of(tensor: Any) -> Any:
    """An object with its `mesh` and `placements`; None for a plain tensor."""
    return getattr(tensor, "_spec", None)


def node_placements(node: Any) -> tuple[Any, Any, Any]:
    """Of a FROM_LOCAL_NODE or TO_LOCAL_NODE: the mesh, the placements, and those of the gradient."""
    if spec := getattr(node, "dtensor_spec", None):
        mesh, placements = spec.mesh, spec.placements
    else:
        mesh, placements = node.forward_input_device_mesh, node.forward_input_placements
    return mesh, placements, node.grad_placements or placements
