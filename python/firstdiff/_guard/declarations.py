"""What names and declarations say about who must agree. The rules are the C library's, and `replicas` uses them too."""

import ctypes
import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch.distributed as dist
from torch.nn import Module

from .. import _adapters
from .._library import Message, load
from .._report import Error
from .param_table import ParamEntry


class Purpose(enum.IntEnum):
    """An fd_dim_purpose."""

    UNKNOWN = 0
    DATA = 1
    STAGES = 2
    EXPERTS = 3


class Relation(enum.IntEnum):
    """An fd_axis_relation: how a parameter lies along an axis."""

    REPLICATED = 0
    LEFT_OUT = 1
    PLAIN = 2
    UNKNOWN = 3
    APART = 4


class DeclaredAxis(NamedTuple):
    name: str
    ranks: frozenset[int]
    relation: Relation


class Declaration(NamedTuple):
    """What the guard needs of an fd_declaration."""

    axes: Sequence[DeclaredAxis]
    ddp_group: str | None
    zero_group: str | None
    data_parallel_group: str | None
    tensor_parallel_group: str | None
    shard_key: int
    is_expert: bool
    is_marked_shard: bool
    is_marked_shared: bool
    is_whole_in_stage: bool


class _DescribedParam(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_char_p) for name in ("name", "model", "sharding")),
        *((name, ctypes.c_bool) for name in ("is_shard", "is_expert")),
    )


class _Axis(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("ranks", ctypes.POINTER(ctypes.c_int64)),
        ("rank_count", ctypes.c_size_t),
        ("key", ctypes.c_uint64),
        ("relation", ctypes.c_int),
    )


class _Declaration(ctypes.Structure):
    _fields_ = (
        ("axes", ctypes.POINTER(_Axis)),
        ("axis_count", ctypes.c_size_t),
        ("ddp_group", ctypes.c_char_p),
        ("zero_group", ctypes.c_char_p),
        ("shard_key", ctypes.c_uint64),
        ("local_sgd_after", ctypes.c_int64),
        ("is_frozen_in_ddp", ctypes.c_bool),
        ("is_expert", ctypes.c_bool),
        ("is_marked_shard", ctypes.c_bool),
        ("is_marked_shared", ctypes.c_bool),
        ("is_whole_in_stage", ctypes.c_bool),
        ("data_parallel_group", ctypes.c_char_p),
        ("tensor_parallel_group", ctypes.c_char_p),
    )


_Receiver = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.POINTER(_Declaration))


def purpose_of(dimension: str) -> Purpose:
    return Purpose(load().fd_purpose_of_dim(dimension.encode()))


def _describe(entry: ParamEntry, groups: dict[int, str]) -> _DescribedParam:
    """In the words that a recording has."""
    parameter = entry.parameter
    words = " ".join([*_adapters.describe_sharding(parameter), groups.get(id(parameter), "")])
    name = entry.name.partition(" of ")[0].encode(errors="replace")
    return _DescribedParam(name, b"%d" % id(entry.model), words.encode(), _adapters.is_hidden_shard(parameter))


def declarations_of(entries: Sequence[ParamEntry], modules: Sequence[Module]) -> list[Declaration]:
    """`entries` are all of this rank's parameters, and `modules` include their wrappers."""
    masters = {id(entry.master[0]): entry.master[0] for entry in entries if entry.master}
    groups = _adapters.describe_groups(modules, list(masters.values()))
    described = (_DescribedParam * len(entries))(*(_describe(entry, groups) for entry in entries))
    rank_sets: dict[int, frozenset[int]] = {}
    declarations = []

    def copy_axis(axis: Any) -> DeclaredAxis:
        if axis.key not in rank_sets:
            rank_sets[axis.key] = frozenset(axis.ranks[: axis.rank_count])
        return DeclaredAxis(axis.name.decode(), rank_sets[axis.key], Relation(axis.relation))

    def receive(_: object, received: Any) -> None:
        for own, param in zip(received[: len(entries)], described, strict=True):
            declarations.append(
                Declaration(
                    [copy_axis(axis) for axis in own.axes[: own.axis_count]],
                    own.ddp_group and own.ddp_group.decode(),
                    own.zero_group and own.zero_group.decode(),
                    own.data_parallel_group and own.data_parallel_group.decode(),
                    own.tensor_parallel_group and own.tensor_parallel_group.decode(),
                    own.shard_key,
                    own.is_expert,
                    own.is_marked_shard or param.is_shard,
                    own.is_marked_shared,
                    own.is_whole_in_stage,
                )
            )

    rank, count, message = ctypes.c_int64(dist.get_rank()), ctypes.c_size_t(len(entries)), Message()
    if load().fd_declared_replicas(rank, described, count, _Receiver(receive), None, ctypes.byref(message)):
        raise Error(str(message))
    return declarations
