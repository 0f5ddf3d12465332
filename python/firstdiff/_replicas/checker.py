"""One check of the replicas: a single sum while they agree, and an exchange of all digests when they do not."""

import enum
import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any

import torch

from .._fingerprint import digests
from .._report import Error
from . import events
from .agreement import Member, Plan, work_out
from .census import Census
from .channel import Channel
from .drift import Balance, Comparison, Drift, Reading, Value, comparisons, judge
from .inventory import Held, live_modules, read, tensors_of
from .notes import Note
from .rules import matches
from .settings import Settings, Voice
from .words import describe_plan, listed

# Copies that stay equal through this many updates are no shards.
_STEPS_TO_PROVE = 2
# Every rank comes to a checkpoint, however late. This is as long as PyTorch itself would wait.
_PATIENCE = timedelta(minutes=30)
_Tensors = Mapping[str, Mapping[str, torch.Tensor]]


class Moment(enum.Enum):
    AFTER_STEP = enum.auto()
    BEFORE_STEP = enum.auto()
    # By the user, or by a checkpoint.
    ASKED = enum.auto()


@dataclass
class Findings:
    drifts: list[Drift] = field(default_factory=list)
    # Those that are not known from an earlier check.
    news: list[Drift] = field(default_factory=list)
    # The first step after the last check.
    since: int = 0
    # Whether any of them breaks an agreement that is only presumed.
    is_presumed: bool = False
    # This rank's parameters that a repair has written.
    overwritten: list[torch.Tensor] = field(default_factory=list)


class Checker:
    def __init__(self, settings: Settings, census: Census, voice: Voice, channel: Channel) -> None:
        self._settings, self._census, self._voice, self.channel = settings, census, voice, channel
        self._plan: Plan | None = None
        self._hosts: dict[int, str] = {}
        self._balance = Balance(channel.rank, ())
        # Of this rank's parameters that have replicas, and of their tensors.
        self._names: set[str] = set()
        self._keys: object = None
        # Drifts that have been reported and left as they are. The sum leaves them out, so that it stays cheap.
        self._known: set[tuple[tuple[Member, ...], str]] = set()
        self._checked_at = 0
        self.steps = 0

    @property
    def settles_late(self) -> bool:
        return self._plan is not None and self._plan.settles_late

    def check(self, inventory: Sequence[Held], optimizers: Sequence[Any], steps: int, moment: Moment) -> Findings:
        self.steps = steps
        is_asked = moment == Moment.ASKED
        with events.unseen():
            tensors = self._replicated(inventory, optimizers)
            term = self._term(tensors)
            needs_plan = self._census.is_stale or self._plan is None
            needs_details = term is None or (is_asked and bool(self._known))
            sums = self.channel.add_up([term or 0, needs_plan, needs_details], _PATIENCE if is_asked else None)
            if sums[1]:
                self._take_census(inventory)
                tensors = self._replicated(inventory, optimizers)
            if self.settles_late and moment == Moment.AFTER_STEP:
                self._keys = None
                return Findings()
            readings = self._exchange(tensors) if any(sums) else None
        findings = self._examine(readings, tensors, is_asked) if readings else Findings()
        self._checked_at = self.steps
        return findings

    def _replicated(self, inventory: Sequence[Held], optimizers: Sequence[Any]) -> _Tensors:
        return {held.name: tensors_of(held, optimizers) for held in inventory if held.name in self._names}

    def _term(self, tensors: _Tensors) -> int | None:
        """None if tensors have come or gone since the balance was set up."""
        if _keys_of(tensors) != self._keys:
            return None
        try:
            return self._balance.term(digests(tensors[name][key] for name, key in self._balance.tensors))
        except Error:
            return None

    def _take_census(self, inventory: Sequence[Held]) -> None:
        notes = list(self._census.notes(inventory, live_modules(inventory), self.channel.ranks))
        answers = self.channel.exchange([socket.gethostname(), sorted(events.peers), notes])
        self._hosts = {rank: answer[0] for rank, answer in answers.items()}
        notes = [Note.from_json(fields) for answer in answers.values() for fields in answer[2]]
        plan = work_out(notes, {rank: answer[1] for rank, answer in answers.items()}, self._settings.ties)
        if self._plan is None:
            self._introduce(plan, {note.name for note in notes})
        self._plan = plan
        self._names = {name for each in plan.agreements for rank, name in each.members if rank == self.channel.rank}

    def _introduce(self, plan: Plan, names: set[str]) -> None:
        tied = [name for tie in self._settings.ties for name in tie]
        for pattern in (*(rule.pattern for rule in self._settings.rules), *tied):
            if not any(matches(name, [pattern]) for name in names):
                self._voice.warn(f"no parameter is called {pattern!r}; they are called {listed(sorted(names))}")
        if plan.agreements:
            self._voice.announce(describe_plan(plan, len(self.channel.ranks), self._settings.every))
        else:
            self._voice.warn(
                "no parameter is seen to have replicas, so there is nothing to check; "
                f"if some should be equal, say so with {self._voice.overrides[1]}"
            )

    def _exchange(self, tensors: _Tensors) -> dict[int, Reading]:
        self._keys = _keys_of(tensors)
        reading = {name: _read_all(own) for name, own in tensors.items()}
        answers = self.channel.exchange([self.steps, self._checked_at, reading])
        # Ranks that have counted differently count alike from here on.
        self.steps = max(answer[0] for answer in answers.values())
        self._checked_at = min(answer[1] for answer in answers.values())
        return {
            rank: {name: {key: Value(*value) for key, value in own.items()} for name, own in answer[2].items()}
            for rank, answer in answers.items()
        }

    def _is_proven(self, comparison: Comparison) -> bool:
        agreement = comparison.agreement
        has_broken = any(members == agreement.members for members, _ in self._known)
        return agreement.is_proven or (self._checked_at - agreement.since >= _STEPS_TO_PROVE and not has_broken)

    def _examine(self, readings: Mapping[int, Reading], tensors: _Tensors, is_asked: bool) -> Findings:
        assert self._plan is not None
        findings = Findings(since=self._checked_at)
        watched, known = [], set()
        covered: set[tuple[Member, str]] = set()
        for comparison in comparisons(self._plan.agreements, readings):
            drift = judge(comparison, readings, self._hosts)
            identity = comparison.agreement.members, comparison.key
            is_proven = drift is None or self._is_proven(comparison)
            is_repaired = self._settings.on_drift == "repair" and is_proven
            is_left = drift is not None and not is_repaired and self._settings.on_drift != "raise"
            if is_left:
                known.add(identity)
            else:
                watched.append(comparison)
            if drift is None or (comparison.members[0], comparison.key) in covered:
                continue
            if not is_left:
                covered.update((member, comparison.key) for member in comparison.members)
            if is_repaired:
                findings.overwritten.extend(self._repair(comparison, drift, tensors))
                drift = replace(drift, is_repaired=True)
            findings.drifts.append(drift)
            if identity not in self._known or is_asked:
                findings.news.append(drift)
            findings.is_presumed |= not is_proven
        self._balance, self._known = Balance(self.channel.rank, watched), known
        return findings

    def _repair(self, comparison: Comparison, drift: Drift, tensors: _Tensors) -> list[torch.Tensor]:
        """Every rank goes through the drifts in one order, so no two wait for each other."""
        rank = self.channel.rank
        if rank != drift.source and rank not in drift.odd_ranks:
            return []
        tensor = tensors[dict(comparison.members)[rank]][comparison.key]
        with events.unseen():
            if rank == drift.source:
                self.channel.send(tensor, drift.odd_ranks)
                return []
            good = self.channel.receive(tensor, drift.source)
        # A recording must see this write, or it would take it for corruption.
        with torch.no_grad():
            tensor.copy_(good)
        return [] if comparison.key else [tensor]


def _read_all(tensors: Mapping[str, torch.Tensor]) -> dict[str, Value]:
    return {
        key: Value(f"{seen.dtype}{seen.shape}", seen.digest, not (seen.has_nan or seen.has_inf))
        for key, tensor in tensors.items()
        if (seen := read(tensor)) is not None
    }


def _keys_of(tensors: _Tensors) -> object:
    return {name: list(own) for name, own in tensors.items()}
