"""Reads from the autograd graph whether a plain layer works on whole activations, or on a slice of the tokens.

Plain tensors become DTensors, and come back, at two kinds of node that state their placements. Cut there, the graph
falls into regions. If all of a region's edges are replicated, each rank computes the whole gradient of its parameters.
If all are sharded by token, each computes a part.
"""

import enum
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from .._adapters import fsdp
from .._adapters.dtensor import FROM_LOCAL_NODE, TO_LOCAL_NODE, node_placements
from .meshes import Axis

# Their autograd functions pass gradients through.
_TRANSPARENT = (fsdp.PACKAGE, "torch.nn.modules._functions")


class Edge(enum.Enum):
    WHOLE = enum.auto()
    TOKENS = enum.auto()
    # Where features or heads are sharded, a parameter may as well be a shard itself.
    OTHER = enum.auto()


@dataclass
class Region:
    edges: dict[Axis, set[Edge]] = field(default_factory=lambda: defaultdict(set))
    # It holds code that autograd cannot see into, which may gather or scatter.
    is_opaque: bool = False


def _edge(placement: Any, gradient_placement: Any, ndim: int) -> Edge:
    if placement == gradient_placement and placement.is_replicate():
        return Edge.WHOLE
    if placement == gradient_placement and placement.is_shard() and ndim <= 3 and placement.dim % ndim < ndim - 1:
        return Edge.TOKENS
    return Edge.OTHER


def _edges(node: Any, axes_of: Callable[[Any], list[Axis]]) -> Iterator[tuple[Axis, Edge]]:
    mesh, placements, gradient_placements = node_placements(node)
    ndim = len(node._input_metadata[0].shape)
    for axis, forward, backward in zip(axes_of(mesh), placements, gradient_placements, strict=False):
        yield axis, _edge(forward, backward, ndim)


def _is_opaque(node: Any) -> bool:
    if function := getattr(node, "_forward_cls", None):
        return not function.__module__.startswith(_TRANSPARENT)
    return type(node).__name__ == "CppFunction"


def _neighbours(roots: Any) -> dict[Any, list[Any]]:
    """Of each node, leaving out those across an edge."""
    starts = (getattr(root, "grad_fn", None) or getattr(root, "node", None) for root in roots)
    neighbours: dict[Any, list[Any]] = {node: [] for node in starts if node is not None}
    waiting = list(neighbours)
    while waiting:
        node = waiting.pop()
        for earlier in (earlier for earlier, _ in node.next_functions if earlier is not None):
            if earlier not in neighbours:
                neighbours[earlier] = []
                waiting.append(earlier)
            if node.name() != TO_LOCAL_NODE and earlier.name() != FROM_LOCAL_NODE:
                neighbours[node].append(earlier)
                neighbours[earlier].append(node)
    return neighbours


def find_regions(roots: Any, axes_of: Callable[[Any], list[Axis]]) -> dict[int, Region]:
    """By the id of each leaf of the graph."""
    unvisited = _neighbours(roots)
    regions = {}
    while unvisited:
        region, waiting = Region(), [next(iter(unvisited))]
        while waiting:
            if (node := waiting.pop()) not in unvisited:
                continue
            waiting += unvisited.pop(node)
            if node.name() in (FROM_LOCAL_NODE, TO_LOCAL_NODE):
                for axis, edge in _edges(node, axes_of):
                    region.edges[axis].add(edge)
            elif type(node).__name__ == "AccumulateGrad":
                regions[id(node.variable)] = region
            else:
                region.is_opaque |= _is_opaque(node)

    return regions
