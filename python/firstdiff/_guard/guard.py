"""A live guard: when it checks, what it does about a drift, and what it does when a rank stays away."""

import abc
import contextlib
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.nn import Module

from .._adapters import local_sgd
from .._adapters.layout import Master
from .._adapters.masters import MasterTable
from .._events import unrecorded
from . import listeners
from .channel import Channel, RankMissingError, meet
from .checker import Checker, CheckResult, Trigger
from .drift import Drift, ReplicaDriftError
from .messages import Reporter, describe_drifts
from .param_scan import ParamScan
from .param_table import ParamEntry, list_parameters, plain_tensors
from .save_check import PATIENCE_S, SaveCheck
from .settings import Settings

_NOT_WRITTEN = "It was not written."
_ONE_REPLICA = "The file holds this rank's replica only."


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
        self._save_check: SaveCheck | None = None
        self._has_warned_of_save = False
        # Those of local SGD, and the step after which they last made all replicas equal.
        self._averagers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._averaged_at = self._checked_at = -1
        self._holders: dict[str, str] = {}
        self._masters = MasterTable()
        self._repaired: set[str] = set()
        self._is_off = False
        # A job that syncs after the step is checked before its next one, once a backward pass shows that it has synced.
        self._is_check_pending = self._has_run_backward = False

    @abc.abstractmethod
    def models(self) -> Sequence[Module | None]: ...

    def param_table(self) -> list[ParamEntry]:
        return list_parameters(self.models(), list(self.optimizers), self._holders, masters=self._masters)

    def reset(self) -> None:
        """For a job that goes on to train something else."""
        self.scan.forget()
        self._holders.clear()
        self._repaired.clear()
        self._drop_checker()
        self._is_check_pending = False

    def _drop_checker(self) -> None:
        if self._save_check is not None:
            self._save_check.close()
        self._checker = self._save_check = None

    def _is_local(self) -> bool:
        """Whether local SGD has let the ranks step alone, so that their optimizer state differs for good."""
        return any(not local_sgd.warmup_left(averager) for averager in self._averagers)

    def _is_between_averages(self) -> bool:
        return self._is_local() and self._averaged_at != self.steps

    def _list_state(self) -> tuple[list[ParamEntry], list[Any]]:
        return self.param_table(), [] if self._is_local() else list(self.optimizers)

    def note_masters(self, optimizer: Any, masters: Callable[[], list[Master]]) -> None:
        with self.catching_failures():
            self._masters.declare(optimizer, masters())

    def _infer_masters(self, optimizer: Any) -> None:
        with self.catching_failures(), unrecorded():
            entries = list_parameters(self.models(), [], dict(self._holders))
            self._masters.infer(optimizer, self.steps, {id(entry.parameter): entry.parameter for entry in entries})

    def before_step(self, optimizer: Any) -> None:
        size = sum(len(group["params"]) for group in optimizer.param_groups)
        if self._save_check is not None:
            self._save_check.begin_step()
        is_changed, self.optimizers[optimizer] = self.optimizers.get(optimizer) != size, size
        if self._masters.wants_reading(optimizer, self.steps):
            self._infer_masters(optimizer)
        if is_changed:
            with self.catching_failures():
                self._averagers.update(local_sgd.find_averagers())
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
        # A wrapper may step its optimizer once for each group of parameters.
        if self._syncs_after_step() and not self._has_run_backward:
            return
        self._has_run_backward = False
        self.steps += 1
        if self._is_local():
            return
        if self.steps % self.settings.every:
            self._end_unchecked_step()
            return
        result = CheckResult() if self._syncs_after_step() else self._check(Trigger.AFTER_STEP)
        self._is_check_pending = self._syncs_after_step()
        if not self._is_check_pending:
            self._respond(result)

    def _end_unchecked_step(self) -> None:
        if self._checker is None:
            self._check(Trigger.FIRST_STEP)
        if self._save_check is not None and not self._syncs_after_step():
            with self.catching_failures():
                self._save_check.end_unchecked_step(self.steps, list(self.optimizers))

    def after_averaging(self, group: Any) -> None:
        if self._is_local() and self._includes_all_ranks(group):
            self._averaged_at = self.steps
            if self.steps - max(self._checked_at, 0) >= self.settings.every:
                self._respond(self._check(Trigger.AFTER_STEP))

    def _includes_all_ranks(self, group: Any) -> bool:
        return set(self._ranks()) <= set(dist.get_process_group_ranks(group or dist.group.WORLD))

    def check_now(self) -> list[Drift]:
        result = self._check(Trigger.ON_REQUEST)
        self._respond(result)
        return result.drifts

    def before_save(self, state: Any, group: Any) -> None:
        if not self.optimizers:
            return
        if not self._includes_all_ranks(group):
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
        outcome = _NOT_WRITTEN if self.settings.on_drift == "raise" else "It will mix the replicas."
        self._respond(result, "before a checkpoint", [outcome] if is_mixed else [])
        if result.overwritten and not _holds(state, result.overwritten):
            self.reporter.warn(
                "the state dict was copied before this repair, so the checkpoint may mix the replicas; "
                "call the guard's check() before taking it, or check at every step",
                is_shared=False,
            )

    def before_torch_save(self, saved: Any, place: str) -> None:
        checker, result, has_met = self._checker, None, False
        if checker is None or self._save_check is None or self._is_between_averages():
            return
        with self.catching_failures():
            if not _may_hold_parameters(saved, self.param_table()):
                return
            result = self._save_check.check(self.steps, place)
            if result and result.drifts and self.settings.on_drift == "repair":
                channel = checker.channel
                has_met = meet(channel.store, f"repair/{self.steps}/{place}", len(channel.ranks), PATIENCE_S)
        if has_met:
            self.before_save(saved, None)
        elif result and result.drifts:
            is_refused = self.settings.on_drift == "raise"
            self._respond(result, "before torch.save", [_NOT_WRITTEN if is_refused else _ONE_REPLICA], is_shared=False)
        elif checker.has_known_drift:
            self.reporter.warn(f"replicas still differ before torch.save at {place}. {_ONE_REPLICA}", is_shared=False)
        elif result is None and self._checked_at != self.steps and not self._has_warned_of_save:
            self._has_warned_of_save = True
            self.reporter.warn(
                f"torch.save at {place} goes unchecked, since the other ranks are not at the same point; "
                "save after a step that the guard checks",
                is_shared=False,
            )

    def leave_group(self) -> None:
        self._drop_checker()
        self._is_off = False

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
        if not self._is_off and not self._is_between_averages():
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
            result = self._checker.check(
                entries, [] if self._is_local() else list(self.optimizers), self.steps, trigger
            )
            self.steps = self._checker.steps
            self._checked_at = self._checked_at if trigger == Trigger.FIRST_STEP else self.steps
            self._save_check = self._save_check or SaveCheck(self._checker, self._list_state, self.settings.every)
            return result
        except RankMissingError:
            if is_new:
                raise
        self._drop_checker()
        if time.monotonic() - started < self.settings.timeout / 2:
            return self._check_on_channel(trigger)
        self.reporter.warn(
            f"step {self.steps - 1} goes unchecked: a rank did not come in {self.settings.timeout:g} s", is_shared=False
        )
        return CheckResult()

    def _turn_off(self, reason: str) -> None:
        self._drop_checker()
        self._is_off = True
        self.reporter.warn(f"the guard stops on rank {dist.get_rank()}, and the job goes on: {reason}", is_shared=False)

    def _respond(self, result: CheckResult, when: str = "", advice: Sequence[str] = (), is_shared: bool = True) -> None:
        """A parameter that needs repair at every step is reported once."""
        new_drifts = [drift for drift in result.new_drifts if not (drift.is_repaired and drift.name in self._repaired)]
        self._repaired.update(drift.name for drift in new_drifts if drift.is_repaired)
        if not new_drifts:
            return
        message = describe_drifts(new_drifts, when or self._when(result.since), [*advice, *self._advise(result)])
        if self.settings.on_drift == "raise":
            raise ReplicaDriftError(message, new_drifts)
        self.reporter.warn(message, is_shared)

    def _advise(self, result: CheckResult) -> Iterator[str]:
        shards, replicas = self.reporter.overrides
        if result.is_presumed:
            yield f"Shards can start equal too. If these are shards, say so with {shards}."
            if self.settings.on_drift == "repair":
                yield f"They are not repaired until you name their replicas, as in {replicas}."
        yield "To find where it starts: firstdiff record -o RUN -- COMMAND, then firstdiff replicas RUN."
        yield "A nondeterministic op is the usual reason, and one run names it: firstdiff audit -- COMMAND."


def _leaves(state: Any) -> Iterator[Any]:
    pending, seen = [state], set()
    while pending:
        part = pending.pop()
        if not isinstance(part, (dict, list, tuple)):
            yield part
        elif id(part) not in seen:
            seen.add(id(part))
            pending.extend(part.values() if isinstance(part, dict) else part)


def _may_hold_parameters(saved: Any, entries: Sequence[ParamEntry]) -> bool:
    """By shape, since a job often saves copies. A batch or a random state is not worth a check."""
    shapes = {entry.parameter.shape for entry in entries}
    return any(
        isinstance(leaf, Module) or (isinstance(leaf, torch.Tensor) and not leaf.is_nested and leaf.shape in shapes)
        for leaf in _leaves(saved)
    )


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
