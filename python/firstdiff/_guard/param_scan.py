"""Describes this rank's parameters for `agreement.py`: how each started, and what PyTorch and the user say of it.

A parameter is fingerprinted twice only: when it is first seen, and at its first gradient. Either makes the scan stale,
and the ranks then work out their agreements again.
"""

import ctypes
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch.distributed as dist
from torch.nn import Module

from .._adapters.dtensor import local
from .._library import load
from . import listeners
from .agreement import Claim, Gradient, ParamInfo, Role
from .declarations import Declaration, Purpose, Relation, declarations_of, purpose_of
from .param_table import ParamEntry, plain_tensors, try_fingerprint
from .settings import Rule, rule_for

_EMBEDDING_NAME = re.compile(r"(^|[._])(emb|wte)", re.IGNORECASE)
_REASONS = {
    Relation.REPLICATED: "their placement is Replicate on mesh dimension {!r}",
    Relation.LEFT_OUT: "their mesh leaves out dimension {!r}",
    Relation.PLAIN: "they are plain tensors in a model that spans mesh dimension {!r}",
}


def first_gradient(gradient: Any) -> Gradient | None:
    """None if it is zero or not finite, since such gradients are equal on unrelated ranks too."""
    seen = try_fingerprint(local(gradient))
    if seen is None or not seen.max_abs or seen.has_nan or seen.has_inf:
        return None
    return Gradient(seen.digest, seen.sketch)


def _role(entry: ParamEntry, declaration: Declaration) -> Role:
    kind = type(entry.owner).__name__.lower()
    if declaration.is_expert:
        return Role.EXPERT
    if declaration.is_marked_shared or "embedding" in kind or _EMBEDDING_NAME.search(entry.name):
        return Role.SHARD if declaration.is_marked_shard and not declaration.is_marked_shared else Role.EMBEDDING
    if declaration.is_marked_shard or any(purpose_of(axis.name) == Purpose.STAGES for axis in declaration.axes):
        return Role.SHARD
    if declaration.is_whole_in_stage:
        return Role.WHOLE
    return Role.NORM if "norm" in kind else Role.OTHER


def _claim(ranks: Iterable[int], reason: str, is_certain: bool = True) -> Claim:
    ordered = tuple(sorted(ranks))
    return Claim(f"{ordered[0]}:{hash(ordered)}", reason, is_certain)


def _claims(declaration: Declaration) -> Iterator[Claim]:
    for axis in declaration.axes:
        if axis.relation in _REASONS:
            yield _claim(axis.ranks, _REASONS[axis.relation].format(axis.name), axis.relation != Relation.PLAIN)
    if declaration.ddp_group is not None:
        yield Claim(f"ddp:{declaration.ddp_group}", "DDP replicates them")
    if declaration.zero_group is not None:
        yield Claim(f"zero:{declaration.zero_group}", "their optimizer gathers them after each step")
    if declaration.data_parallel_group is not None:
        yield Claim(f"data:{declaration.data_parallel_group}", "they are in one of Megatron's data-parallel groups")
    if declaration.tensor_parallel_group is not None:
        reason = "Megatron does not shard them over its tensor-parallel group"
        yield Claim(f"tensor:{declaration.tensor_parallel_group}", reason, is_certain=False)
    elif declaration.is_whole_in_stage and not listeners.stage_peers:
        yield Claim("stage", "Megatron's attributes say that they are not sharded", is_certain=False)


def _first_info(entry: ParamEntry) -> ParamInfo | None:
    tensor = next((piece for _, piece in plain_tensors(entry.parameter)), None)
    if tensor is None or (seen := try_fingerprint(tensor)) is None:
        return None
    first = tensor[(0,) * tensor.ndim] if tensor.numel() else tensor
    is_constant = try_fingerprint(first.expand_as(tensor)) == seen
    is_norm = "norm" in type(entry.owner).__name__.lower()
    looks_random = load().fd_looks_random(
        ctypes.c_int64(tensor.numel()), ctypes.c_double(seen.norm), ctypes.c_double(seen.max_abs), is_norm
    )
    return ParamInfo(
        0,
        entry.name,
        f"{seen.dtype}{list(seen.shape)}",
        seen.digest,
        is_constant=is_constant,
        is_vector=tensor.squeeze().ndim <= 1,
        shape=seen.shape,
        start_sketch=seen.sketch if looks_random and not is_constant else (),
    )


class ParamScan:
    def __init__(self, rules: Sequence[Rule]) -> None:
        self._rules = rules
        self._built: dict[str, int] = {}
        self._seen: dict[str, ParamInfo] = {}
        self._trained: set[str] = set()
        self.is_stale = True

    def record_built(self, entries: Sequence[ParamEntry]) -> None:
        self._built = {info.name: info.start for info in map(_first_info, entries) if info}

    def forget(self) -> None:
        self._seen.clear()
        self._trained.clear()
        self.is_stale = True

    def observe(self, entries: Sequence[ParamEntry], step: int) -> None:
        for entry in entries:
            if entry.name not in self._seen and (info := _first_info(entry)):
                self._seen[entry.name] = info._replace(built=self._built.get(entry.name), since=step)
                self.is_stale = True
            if entry.name not in self._trained and entry.name in self._seen and entry.gradient is not None:
                self._seen[entry.name] = self._seen[entry.name]._replace(
                    gradient=first_gradient(entry.gradient), since=step
                )
                self._trained.add(entry.name)
                self.is_stale = True

    def _describe(self, entry: ParamEntry, declaration: Declaration, all_ranks: Sequence[int]) -> ParamInfo:
        info = self._seen[entry.name]
        info = info._replace(
            rank=dist.get_rank(),
            signature=f"{info.signature}|{declaration.shard_key}",
            model="" if entry.model is None else entry.holder,
            module=entry.name.rpartition(".")[0],
            is_unstepped=entry.parameter.requires_grad and not entry.is_stepped and entry.is_in_trained_model,
            is_updated_late=bool(entry.master and (entry.master[0].is_copied_late or entry.master[0].is_gathered_late)),
        )
        if rule := rule_for(entry.name, self._rules):
            group = rule.group_of(info.rank, all_ranks)
            return info._replace(role=Role.USER_DEFINED, claims=[_claim(group, "you said so")] if group else [])
        return info._replace(role=_role(entry, declaration), claims=list(_claims(declaration)))

    def infos(
        self, entries: Sequence[ParamEntry], modules: Sequence[Module], all_ranks: Sequence[int]
    ) -> Iterator[ParamInfo]:
        for entry, declaration in zip(entries, declarations_of(entries, modules), strict=True):
            if entry.name in self._seen:
                yield self._describe(entry, declaration, all_ranks)
        self.is_stale = False
