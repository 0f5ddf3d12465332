"""The dimensions of device meshes along which a parameter is copied.

For example, on a ("dp", "tp") mesh a DTensor that is sharded on the "tp" submesh is copied along "dp", which its own
mesh leaves out. A plain norm weight in the same model is copied along both.
"""

import enum
import functools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from .._adapters.dtensor import is_dtensor, root_mesh
from .param_table import ParamEntry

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
    """How a parameter lies along an axis. A value that is a sentence is a reason why the copies must agree."""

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


class Meshes:
    """The meshes that one model's parameters lie on."""

    def __init__(self, entries: Sequence[ParamEntry]) -> None:
        self.axes_of = functools.cache(axes_of)
        meshes = dict.fromkeys(entry.parameter.device_mesh for entry in entries if is_dtensor(entry.parameter))
        self.used = dict.fromkeys(axis for mesh in meshes for axis in self.axes_of(mesh))
        # The root comes first. It may be one flat dimension, from which the meshes in use were cut.
        roots = [axis for mesh in meshes for axis in self.axes_of(root_mesh(mesh))]
        kept = [root for root in roots if root in self.used or not self._is_cut(root)]
        self.axes = [axis for axis in dict.fromkeys([*kept, *self.used]) if len(axis.ranks) > 1]
        self._fsdp = {axis for entry in entries for axis in self.reduced_by_fsdp(entry)}

    def _is_cut(self, root: Axis) -> bool:
        return any(len(axis.ranks) > 1 and axis.ranks < root.ranks for axis in self.used)

    def reduced_by_fsdp(self, entry: ParamEntry) -> list[Axis]:
        return self.axes_of(entry.managed_by_fsdp.mesh) if entry.managed_by_fsdp else []

    def relations(self, entry: ParamEntry) -> Iterator[tuple[Axis, Relation]]:
        """For each dimension that the parameter is not known to be sharded along."""
        own = self.axes_of(entry.parameter.device_mesh) if is_dtensor(entry.parameter) else []
        for axis, placement in zip(own, entry.parameter.placements if own else (), strict=True):
            if placement.is_replicate() and len(axis.ranks) > 1:
                yield axis, Relation.REPLICATED
        spanned = set(entry.parameter.device_mesh.mesh.flatten().tolist()) if own else set()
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
