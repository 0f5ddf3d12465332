"""Describes this rank's parameters for `agreement.py`: how each started, and what PyTorch and the user say of it.

A parameter is fingerprinted twice only: when it is first seen, and at its first gradient. Either makes the scan stale,
and the ranks then work out their agreements again.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch.distributed as dist
from torch.nn import Module

from .. import _adapters
from .._adapters import ddp
from .._adapters.dtensor import local, shard_coordinates
from .agreement import Claim, Gradient, ParamInfo, Role, group_by
from .meshes import Meshes, Relation
from .param_table import ParamEntry, plain_tensors, try_fingerprint
from .settings import Rule, rule_for

_EMBEDDING_NAME = re.compile(r"(^|[._])(emb|wte)", re.IGNORECASE)


def first_gradient(parameter: Any) -> Gradient | None:
    """None if it is zero or not finite, since such gradients are equal on unrelated ranks too."""
    seen = try_fingerprint(local(parameter.grad))
    if seen is None or not seen.max_abs or seen.has_nan or seen.has_inf:
        return None
    return Gradient(seen.digest, seen.sketch)


def _may_be_shard(entry: ParamEntry) -> bool:
    """Each rank's own experts start equal where the ranks seed alike."""
    return _adapters.is_marked_shard(entry.parameter) or "expert" in entry.name.lower()


def _role(entry: ParamEntry, relations: Iterable[Relation]) -> Role:
    kind = type(entry.owner).__name__.lower()
    if _may_be_shard(entry):
        return Role.SHARD
    if "embedding" in kind or _EMBEDDING_NAME.search(entry.name):
        return Role.EMBEDDING
    if Relation.APART in relations:
        return Role.SHARD
    if _adapters.is_marked_whole(entry.parameter):
        return Role.WHOLE
    return Role.NORM if "norm" in kind else Role.OTHER


def _claim(ranks: Iterable[int], reason: str, is_certain: bool = True) -> Claim:
    ordered = tuple(sorted(ranks))
    return Claim(f"{ordered[0]}:{hash(ordered)}", reason, is_certain)


def _first_info(entry: ParamEntry) -> ParamInfo | None:
    tensor = next((piece for _, piece in plain_tensors(entry.parameter)), None)
    if tensor is None or (seen := try_fingerprint(tensor)) is None:
        return None
    first = tensor[(0,) * tensor.ndim] if tensor.numel() else tensor
    is_constant = try_fingerprint(first.expand_as(tensor)) == seen
    signature = f"{seen.dtype}{list(seen.shape)}{shard_coordinates(entry.parameter)}"
    return ParamInfo(
        0, entry.name, signature, seen.digest, is_constant=is_constant, is_vector=tensor.squeeze().ndim <= 1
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
            if entry.name not in self._trained and entry.name in self._seen and entry.parameter.grad is not None:
                self._seen[entry.name] = self._seen[entry.name]._replace(
                    gradient=first_gradient(entry.parameter), since=step
                )
                self._trained.add(entry.name)
                self.is_stale = True

    def _describe(self, entry: ParamEntry, meshes: Meshes, wrapper: Any, all_ranks: Sequence[int]) -> ParamInfo:
        is_unstepped = entry.parameter.requires_grad and not entry.is_stepped
        info = self._seen[entry.name]._replace(rank=dist.get_rank(), is_unstepped=is_unstepped)
        if rule := rule_for(entry.name, self._rules):
            group = rule.group_of(info.rank, all_ranks)
            return info._replace(role=Role.USER_DEFINED, claims=[_claim(group, "you said so")] if group else [])
        relations = dict(meshes.relations(entry))
        claims = [
            _claim(axis.ranks, relation.value.format(axis.name), relation != Relation.PLAIN)
            for axis, relation in relations.items()
            if isinstance(relation.value, str) and not (relation == Relation.PLAIN and _may_be_shard(entry))
        ]
        if wrapper is not None:
            claims.append(_claim(dist.get_process_group_ranks(wrapper.process_group), "DDP replicates them"))
        return info._replace(role=_role(entry, relations.values()), claims=claims)

    def infos(
        self, entries: Sequence[ParamEntry], modules: Sequence[Module], all_ranks: Sequence[int]
    ) -> Iterator[ParamInfo]:
        wrappers = ddp.wrappers_by_parameter(modules)
        for number, group in enumerate(group_by(entries, lambda entry: id(entry.model))):
            meshes = Meshes(group)
            is_wrapped = any(id(entry.parameter) in wrappers for entry in group)
            for entry in group:
                if entry.name in self._seen:
                    info = self._describe(entry, meshes, wrappers.get(id(entry.parameter)), all_ranks)
                    if is_wrapped and id(entry.parameter) not in wrappers and info.role != Role.USER_DEFINED:
                        # DDP has been told to ignore it.
                        info = info._replace(role=Role.SHARD)
                    model = "" if entry.model is None else str(number)
                    yield info._replace(model=model, module=entry.name.rpartition(".")[0])
        self.is_stale = False
