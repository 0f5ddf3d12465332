"""The dimensions of device meshes along which a parameter is copied."""

import enum
import functools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from .._shards import is_dtensor, root_mesh
from .inventory import Held

# A mesh does not say what a dimension that no DTensor uses is for. Its name usually does.
_DATA_NAME = re.compile(r"(d?dp|data|replica\w*|batch)(_\w+)?", re.IGNORECASE)
_STAGE_NAME = re.compile(r"(pp|pipe|pipeline|stages?)(_\w+)?", re.IGNORECASE)
_EXPERT_NAME = re.compile(r"(ep|experts?)(_\w+)?", re.IGNORECASE)


@dataclass(frozen=True)
class Axis:
    """The ranks that differ from this one in one dimension alone."""

    ranks: frozenset[int]
    name: str = field(compare=False)
    # It gives the process group, which a dimension need not have until one is asked for.
    get_group: Any = field(compare=False)

    @property
    def is_for_data(self) -> bool:
        return bool(_DATA_NAME.fullmatch(self.name))

    @property
    def is_for_stages(self) -> bool:
        return bool(_STAGE_NAME.fullmatch(self.name))


class Relation(enum.Enum):
    """Those with a sentence are reasons why the copies must agree."""

    REPLICATED = "their placement is Replicate on mesh dimension {!r}"
    LEFT_OUT = "their mesh leaves out dimension {!r}"
    PLAIN = "they are plain tensors in a model that spans mesh dimension {!r}"
    # No DTensor uses the dimension, so the job may have cut the parameter along it by hand.
    UNKNOWN = 1
    # The dimension is one of pipeline stages or of experts.
    APART = 2


def axes_of(mesh: Any) -> list[Axis]:
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        return []
    ranks = mesh.mesh
    return [
        Axis(
            frozenset(ranks[(*coordinate[:dim], slice(None), *coordinate[dim + 1 :])].tolist()),
            mesh.mesh_dim_names[dim] if mesh.mesh_dim_names else str(dim),
            functools.partial(mesh.get_group, dim),
        )
        for dim in range(mesh.ndim)
    ]


def shard_coordinates(parameter: Any) -> str:
    if not is_dtensor(parameter):
        return ""
    places = zip(parameter.placements, parameter.device_mesh.get_coordinate() or (), strict=False)
    return "".join(f"|{placement}@{place}" for placement, place in places if not placement.is_replicate())


class Meshes:
    """Those that one model's parameters lie on."""

    def __init__(self, inventory: Sequence[Held]) -> None:
        self.axes_of = functools.cache(axes_of)
        meshes = dict.fromkeys(held.parameter.device_mesh for held in inventory if is_dtensor(held.parameter))
        self.used = dict.fromkeys(axis for mesh in meshes for axis in self.axes_of(mesh))
        # The root comes first. It may be one flat dimension, from which the meshes in use were cut.
        roots = [axis for mesh in meshes for axis in self.axes_of(root_mesh(mesh))]
        kept = [root for root in roots if root in self.used or not self._is_cut(root)]
        self.axes = [axis for axis in dict.fromkeys([*kept, *self.used]) if len(axis.ranks) > 1]
        self._fsdp = {axis for held in inventory for axis in self.reduced_by_fsdp(held)}

    def _is_cut(self, root: Axis) -> bool:
        return any(len(axis.ranks) > 1 and axis.ranks < root.ranks for axis in self.used)

    def reduced_by_fsdp(self, held: Held) -> list[Axis]:
        return self.axes_of(held.fsdp.mesh_info.mesh) if held.fsdp else []

    def relations(self, held: Held) -> Iterator[tuple[Axis, Relation]]:
        """For each dimension that the parameter is not known to be sharded along."""
        own = self.axes_of(held.parameter.device_mesh) if is_dtensor(held.parameter) else []
        for axis, placement in zip(own, held.parameter.placements if own else (), strict=True):
            if placement.is_replicate() and len(axis.ranks) > 1:
                yield axis, Relation.REPLICATED
        spanned = set(held.parameter.device_mesh.mesh.flatten().tolist()) if own else set()
        for axis in self.axes:
            if len(axis.ranks & spanned) <= 1:
                spanned |= axis.ranks
                yield axis, self._relation(axis, is_plain=not own)

    def _relation(self, axis: Axis, is_plain: bool) -> Relation:
        if axis.is_for_stages or (axis not in self.used and _EXPERT_NAME.fullmatch(axis.name)):
            return Relation.APART
        # What FSDP is told to ignore is often sharded by hand.
        if (is_plain and axis in self._fsdp) or not (axis in self.used or axis.is_for_data):
            return Relation.UNKNOWN
        return Relation.PLAIN if is_plain else Relation.LEFT_OUT
