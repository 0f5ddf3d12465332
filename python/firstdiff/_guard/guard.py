"""A live guard: when it checks, what it does about a drift, and what it does when a rank stays away."""

import abc
import contextlib
import time
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.nn import Module

from .._events import unrecorded
from . import listeners
from .channel import Channel, RankMissingError
from .checker import Checker, CheckResult, Trigger
from .drift import Drift, ReplicaDriftError
from .messages import Reporter, describe_drifts
from .param_scan import ParamScan
from .param_table import ParamEntry, list_parameters, plain_tensors
from .settings import Settings


class Guard(listeners.Listener, abc.ABC):
    """A training step ends when each of `step_optimizers` has stepped. The other optimizers are only checked."""

    def __init__(self, settings: Settings, reporter: Reporter) -> None:
        self.settings, self.reporter = settings, reporter
        self.scan = ParamScan(settings.rules)
        self.step_optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        # In the order in which they came, each with its number of parameters.
        self.optimizers: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self.steps = 0
        self._stepped: weakref.WeakSet[Any] = weakref.WeakSet()
        self._checker: Checker | None = None
        self._holders: dict[str, str] = {}
        self._repaired: set[str] = set()
        self._is_off = False
        # A job that syncs after the step is checked before its next one, once a backward pass shows that it has synced.
        self._is_check_pending = self._has_run_backward = False

    @abc.abstractmethod
    def models(self) -> Sequence[Module | None]: ...

    def param_table(self) -> list[ParamEntry]:
        return list_parameters(self.models(), list(self.optimizers), self._holders)

    def reset(self) -> None:
        """For a job that goes on to train something else."""
        self.scan.forget()
        self._holders.clear()
        self._repaired.clear()
        self._checker, self._is_check_pending = None, False

    def before_step(self, optimizer: Any) -> None:
        size = sum(len(group["params"]) for group in optimizer.param_groups)
        if self.optimizers.get(optimizer) != size:
            self.optimizers[optimizer] = size
            with self.catching_failures():
                self._observe(self.steps)
        if self._is_check_pending and self._has_run_backward:
            self._is_check_pending = False
            self._respond(self._check(Trigger.BEFORE_STEP))

    def before_backward(self) -> None:
        self._has_run_backward = True

    def _observe(self, step: int) -> list[ParamEntry]:
        with unrecorded():
            entries = self.param_table()
            self.scan.observe(entries, step)
        return entries

    def after_step(self, optimizer: Any) -> None:
        self.step_optimizers.add(optimizer)
        if optimizer in self._stepped:
            # The others have stopped, or step less often.
            self.step_optimizers, self._stepped = self._stepped, weakref.WeakSet()
        self._stepped.add(optimizer)
        if self.step_optimizers <= self._stepped:
            self._stepped.clear()
            self._end_step()

    def _syncs_after_step(self) -> bool:
        return self._checker is not None and self._checker.syncs_after_step

    def _end_step(self) -> None:
        # DeepSpeed steps its optimizer once for each group of parameters.
        if self._syncs_after_step() and not self._has_run_backward:
            return
        self._has_run_backward = False
        self.steps += 1
        if self.steps % self.settings.every:
            return
        result = CheckResult() if self._syncs_after_step() else self._check(Trigger.AFTER_STEP)
        self._is_check_pending = self._syncs_after_step()
        if not self._is_check_pending:
            self._respond(result)

    def check_now(self) -> list[Drift]:
        result = self._check(Trigger.ON_REQUEST)
        self._respond(result)
        return result.drifts

    def before_save(self, state: Any, group: Any) -> None:
        if not self.optimizers:
            return
        if not set(self._ranks()) <= set(dist.get_process_group_ranks(group or dist.group.WORLD)):
            self.reporter.warn("a checkpoint that only some ranks save is written unchecked", is_shared=False)
            return
        result = self._check(Trigger.ON_REQUEST)
        if self._is_off:
            self.reporter.warn("the guard has stopped, so this checkpoint is written unchecked", is_shared=False)
        if not self.steps:
            # The job may still load the weights that training starts from.
            self.scan.forget()
        self._repaired.clear()
        is_mixed = not all(drift.is_repaired for drift in result.drifts)
        outcome = "It was not written." if self.settings.on_drift == "raise" else "It will mix the replicas."
        self._respond(result, "before a checkpoint", [outcome] if is_mixed else [])
        if result.overwritten and not _holds(state, result.overwritten):
            self.reporter.warn(
                "the state dict was copied before this repair, so the checkpoint may mix the replicas; "
                "call the guard's check() before taking it, or check at every step",
                is_shared=False,
            )

    def leave_group(self) -> None:
        self._checker, self._is_off = None, False

    def _ranks(self) -> Sequence[int]:
        return self.settings.ranks or range(dist.get_world_size())

    def _when(self, first: int) -> str:
        if not self.steps:
            return "before the first step"
        return f"after step {self.steps - 1}" if first >= self.steps - 1 else f"after steps {first} to {self.steps - 1}"

    @contextlib.contextmanager
    def catching_failures(self) -> Iterator[None]:
        """A failure of ours stops the guard, and never the job."""
        try:
            yield
        except RankMissingError as error:
            self._turn_off(f"{error}. Every rank must take every step; a longer timeout helps if one is only slow")
        except Warning:
            raise
        except Exception as error:
            self._turn_off(f"{type(error).__name__}: {error}; please report this as a bug in firstdiff")

    def _check(self, trigger: Trigger) -> CheckResult:
        if not self._is_off:
            with self.catching_failures():
                return self._check_on_channel(trigger)
        return CheckResult()

    def _check_on_channel(self, trigger: Trigger) -> CheckResult:
        """A rank that times out closes its connections. The late rank then fails at once, and all connect again."""
        entries = self._observe(max(self.steps - 1, 0))
        is_new = self._checker is None
        if self._checker is None:
            channel = Channel(self._ranks(), self.settings.timeout)
            self._checker = Checker(self.settings, self.scan, self.reporter, channel)
        started = time.monotonic()
        try:
            result = self._checker.check(entries, list(self.optimizers), self.steps, trigger)
            self.steps = self._checker.steps
            return result
        except RankMissingError:
            if is_new:
                raise
        self._checker = None
        if time.monotonic() - started < self.settings.timeout / 2:
            return self._check_on_channel(trigger)
        self.reporter.warn(
            f"step {self.steps - 1} goes unchecked: a rank did not come in {self.settings.timeout:g} s", is_shared=False
        )
        return CheckResult()

    def _turn_off(self, reason: str) -> None:
        self._checker, self._is_off = None, True
        self.reporter.warn(f"the guard stops on rank {dist.get_rank()}, and the job goes on: {reason}", is_shared=False)

    def _respond(self, result: CheckResult, when: str = "", advice: Sequence[str] = ()) -> None:
        """A parameter that needs repair at every step is reported once."""
        new_drifts = [drift for drift in result.new_drifts if not (drift.is_repaired and drift.name in self._repaired)]
        self._repaired.update(drift.name for drift in new_drifts if drift.is_repaired)
        if not new_drifts:
            return
        message = describe_drifts(new_drifts, when or self._when(result.since), [*advice, *self._advise(result)])
        if self.settings.on_drift == "raise":
            raise ReplicaDriftError(message, new_drifts)
        self.reporter.warn(message)

    def _advise(self, result: CheckResult) -> Iterator[str]:
        shards, replicas = self.reporter.overrides
        if result.is_presumed:
            yield f"Shards can start equal too. If these are shards, say so with {shards}."
            if self.settings.on_drift == "repair":
                yield f"They are not repaired until you name their replicas, as in {replicas}."
        yield "To find where it starts: firstdiff record -o RUN -- COMMAND, then firstdiff replicas RUN."


def _leaves(state: Any) -> Iterator[Any]:
    if isinstance(state, (dict, list, tuple)):
        for part in state.values() if isinstance(state, dict) else state:
            yield from _leaves(part)
    else:
        yield state


def _holds(state: Any, tensors: Sequence[torch.Tensor]) -> bool:
    """Whether saving it saves these very tensors. An object's `state_dict` is yet to be called."""
    leaves = list(_leaves(state))
    addresses = {piece.data_ptr() for leaf in leaves for _, piece in plain_tensors(leaf)}
    return any(hasattr(leaf, "state_dict") for leaf in leaves) or all(t.data_ptr() in addresses for t in tensors)


class ExplicitGuard(Guard):
    """The guard of a model and optimizers that the job has named. It lasts as long as one of those optimizers does."""

    def __init__(self, models: Sequence[Module], optimizers: Sequence[Any], settings: Settings) -> None:
        super().__init__(settings, Reporter())
        self._models = models
        self.step_optimizers.update(optimizers)
        for optimizer in optimizers:
            self.optimizers[optimizer] = -1
            weakref.finalize(optimizer, self._close_if_unused).atexit = False
        if dist.is_available():
            listeners.watch_checkpoints()
        with unrecorded():
            self.scan.record_built(self.param_table())
        listeners.add(self)

    def models(self) -> Sequence[Module]:
        return self._models

    def follows(self, optimizer: Any) -> bool:
        return optimizer is not None and optimizer in self.optimizers

    def _close_if_unused(self) -> None:
        if not list(self.optimizers):
            self.close()

    def close(self) -> None:
        listeners.remove(self)
        self.leave_group()
        self._models, self._is_off = (), True
