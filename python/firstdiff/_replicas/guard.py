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

from . import events
from .census import Census
from .channel import Channel, ContactError
from .checker import Checker, Findings, Moment
from .drift import Drift
from .inventory import Held, pieces, take_inventory
from .settings import ReplicaDriftError, Settings, Voice
from .words import describe_drifts


class Guard(events.Listener, abc.ABC):
    """A step ends when each optimizer of the crew has stepped."""

    def __init__(self, settings: Settings, voice: Voice) -> None:
        self.settings, self.voice = settings, voice
        self.census = Census(settings.rules)
        self.crew: weakref.WeakSet[Any] = weakref.WeakSet()
        # In the order in which they came, each with its number of parameters.
        self.optimizers: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self.steps = 0
        self._stepped: weakref.WeakSet[Any] = weakref.WeakSet()
        self._checker: Checker | None = None
        self._holders: dict[str, str] = {}
        self._repaired: set[str] = set()
        self._is_off = False
        # For a job whose replicas settle late: a check is owed, and a backward pass has shown that they have settled.
        self._is_owed = self._has_run_backward = False

    @abc.abstractmethod
    def models(self) -> Sequence[Module | None]: ...

    def inventory(self) -> list[Held]:
        return take_inventory(self.models(), list(self.optimizers), self._holders)

    def start_afresh(self) -> None:
        """For a job that goes on to train something else."""
        self.census.forget()
        self._holders.clear()
        self._repaired.clear()
        self._checker, self._is_owed = None, False

    def before_step(self, optimizer: Any) -> None:
        size = sum(len(group["params"]) for group in optimizer.param_groups)
        if self.optimizers.get(optimizer) != size:
            self.optimizers[optimizer] = size
            with self.carefully():
                self._observe(self.steps)
        if self._is_owed and self._has_run_backward:
            self._is_owed = False
            self._respond(self._check(Moment.BEFORE_STEP))

    def before_backward(self) -> None:
        self._has_run_backward = True

    def _observe(self, step: int) -> list[Held]:
        with events.unseen():
            inventory = self.inventory()
            self.census.observe(inventory, step)
        return inventory

    def after_step(self, optimizer: Any) -> None:
        self.crew.add(optimizer)
        if optimizer in self._stepped:
            # The others have stopped, or step less often.
            self.crew, self._stepped = self._stepped, weakref.WeakSet()
        self._stepped.add(optimizer)
        if self.crew <= self._stepped:
            self._stepped.clear()
            self._end_step()

    def _settles_late(self) -> bool:
        return self._checker is not None and self._checker.settles_late

    def _end_step(self) -> None:
        # DeepSpeed steps its optimizer once for each group of parameters.
        if self._settles_late() and not self._has_run_backward:
            return
        self._has_run_backward = False
        self.steps += 1
        if self.steps % self.settings.every:
            return
        findings = Findings() if self._settles_late() else self._check(Moment.AFTER_STEP)
        self._is_owed = self._settles_late()
        if not self._is_owed:
            self._respond(findings)

    def check_now(self) -> list[Drift]:
        findings = self._check(Moment.ASKED)
        self._respond(findings)
        return findings.drifts

    def before_save(self, state: Any, group: Any) -> None:
        if not self.optimizers:
            return
        if not set(self._ranks()) <= set(dist.get_process_group_ranks(group or dist.group.WORLD)):
            self.voice.warn("a checkpoint that only some ranks save is written unchecked", is_shared=False)
            return
        findings = self._check(Moment.ASKED)
        if self._is_off:
            self.voice.warn("the guard has stopped, so this checkpoint is written unchecked", is_shared=False)
        if not self.steps:
            # The weights that training starts from may yet be loaded.
            self.census.forget()
        self._repaired.clear()
        is_mixed = not all(drift.is_repaired for drift in findings.drifts)
        outcome = "It was not written." if self.settings.on_drift == "raise" else "It will mix the replicas."
        self._respond(findings, "before a checkpoint", [outcome] if is_mixed else [])
        if findings.overwritten and not _holds(state, findings.overwritten):
            self.voice.warn(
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
    def carefully(self) -> Iterator[None]:
        """A failure of ours stops the guard, and never the job."""
        try:
            yield
        except ContactError as error:
            self._turn_off(f"{error}. Every rank must take every step; a longer timeout helps if one is only slow")
        except Warning:
            raise
        except Exception as error:
            self._turn_off(f"{type(error).__name__}: {error}; please report this as a bug in firstdiff")

    def _check(self, moment: Moment) -> Findings:
        if not self._is_off:
            with self.carefully():
                return self._meet(moment)
        return Findings()

    def _meet(self, moment: Moment) -> Findings:
        """A rank that gives up waiting closes its connections. The late one finds that, and they all meet anew."""
        inventory = self._observe(max(self.steps - 1, 0))
        is_new = self._checker is None
        if self._checker is None:
            channel = Channel(self._ranks(), self.settings.timeout)
            self._checker = Checker(self.settings, self.census, self.voice, channel)
        started = time.monotonic()
        try:
            findings = self._checker.check(inventory, list(self.optimizers), self.steps, moment)
            self.steps = self._checker.steps
            return findings
        except ContactError:
            if is_new:
                raise
        self._checker = None
        if time.monotonic() - started < self.settings.timeout / 2:
            return self._meet(moment)
        self.voice.warn(
            f"step {self.steps - 1} goes unchecked: a rank did not come in {self.settings.timeout:g} s", is_shared=False
        )
        return Findings()

    def _turn_off(self, reason: str) -> None:
        self._checker, self._is_off = None, True
        self.voice.warn(f"the guard stops on rank {dist.get_rank()}, and the job goes on: {reason}", is_shared=False)

    def _respond(self, findings: Findings, when: str = "", advice: Sequence[str] = ()) -> None:
        """A parameter that needs repair at every step is spoken of once."""
        news = [drift for drift in findings.news if not (drift.is_repaired and drift.name in self._repaired)]
        self._repaired.update(drift.name for drift in news if drift.is_repaired)
        if not news:
            return
        message = describe_drifts(news, when or self._when(findings.since), [*advice, *self._advise(findings)])
        if self.settings.on_drift == "raise":
            raise ReplicaDriftError(message, news)
        self.voice.warn(message)

    def _advise(self, findings: Findings) -> Iterator[str]:
        shards, replicas = self.voice.overrides
        if findings.is_presumed:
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
    addresses = {piece.data_ptr() for leaf in leaves for _, piece in pieces(leaf)}
    return any(hasattr(leaf, "state_dict") for leaf in leaves) or all(t.data_ptr() in addresses for t in tensors)


class GivenGuard(Guard):
    """The guard of a model and optimizers that the job has named. It lasts as long as one of those optimizers does."""

    def __init__(self, models: Sequence[Module], optimizers: Sequence[Any], settings: Settings) -> None:
        super().__init__(settings, Voice())
        self._models = models
        self.crew.update(optimizers)
        for optimizer in optimizers:
            self.optimizers[optimizer] = -1
            weakref.finalize(optimizer, self._close_if_unused).atexit = False
        if dist.is_available():
            events.watch_checkpoints()
        with events.unseen():
            self.census.note_built(self.inventory())
        events.add(self)

    def models(self) -> Sequence[Module]:
        return self._models

    def follows(self, optimizer: Any) -> bool:
        return optimizer is not None and optimizer in self.optimizers

    def _close_if_unused(self) -> None:
        if not list(self.optimizers):
            self.close()

    def close(self) -> None:
        events.remove(self)
        self.leave_group()
        self._models, self._is_off = (), True
