"""One check of the replicas: a single sum while they agree, and an exchange of all digests when they do not."""

import enum
import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any

import torch

from .._events import unrecorded
from .._fingerprint import digests
from .._report import Error
from . import listeners
from .agreement import Member, ParamInfo, Plan, Role, infer_agreements
from .channel import Channel
from .drift import Checksum, Comparison, Drift, RankDigests, Value, comparisons, find_drift
from .messages import Reporter, describe_plan, format_list
from .param_scan import ParamScan
from .param_table import ParamEntry, live_modules, tensors_of, try_fingerprint
from .settings import Settings, matches

# Copies that stay equal through this many updates are no shards.
_STEPS_TO_PROVE = 2
# Every rank comes to a checkpoint, however late. This is as long as PyTorch itself would wait.
_CHECKPOINT_TIMEOUT = timedelta(minutes=30)
_Tensors = Mapping[str, Mapping[str, torch.Tensor]]


class Trigger(enum.Enum):
    AFTER_STEP = enum.auto()
    BEFORE_STEP = enum.auto()
    # By the user, or by a checkpoint.
    ON_REQUEST = enum.auto()
    # It only works out who must agree, which a rank that saves alone could not.
    FIRST_STEP = enum.auto()


@dataclass
class CheckResult:
    drifts: list[Drift] = field(default_factory=list)
    # The drifts that no earlier check has reported.
    new_drifts: list[Drift] = field(default_factory=list)
    # The first step after the last check.
    since: int = 0
    # Whether any of them breaks an agreement that is only presumed.
    is_presumed: bool = False
    # This rank's parameters that a repair has written.
    overwritten: list[torch.Tensor] = field(default_factory=list)


class Checker:
    def __init__(self, settings: Settings, scan: ParamScan, reporter: Reporter, channel: Channel) -> None:
        self._settings, self._scan, self._reporter, self.channel = settings, scan, reporter, channel
        self._plan: Plan | None = None
        self._hosts: dict[int, str] = {}
        self._checksum = Checksum(channel.rank, ())
        # Of this rank's parameters that have replicas, and of their tensors.
        self.names: set[str] = set()
        self._keys: object = None
        # Drifts that have been reported and left as they are. The sum leaves them out, so that it stays cheap.
        self._known: set[tuple[tuple[Member, ...], str]] = set()
        self._checked_at = 0
        self._term_when_checked: int | None = None
        self._unannounced: set[str] | None = None
        self.steps = 0

    @property
    def syncs_after_step(self) -> bool:
        return self._plan is not None and self._plan.syncs_after_step

    def check(
        self, entries: Sequence[ParamEntry], optimizers: Sequence[Any], steps: int, trigger: Trigger
    ) -> CheckResult:
        self.steps = steps
        is_requested = trigger == Trigger.ON_REQUEST
        with unrecorded():
            tensors = self._replicated(entries, optimizers)
            term = self._term(tensors)
            needs_plan = self._scan.is_stale or self._plan is None
            needs_details = term is None or (is_requested and bool(self._known))
            sums = self.channel.add_up(
                [term or 0, needs_plan, needs_details], _CHECKPOINT_TIMEOUT if is_requested else None
            )
            if sums[1]:
                self._update_plan(entries)
                tensors = self._replicated(entries, optimizers)
            if trigger != Trigger.FIRST_STEP:
                self._announce_plan()
            if trigger == Trigger.FIRST_STEP or (self.syncs_after_step and trigger == Trigger.AFTER_STEP):
                self._keys = None
                return CheckResult()
            digests_by_rank = self._exchange(tensors) if any(sums) else None
        result = self._find_drifts(digests_by_rank, tensors, is_requested) if digests_by_rank else CheckResult()
        self._checked_at = self.steps
        with unrecorded():
            self._term_when_checked = self._term(tensors) if any(sums) else term
        return result

    @property
    def has_known_drift(self) -> bool:
        return bool(self._known)

    def is_as_checked(self, entries: Sequence[ParamEntry], optimizers: Sequence[Any], steps: int) -> bool:
        """Whether this step was checked, and this rank's replicas have not changed since."""
        if steps != self._checked_at or self._term_when_checked is None:
            return False
        with unrecorded():
            return self._term(self._replicated(entries, optimizers)) == self._term_when_checked

    def replica_ranks(self) -> set[tuple[int, ...]]:
        """The groups of ranks that this one is in."""
        groups = {tuple(rank for rank, _ in each.members) for each in self._plan.agreements} if self._plan else set()
        return {ranks for ranks in groups if self.channel.rank in ranks}

    def compare(self, digests_by_rank: Mapping[int, RankDigests]) -> CheckResult:
        """On this rank alone, so it repairs nothing, and leaves no trace in later checks."""
        assert self._plan is not None
        result, seen = CheckResult(since=self._checked_at), set()
        for comparison in comparisons(self._plan.agreements, digests_by_rank):
            drift = find_drift(comparison, digests_by_rank, self._hosts)
            if drift is not None and (drift.name, drift.state) not in seen:
                seen.add((drift.name, drift.state))
                result.drifts.append(drift)
                result.is_presumed |= not self._is_proven(comparison)
        result.new_drifts = result.drifts
        return result

    def _replicated(self, entries: Sequence[ParamEntry], optimizers: Sequence[Any]) -> _Tensors:
        return {entry.name: tensors_of(entry, optimizers) for entry in entries if entry.name in self.names}

    def _term(self, tensors: _Tensors) -> int | None:
        """None if tensors have come or gone since the checksum was set up."""
        if _keys_of(tensors) != self._keys:
            return None
        try:
            return self._checksum.term(digests(tensors[name][key] for name, key in self._checksum.tensors))
        except Error:
            return None

    def _update_plan(self, entries: Sequence[ParamEntry]) -> None:
        infos = list(self._scan.infos(entries, live_modules(entries), self.channel.ranks))
        answers = self.channel.exchange([socket.gethostname(), _describe_peers(infos), infos])
        self._hosts = {rank: answer[0] for rank, answer in answers.items()}
        infos = [ParamInfo.from_json(fields) for answer in answers.values() for fields in answer[2]]
        # Ranks that pass tensors around a ring all have a loss. Those of a pipeline do not.
        is_pipeline = not all(answer[1]["has_loss"] for answer in answers.values())
        peers = {rank: own["experts"] + own["stages"] * is_pipeline for rank, (_, own, _) in answers.items()}
        plan = infer_agreements(infos, peers, self._settings.ties)
        if self._plan is None:
            self._unannounced = {info.name for info in infos}
        self._plan = plan
        self.names = {name for each in plan.agreements for rank, name in each.members if rank == self.channel.rank}

    def _announce_plan(self) -> None:
        plan, names, self._unannounced = self._plan, self._unannounced, None
        if plan is None or names is None:
            return
        tied = [name for tie in self._settings.ties for name in tie]
        for pattern in (*(rule.pattern for rule in self._settings.rules), *tied):
            if not any(matches(name, [pattern]) for name in names):
                self._reporter.warn(f"no parameter is called {pattern!r}; they are called {format_list(sorted(names))}")
        if plan.agreements:
            self._reporter.announce(describe_plan(plan, len(self.channel.ranks), self._settings.every))
        else:
            self._reporter.warn(
                "no parameter is seen to have replicas, so there is nothing to check; "
                f"if some should be equal, say so with {self._reporter.overrides[1]}"
            )

    def _exchange(self, tensors: _Tensors) -> dict[int, RankDigests]:
        self._keys = _keys_of(tensors)
        rank_digests = {name: read_values(own) for name, own in tensors.items()}
        answers = self.channel.exchange([self.steps, self._checked_at, rank_digests])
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

    def _find_drifts(
        self, digests_by_rank: Mapping[int, RankDigests], tensors: _Tensors, is_requested: bool
    ) -> CheckResult:
        assert self._plan is not None
        result = CheckResult(since=self._checked_at)
        watched, known = [], set()
        covered: set[tuple[Member, str]] = set()
        for comparison in comparisons(self._plan.agreements, digests_by_rank):
            drift = find_drift(comparison, digests_by_rank, self._hosts)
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
                result.overwritten.extend(self._repair(comparison, drift, tensors))
                drift = replace(drift, is_repaired=True)
            result.drifts.append(drift)
            if identity not in self._known or is_requested:
                result.new_drifts.append(drift)
            result.is_presumed |= not is_proven
        self._checksum, self._known = Checksum(self.channel.rank, watched), known
        return result

    def _repair(self, comparison: Comparison, drift: Drift, tensors: _Tensors) -> list[torch.Tensor]:
        """Every rank goes through the drifts in one order, so no two wait for each other."""
        rank = self.channel.rank
        if rank != drift.source and rank not in drift.odd_ranks:
            return []
        tensor = tensors[dict(comparison.members)[rank]][comparison.key]
        with unrecorded():
            if rank == drift.source:
                self.channel.send(tensor, drift.odd_ranks)
                return []
            good = self.channel.receive(tensor, drift.source)
        # A recording must see this write, or it would take it for corruption.
        with torch.no_grad():
            tensor.copy_(good)
        return [] if comparison.key else [tensor]


def _describe_peers(infos: Sequence[ParamInfo]) -> dict[str, Any]:
    """An all-to-all casts doubt on every parameter, unless the job says which are its experts."""
    names_experts = any(info.role == Role.EXPERT for info in infos)
    return {
        "stages": sorted(listeners.stage_peers),
        "experts": [] if names_experts else sorted(listeners.peers - listeners.stage_peers),
        "has_loss": listeners.has_scalar_loss(),
    }


def read_values(tensors: Mapping[str, torch.Tensor]) -> dict[str, Value]:
    return {
        key: Value(f"{seen.dtype}{seen.shape}", seen.digest, not (seen.has_nan or seen.has_inf))
        for key, tensor in tensors.items()
        if (seen := try_fingerprint(tensor)) is not None
    }


def _keys_of(tensors: _Tensors) -> object:
    return {name: list(own) for name, own in tensors.items()}
