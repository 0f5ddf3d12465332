"""Reduces gradients as they arrive, and has them in place when `backward` returns, so that clipping sees them."""

import contextlib
import functools
import math
import warnings
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.nn import Module

from .._patching import hide_from_dynamo
from .._report import Error
from . import events
from .buckets import Bucket, fill_buckets, local_gradient
from .inventory import Held, read, take_inventory, trained_by
from .prescription import Orders, Prescriber, Treatment
from .rules import matches
from .settings import ReplicaDriftWarning
from .words import listed


class Cure(events.Listener):
    """What `keep_replicas_equal` returns. It lasts as long as the first optimizer does."""

    def __init__(self, models: Sequence[Module], optimizers: Sequence[Any], orders: Orders, bucket_bytes: int) -> None:
        self._models, self._orders, self._bucket_bytes = models, orders, bucket_bytes
        self._optimizers = weakref.WeakKeyDictionary(dict.fromkeys(optimizers))
        self._inventory = take_inventory(models, optimizers, {})
        _check_orders(orders, [held.name for held in self._inventory])
        self._signature: object = None
        self._prescriber: Prescriber | None = None
        self._treatments: dict[str, Treatment] = {}
        self._buckets: list[Bucket] = []
        self._bucket_of: dict[str, Bucket] = {}
        self._hooks: dict[str, Any] = {}
        self._probes: list[Any] = []
        # Those whose gradient has come since the last reduction.
        self._arrived: set[str] = set()
        self._is_in_backward = self._is_paused = self._has_stepped = False
        self._summed_norms: list[tuple[Held, float]] = []
        events.add(self)
        weakref.finalize(optimizers[0], self.close).atexit = False

    @property
    def reductions(self) -> dict[str, dict[str, str]]:
        """For each parameter that it reduces, "average" or "sum" by dimension. The first backward pass fills it."""
        return {
            name: {axis.name: "sum" if axis in own.summed else "average" for axis in (*own.averaged, *own.summed)}
            for name, own in self._treatments.items()
        }

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backward passes in this block only accumulate. The next one outside it reduces the total."""
        before, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = before

    def close(self) -> None:
        """Stops reducing."""
        events.remove(self)
        self.leave_group()
        self._models, self._inventory = (), []

    def leave_group(self) -> None:
        for hook in (*self._hooks.values(), *self._probes):
            hook.remove()
        self._hooks, self._probes, self._treatments, self._buckets, self._bucket_of = {}, [], {}, [], {}
        self._prescriber = self._signature = None
        self._arrived.clear()

    def _sign(self) -> object:
        trained = [id(parameter) for optimizer in self._optimizers for parameter in trained_by(optimizer)]
        return trained, [held.parameter.requires_grad for held in self._inventory]

    def _start_over(self) -> None:
        """The set of trained parameters has changed. What is decided stands, and gradients on their way stay due."""
        treatments, arrived = self._treatments, set(self._arrived)
        self.leave_group()
        self._inventory = take_inventory(self._models, list(self._optimizers), {})
        self._signature, self._treatments, self._arrived = self._sign(), treatments, arrived
        with events.unseen():
            self._prescriber = Prescriber(self._inventory, self._orders)
        for held in self._inventory:
            if held.parameter.requires_grad and held.parameter.is_leaf:
                hook = functools.partial(self._arrive, held.name)
                self._hooks[held.name] = held.parameter.register_post_accumulate_grad_hook(hook)
        self._rebuild()

    def _rebuild(self) -> None:
        trained = [held for held in self._inventory if held.name in self._hooks]
        self._buckets = fill_buckets(trained, self._treatments, self._bucket_bytes)
        self._bucket_of = {held.name: bucket for bucket in self._buckets for held in bucket.members}
        for name in self._arrived & self._bucket_of.keys():
            self._bucket_of[name].arrive(name)

    def _undecided(self) -> list[Held]:
        if len(self._hooks) == len(self._bucket_of):
            return []
        return [held for held in self._inventory if held.name in self._hooks and held.name not in self._bucket_of]

    def before_backward(self) -> None:
        if self._is_in_backward:
            # The last one ended by an exception.
            self._arrived.clear()
            for bucket in self._buckets:
                bucket.abandon()
        if self._sign() != self._signature:
            self._start_over()
        assert self._prescriber is not None
        self._probes += filter(None, map(self._prescriber.watch_placements, self._undecided()))
        with torch.no_grad():
            for bucket in self._buckets:
                bucket.begin()
        self._is_in_backward = True

    @hide_from_dynamo
    def _arrive(self, name: str, _parameter: Any) -> None:
        self._arrived.add(name)
        if bucket := self._bucket_of.get(name):
            bucket.arrive(name)
            if bucket.is_full and not self._is_paused:
                self._launch_full()
        # A pipeline schedule has FSDP reduce after the last backward pass.
        if not self._is_in_backward and len(self._arrived) == len(self._hooks):
            self._finish()

    def _launch_full(self) -> None:
        """In one order, so that the ranks' collectives pair up."""
        with torch.no_grad():
            for bucket in self._buckets:
                if not bucket.is_full or bucket.waits_for_ddp:
                    return
                if not bucket.is_launched:
                    bucket.launch()

    def after_backward(self, roots: Any) -> None:
        self._is_in_backward = False
        while self._probes:
            self._probes.pop().remove()
        undecided = self._undecided()
        is_wanted = any(not self._has_stepped or held.name in self._arrived for held in undecided)
        if self._prescriber is not None and is_wanted:
            with events.unseen():
                self._prescriber.study_graph(roots)
        if not self._is_paused:
            self._finish()

    def _finish(self, is_last_chance: bool = False) -> None:
        self._reduce(is_last_chance)
        if arrived := [held for held in self._undecided() if held.name in self._arrived]:
            self._arrived.clear()
            self._decide(arrived)
            self._reduce(is_last_chance)
        self._arrived = {name for bucket in self._buckets for name in bucket.arrived}
        if not self._has_stepped:
            self._summed_norms = self._measure_sums()

    def _reduce(self, is_last_chance: bool) -> None:
        due = [bucket for bucket in self._buckets if bucket.arrived and (is_last_chance or bucket.is_final)]
        with torch.no_grad():
            for bucket in due:
                if not bucket.is_launched:
                    bucket.launch()
            for bucket in due:
                bucket.finish()

    def _decide(self, arrived: Sequence[Held]) -> None:
        assert self._prescriber is not None
        with events.unseen():
            decided = self._prescriber.prescribe(arrived)
        treatments = {name: treatment for name, treatment in decided.items() if treatment is not None}
        if sparse := [held.name for held in arrived if held.name in treatments and local_gradient(held).is_sparse]:
            raise Error(
                f"{listed(sparse)}: keep_replicas_equal cannot reduce sparse gradients; name them in skip=[...]"
            )
        for name in decided.keys() - treatments.keys():
            self._hooks.pop(name).remove()
        self._treatments.update(treatments)
        # Buckets of their own for now, since the others' gradients have been reduced.
        for bucket in fill_buckets(arrived, treatments, self._bucket_bytes):
            self._buckets.append(bucket)
            for held in bucket.members:
                self._bucket_of[held.name] = bucket
                bucket.arrive(held.name)

    def _measure_sums(self) -> list[tuple[Held, float]]:
        summed = [held for bucket in self._buckets if bucket.parts > 1 for held in bucket.members]
        with events.unseen():
            seen = [(held, read(local_gradient(held))) for held in summed]
        return [(held, fingerprint.norm) for held, fingerprint in seen if fingerprint and fingerprint.norm]

    def follows(self, optimizer: Any) -> bool:
        return optimizer is not None and optimizer in self._optimizers

    def before_step(self, optimizer: Any) -> None:
        if self._arrived:
            self._finish(is_last_chance=True)
        if self._has_stepped or self._prescriber is None:
            return
        self._has_stepped = True
        self._refuse_second_sums()
        if not self._hooks:
            message = "keep_replicas_equal finds no replicated gradient that is left unreduced"
            warnings.warn(message, ReplicaDriftWarning, stacklevel=2)

    def _refuse_second_sums(self) -> None:
        """An average of equal gradients does no harm, but a sum multiplies them."""
        before = {held.name: norm for held, norm in self._summed_norms}
        twice = [
            held.name
            for held, norm in self._measure_sums()
            if math.isclose(norm, before.get(held.name, 0) * self._bucket_of[held.name].parts, rel_tol=1e-3)
        ]
        self._summed_norms = []
        if twice:
            raise Error(f"{listed(twice)}: the job sums these gradients too; name them in skip=[...], or drop its sum")


def _check_orders(orders: Orders, names: Sequence[str]) -> None:
    lists = orders.replicated, orders.partial, orders.skip
    if wrong := [pattern for patterns in lists for pattern in patterns if not isinstance(pattern, str)]:
        raise Error(f"a {type(wrong[0]).__name__} is no pattern; give parameters' names, such as '*.norm.weight'")
    if twice := [name for name in names if sum(matches(name, patterns) for patterns in lists) > 1]:
        raise Error(f"{listed(twice)}: matched by more than one of replicated, partial and skip; narrow the patterns")
    for pattern in (pattern for patterns in lists for pattern in patterns):
        # Another pipeline stage may hold it.
        if not any(matches(name, [pattern]) for name in names):
            message = f"no parameter on this rank is called {pattern!r}; they are called {listed(names)}"
            warnings.warn(message, ReplicaDriftWarning, stacklevel=4)
