"""The check before `torch.save`. Often one rank alone saves, so this makes no collective, and goes through the store.

The saving rank compares its digests with reports of some of its replicas. Two reports may be compared if they were
made at the same point of the program, which is so in two cases:

- Both ranks are in the same call of `torch.save`.
- Both are still as the last step left them. A rank may be anywhere by then, such as in a barrier, so a thread reports
  for it when asked. With a check after every step there is nothing to ask, and no thread.

So a rank that swaps in averaged weights to save them is not taken for one that has drifted.
"""

import contextlib
import json
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from .._adapters import is_hidden_shard
from .._events import unrecorded
from .checker import Checker, CheckResult, read_values
from .drift import RankDigests, Value
from .param_table import ParamEntry, plain_tensors, tensors_of, trained_by

_POLL_S = 0.1
# How long a save waits for reports: at first, and once it has waited in vain.
PATIENCE_S = 2.0
_LEAST_PATIENCE_S = 0.25
# Of each group of replicas, so that a save on every rank does not cost the square of their number.
_MOST_PARTNERS = 7
_SAMPLED_TENSORS, _SAMPLED_ELEMENTS = 8, 16


class _Report(NamedTuple):
    steps: int
    # Which call of `torch.save` the rank is in; empty if it is in none.
    call: str
    is_as_left: bool
    digests: RankDigests


class _StepEnd:
    """Tells cheaply whether the parameters were written since. Samples stand in where `.data` hides a write."""

    def __init__(self, steps: int, optimizers: Sequence[Any]) -> None:
        self.steps = steps
        self._versions, self._samples = self._sample(optimizers)

    @staticmethod
    def _sample(optimizers: Sequence[Any]) -> tuple[list[int], list[torch.Tensor]]:
        trained = [parameter for optimizer in optimizers for parameter in trained_by(optimizer)]
        chosen = [each for each in trained[:: len(trained) // _SAMPLED_TENSORS + 1] if not is_hidden_shard(each)]
        rows = (piece.detach().reshape(-1) for parameter in chosen for _, piece in plain_tensors(parameter))
        samples = [row[:: len(row) // _SAMPLED_ELEMENTS + 1].clone().view(torch.uint8) for row in rows]
        return [parameter._version for parameter in trained], samples

    def still_holds(self, optimizers: Sequence[Any]) -> bool:
        versions, samples = self._sample(optimizers)
        pairs = zip(samples, self._samples, strict=False)
        return versions == self._versions and all(a.device == b.device and torch.equal(a, b) for a, b in pairs)


class SaveCheck:
    def __init__(
        self, checker: Checker, list_state: Callable[[], tuple[list[ParamEntry], list[Any]]], every: int
    ) -> None:
        """`list_state` gives this rank's parameters and optimizers."""
        self._checker, self._list_state = checker, list_state
        self._rank, self._store = checker.channel.rank, checker.channel.store
        # None during a step, and after one that was checked.
        self._step_end: _StepEnd | None = None
        self._calls = 0
        self._patience = PATIENCE_S
        self._is_closed = threading.Event()
        self._thread = threading.Thread(target=self._answer_requests, name="firstdiff-guard", daemon=True)
        if every > 1:
            self._thread.start()

    def begin_step(self) -> None:
        self._step_end, self._calls = None, 0

    def end_unchecked_step(self, steps: int, optimizers: Sequence[Any]) -> None:
        with unrecorded():
            self._step_end = _StepEnd(steps, optimizers)

    def close(self) -> None:
        """Leaves a report, since another rank may save when this one has gone."""
        self._is_closed.set()
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(PATIENCE_S)
            with contextlib.suppress(Exception):
                self._report_at_rest()

    def _read(self, is_in_background: bool) -> tuple[bool, RankDigests]:
        step_end = self._step_end
        entries, optimizers = self._list_state()
        if is_in_background:
            # FSDP1 frees memory under a reader, and the samples say nothing of what no optimizer holds.
            entries = [entry for entry in entries if entry.is_stepped and not is_hidden_shard(entry.parameter)]
        with unrecorded():
            digests = {
                entry.name: read_values({key: own.detach() for key, own in tensors_of(entry, optimizers).items()})
                for entry in entries
                if entry.name in self._checker.names
            }
            is_as_left = step_end is not None and step_end.still_holds(optimizers)
        return is_as_left and step_end is self._step_end, digests

    def _report_at_rest(self) -> None:
        if (step_end := self._step_end) is not None:
            is_as_left, digests = self._read(is_in_background=True)
            report = _Report(step_end.steps, "", is_as_left and step_end is self._step_end, digests)
            self._store.set(f"resting/{self._rank}", json.dumps(report))

    def _answer_requests(self) -> None:
        """Any failure ends the thread, and savers then say that they went unchecked."""
        answered, wanted = 0, None
        with contextlib.suppress(Exception):
            while not self._is_closed.wait(_POLL_S):
                while self._store.check([f"request/{answered + 1}"]):
                    answered += 1
                    wanted = int(self._store.get(f"request/{answered}"))
                if wanted is not None and (step_end := self._step_end) is not None and step_end.steps >= wanted:
                    self._report_at_rest()
                    wanted = None

    def _fetch(self, key: str) -> _Report | None:
        if not self._store.check([key]):
            return None
        steps, call, is_as_left, digests = json.loads(self._store.get(key))
        values = {name: {key: Value(*value) for key, value in own.items()} for name, own in digests.items()}
        return _Report(steps, call, is_as_left, values)

    def _comparable_report(self, own: _Report, rank: int) -> _Report | None:
        saving = self._fetch(f"saving/{rank}")
        if saving and (saving.steps, saving.call) == (own.steps, own.call):
            return saving
        resting = self._fetch(f"resting/{rank}") if own.is_as_left else None
        return resting if resting and resting.steps == own.steps and resting.is_as_left else None

    def _partners(self) -> set[int]:
        partners: set[int] = set()
        for ranks in self._checker.replica_ranks():
            place = ranks.index(self._rank)
            partners.update((ranks[place + 1 :] + ranks[:place])[:_MOST_PARTNERS])
        return partners

    def _compare(self, reports: Mapping[int, _Report]) -> CheckResult:
        return self._checker.compare(defaultdict(dict, {rank: report.digests for rank, report in reports.items()}))

    def check(self, steps: int, place: str) -> CheckResult | None:
        """`place` is the file and line of the call. None if no replica could be compared."""
        self._calls += 1
        own = _Report(steps, f"{place}#{self._calls}", *self._read(is_in_background=False))
        self._store.set(f"saving/{self._rank}", json.dumps(own))
        if self._checker.is_as_checked(*self._list_state(), steps):
            return CheckResult()
        partners, reports = self._partners(), {self._rank: own}
        deadline = time.monotonic() + self._patience
        while True:
            for rank in partners:
                if not (rank in reports and reports[rank].call) and (report := self._comparable_report(own, rank)):
                    reports[rank] = report
            result = self._compare(reports)
            # A difference from a rank at rest may pass: it may not have reached a line that clamps a weight.
            is_final = not result.drifts or all(report.call for report in reports.values())
            if partners <= reports.keys() and is_final:
                return result
            if time.monotonic() > deadline:
                self._patience = _LEAST_PATIENCE_S
                return result if len(reports) > 1 else None
            if own.is_as_left:
                self._store.set(f"request/{self._store.add('requests', 1)}", str(steps))
            time.sleep(_POLL_S / 2)
