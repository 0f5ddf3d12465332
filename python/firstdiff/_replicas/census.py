"""Writes this rank's notes: how each parameter started, and what PyTorch and the user say of its replicas."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch.distributed as dist
from torch.nn import Module

from .agreement import split
from .inventory import Held, ddp_wrappers, local, pieces, read
from .meshes import Meshes, Relation, shard_coordinates
from .notes import Claim, Gradient, Note, Role
from .rules import Rule, rule_for

_EMBEDDING_NAME = re.compile(r"(^|[._])(emb|wte)", re.IGNORECASE)


def first_gradient(parameter: Any) -> Gradient | None:
    """None if it says nothing: zeros and overflows are equal by chance."""
    seen = read(local(parameter.grad))
    if seen is None or not seen.max_abs or seen.has_nan or seen.has_inf:
        return None
    return Gradient(seen.digest, seen.sketch)


def is_marked_shard(parameter: Any) -> bool:
    """By Megatron, by the first FSDP, or by DDP, which turns DTensors into their local parts."""
    marks = vars(parameter)
    placements = getattr(marks.get("_st_info"), "placements", None) or ()
    return (
        any(marks.get(mark) for mark in ("tensor_model_parallel", "_is_flat_param", "_fsdp_flattened"))
        or marks.get("allreduce") is False
        or any(not placement.is_replicate() for placement in placements)
    )


def _may_be_shard(held: Held) -> bool:
    """Each rank's own experts start equal where the ranks seed alike."""
    return is_marked_shard(held.parameter) or "expert" in held.name.lower()


def _role(held: Held, relations: Iterable[Relation]) -> Role:
    marks, kind = vars(held.parameter), type(held.owner).__name__.lower()
    if _may_be_shard(held):
        return Role.SHARD
    if "embedding" in kind or _EMBEDDING_NAME.search(held.name):
        return Role.EMBEDDING
    if Relation.APART in relations:
        return Role.SHARD
    if marks.get("sequence_parallel") or marks.get("tensor_model_parallel") is False:
        return Role.WHOLE
    return Role.NORM if "norm" in kind else Role.OTHER


def _claim(ranks: Iterable[int], reason: str, is_certain: bool = True) -> Claim:
    ordered = tuple(sorted(ranks))
    return Claim(f"{ordered[0]}:{hash(ordered)}", reason, is_certain)


def _first_sight(held: Held) -> Note | None:
    tensor = next((piece for _, piece in pieces(held.parameter)), None)
    if tensor is None or (seen := read(tensor)) is None:
        return None
    first = tensor[(0,) * tensor.ndim] if tensor.numel() else tensor
    is_constant = read(first.expand_as(tensor)) == seen
    form = f"{seen.dtype}{list(seen.shape)}{shard_coordinates(held.parameter)}"
    return Note(0, held.name, form, seen.digest, is_constant=is_constant, is_vector=tensor.squeeze().ndim <= 1)


class Census:
    def __init__(self, rules: Sequence[Rule]) -> None:
        self._rules = rules
        self._built: dict[str, int] = {}
        self._seen: dict[str, Note] = {}
        self._trained: set[str] = set()
        self.is_stale = True

    def note_built(self, inventory: Sequence[Held]) -> None:
        self._built = {note.name: note.start for note in map(_first_sight, inventory) if note}

    def forget(self) -> None:
        self._seen.clear()
        self._trained.clear()
        self.is_stale = True

    def observe(self, inventory: Sequence[Held], step: int) -> None:
        for held in inventory:
            if held.name not in self._seen and (note := _first_sight(held)):
                self._seen[held.name] = note._replace(built=self._built.get(held.name), since=step)
                self.is_stale = True
            if held.name not in self._trained and held.name in self._seen and held.parameter.grad is not None:
                self._seen[held.name] = self._seen[held.name]._replace(
                    gradient=first_gradient(held.parameter), since=step
                )
                self._trained.add(held.name)
                self.is_stale = True

    def _describe(self, held: Held, meshes: Meshes, wrapper: Any, everyone: Sequence[int]) -> Note:
        is_unstepped = held.parameter.requires_grad and not held.is_stepped
        note = self._seen[held.name]._replace(rank=dist.get_rank(), is_unstepped=is_unstepped)
        if rule := rule_for(held.name, self._rules):
            group = rule.group_of(note.rank, everyone)
            return note._replace(role=Role.RULED, claims=[_claim(group, "you said so")] if group else [])
        relations = dict(meshes.relations(held))
        claims = [
            _claim(axis.ranks, relation.value.format(axis.name), relation != Relation.PLAIN)
            for axis, relation in relations.items()
            if isinstance(relation.value, str) and not (relation == Relation.PLAIN and _may_be_shard(held))
        ]
        if wrapper is not None:
            claims.append(_claim(dist.get_process_group_ranks(wrapper.process_group), "DDP replicates them"))
        return note._replace(role=_role(held, relations.values()), claims=claims)

    def notes(self, inventory: Sequence[Held], modules: Sequence[Module], everyone: Sequence[int]) -> Iterator[Note]:
        wrappers = ddp_wrappers(modules)
        for number, family in enumerate(split(inventory, lambda held: id(held.model))):
            meshes = Meshes(family)
            is_wrapped = any(id(held.parameter) in wrappers for held in family)
            for held in family:
                if held.name in self._seen:
                    note = self._describe(held, meshes, wrappers.get(id(held.parameter)), everyone)
                    if is_wrapped and id(held.parameter) not in wrappers and note.role != Role.RULED:
                        # DDP has been told to ignore it.
                        note = note._replace(role=Role.SHARD)
                    model = "" if held.model is None else str(number)
                    yield note._replace(model=model, module=held.name.rpartition(".")[0])
        self.is_stale = False
