"""The dimensions of device meshes along which a parameter is copied, with the process groups that reduce along them."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from .._adapters.dtensor import is_dtensor, root_mesh
from .declarations import Declaration, Purpose, Relation, purpose_of
from .param_table import ParamEntry


@dataclass(frozen=True)
class Axis:
    """The ranks that differ from this one in one dimension alone."""

    ranks: frozenset[int]
    name: str = field(compare=False)
    # It gives the process group, which a dimension need not have until one is asked for.
    get_group: Any = field(compare=False)

    @property
    def is_for_data(self) -> bool:
        return purpose_of(self.name) == Purpose.DATA

    @property
    def is_for_stages(self) -> bool:
        return purpose_of(self.name) == Purpose.STAGES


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

    def __init__(self, entries: Sequence[ParamEntry], declarations: Sequence[Declaration]) -> None:
        self.axes_of = functools.cache(axes_of)
        meshes = dict.fromkeys(entry.parameter.device_mesh for entry in entries if is_dtensor(entry.parameter))
        self.used = dict.fromkeys(axis for mesh in meshes for axis in self.axes_of(mesh))
        roots = [axis for mesh in meshes for axis in self.axes_of(root_mesh(mesh))]
        self._by_ranks = {axis.ranks: axis for axis in reversed([*roots, *self.used]) if len(axis.ranks) > 1}
        declared = {axis.ranks for declaration in declarations for axis in declaration.axes}
        known = dict.fromkeys([*roots, *self.used])
        self.axes = [axis for axis in known if len(axis.ranks) > 1 and (axis.ranks in declared or axis in self.used)]

    def reduced_by_fsdp(self, entry: ParamEntry) -> list[Axis]:
        return self.axes_of(entry.managed_by_fsdp.mesh) if entry.managed_by_fsdp else []

    def relations(self, declaration: Declaration) -> Iterator[tuple[Axis, Relation]]:
        """For each dimension that the parameter is not known to be sharded along."""
        return ((self._by_ranks[axis.ranks], axis.relation) for axis in declaration.axes)
