"""`keep_replicas_equal`: reduces the gradients that nothing else reduces.

Hooks collect gradients into buckets as backward makes them, and a full bucket starts its all-reduce at once. The
results are in place when `backward` returns, so that clipping sees them. `sync_plan.py` decides what each parameter
needs, at its first gradient.
"""

import contextlib
import functools
import math
import warnings
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.nn import Module

from .._adapters import ddp
from .._adapters.dtensor import is_dtensor, local
from .._events import unrecorded
from .._patching import hide_from_dynamo
from .._report import Error
from . import listeners
from .agreement import group_by
from .drift import ReplicaDriftWarning
from .messages import format_list
from .param_table import ParamEntry, list_parameters, trained_by, try_fingerprint
from .settings import matches
from .sync_plan import Reduction, SyncOptions, SyncPlanner


def local_gradient(entry: ParamEntry) -> Any:
    return local(entry.parameter.grad)


class Bucket:
    """The gradients stay as they are until `finish`, so a reduction that was launched too soon can be done again."""

    def __init__(self, members: Sequence[ParamEntry], reduction: Reduction) -> None:
        self.members, self._wrapper = members, reduction.wrapper
        self._groups = [axis.get_group() for axis in (*reduction.averaged, *reduction.summed)]
        self._divisor = math.prod(len(axis.ranks) for axis in reduction.averaged)
        self.parts = math.prod(len(axis.ranks) for axis in reduction.summed)
        self._flat: torch.Tensor | None = None
        self._views: list[torch.Tensor] = []
        self._work: Any = None
        self._is_outdated = False
        self.arrived: set[str] = set()
        # Each summed gradient before this backward pass. That part is reduced already, and must not be summed again.
        self._earlier: dict[str, torch.Tensor] = {}

    @property
    def is_full(self) -> bool:
        return len(self.arrived) == len(self.members)

    @property
    def is_launched(self) -> bool:
        return self._work is not None

    @property
    def waits_for_ddp(self) -> bool:
        return self._wrapper is not None

    @property
    def is_final(self) -> bool:
        """False under DDP's no_sync, where more gradients will be accumulated."""
        return self._wrapper is None or ddp.has_synchronised(self._wrapper)

    def begin(self) -> None:
        for entry in self.members if self.parts > 1 else ():
            if entry.parameter.grad is None:
                self._earlier.pop(entry.name, None)
            elif not self.arrived:
                self._earlier[entry.name] = local_gradient(entry).clone()

    def arrive(self, name: str) -> None:
        self.arrived.add(name)
        self._is_outdated |= self.is_launched

    def _allocate(self, dtype: torch.dtype) -> torch.Tensor:
        first = self.members[0].parameter
        # With FSDP's offloading the gradients are on the host, and the mesh is not.
        device = first.device_mesh.device_type if is_dtensor(first) else first.device
        shapes = [local(entry.parameter).shape for entry in self.members]
        flat = torch.zeros(sum(map(math.prod, shapes)), dtype=dtype, device=device)
        parts = torch.split(flat, list(map(math.prod, shapes)))
        self._views = [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]
        return flat

    def _present(self, gradients: Sequence[Any]) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        views = [view for view, gradient in zip(self._views, gradients, strict=True) if gradient is not None]
        return views, [gradient for gradient in gradients if gradient is not None]

    def launch(self) -> None:
        gradients = list(map(local_gradient, self.members))
        if all(gradient is None for gradient in gradients):
            return
        if self._flat is None:
            self._flat = self._allocate(next(gradient for gradient in gradients if gradient is not None).dtype)
        elif any(gradient is None for gradient in gradients):
            self._flat.zero_()
        torch._foreach_copy_(*self._present(gradients))
        for entry, view in zip(self.members, self._views, strict=True) if self._earlier else ():
            if entry.name in self._earlier:
                view.sub_(self._earlier[entry.name].to(view.device), alpha=1 - 1 / self.parts)
        if self._divisor > 1:
            self._flat.div_(self._divisor)
        self._work = dist.all_reduce(self._flat, group=self._groups[0], async_op=True)

    def finish(self) -> None:
        if self._is_outdated:
            self._work.wait()
            self.launch()
        if self._work is not None:
            self._work.wait()
            for group in self._groups[1:]:
                dist.all_reduce(self._flat, group=group)
            views, gradients = self._present(list(map(local_gradient, self.members)))
            torch._foreach_copy_(gradients, views)
        self._work = None
        self.abandon()

    def abandon(self) -> None:
        if self._work is not None:
            self._work.wait()
        self._work, self._is_outdated = None, False
        self.arrived.clear()
        self._earlier.clear()


def fill_buckets(entries: Sequence[ParamEntry], reductions: Mapping[str, Reduction], limit: int) -> list[Bucket]:
    """From the last parameter to the first, as backward roughly goes. FSDP's, on their own stream, stay apart."""
    reduced = [entry for entry in reversed(entries) if entry.name in reductions]
    buckets = []
    for kind in group_by(
        reduced, lambda h: (reductions[h.name], h.parameter.dtype, h.parameter.device, h.managed_by_fsdp is None)
    ):
        members: list[ParamEntry] = []
        size = 0
        for entry in kind:
            members.append(entry)
            size += local(entry.parameter).nbytes
            if size >= limit or entry is kind[-1]:
                buckets.append(Bucket(members, reductions[entry.name]))
                members, size = [], 0
    places = {entry.name: place for place, entry in enumerate(reduced)}
    return sorted(buckets, key=lambda bucket: (bucket.waits_for_ddp, places[bucket.members[-1].name]))


class GradientSync(listeners.Listener):
    """What `keep_replicas_equal` returns. It lasts as long as the first optimizer does."""

    def __init__(
        self, models: Sequence[Module], optimizers: Sequence[Any], options: SyncOptions, bucket_bytes: int
    ) -> None:
        self._models, self._options, self._bucket_bytes = models, options, bucket_bytes
        self._optimizers = weakref.WeakKeyDictionary(dict.fromkeys(optimizers))
        self._entries = list_parameters(models, optimizers, {})
        _check_options(options, [entry.name for entry in self._entries])
        self._signature: object = None
        self._planner: SyncPlanner | None = None
        self._reductions: dict[str, Reduction] = {}
        self._buckets: list[Bucket] = []
        self._bucket_of: dict[str, Bucket] = {}
        self._hooks: dict[str, Any] = {}
        self._probes: list[Any] = []
        # The names of the parameters whose gradient has come since the last reduction.
        self._arrived: set[str] = set()
        self._is_in_backward = self._is_paused = self._has_stepped = False
        self._summed_norms: list[tuple[ParamEntry, float]] = []
        listeners.add(self)
        weakref.finalize(optimizers[0], self.close).atexit = False

    @property
    def reductions(self) -> dict[str, dict[str, str]]:
        """For each parameter that it reduces, "average" or "sum" by dimension. The first backward pass fills it."""
        return {
            name: {axis.name: "sum" if axis in own.summed else "average" for axis in (*own.averaged, *own.summed)}
            for name, own in self._reductions.items()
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
        listeners.remove(self)
        self.leave_group()
        self._models, self._entries = (), []

    def leave_group(self) -> None:
        for hook in (*self._hooks.values(), *self._probes):
            hook.remove()
        self._hooks, self._probes, self._reductions, self._buckets, self._bucket_of = {}, [], {}, [], {}
        self._planner = self._signature = None
        self._arrived.clear()

    def _trained_signature(self) -> object:
        trained = [id(parameter) for optimizer in self._optimizers for parameter in trained_by(optimizer)]
        return trained, [entry.parameter.requires_grad for entry in self._entries]

    def _reset_hooks(self) -> None:
        """For a changed set of trained parameters. Earlier decisions, and gradients yet to be reduced, are kept."""
        reductions, arrived = self._reductions, set(self._arrived)
        self.leave_group()
        self._entries = list_parameters(self._models, list(self._optimizers), {})
        self._signature, self._reductions, self._arrived = self._trained_signature(), reductions, arrived
        with unrecorded():
            self._planner = SyncPlanner(self._entries, self._options)
        for entry in self._entries:
            if entry.parameter.requires_grad and entry.parameter.is_leaf:
                hook = functools.partial(self._arrive, entry.name)
                self._hooks[entry.name] = entry.parameter.register_post_accumulate_grad_hook(hook)
        self._rebuild()

    def _rebuild(self) -> None:
        trained = [entry for entry in self._entries if entry.name in self._hooks]
        self._buckets = fill_buckets(trained, self._reductions, self._bucket_bytes)
        self._bucket_of = {entry.name: bucket for bucket in self._buckets for entry in bucket.members}
        for name in self._arrived & self._bucket_of.keys():
            self._bucket_of[name].arrive(name)

    def _undecided(self) -> list[ParamEntry]:
        if len(self._hooks) == len(self._bucket_of):
            return []
        return [entry for entry in self._entries if entry.name in self._hooks and entry.name not in self._bucket_of]

    def before_backward(self) -> None:
        if self._is_in_backward:
            # The last one ended by an exception.
            self._arrived.clear()
            for bucket in self._buckets:
                bucket.abandon()
        if self._trained_signature() != self._signature:
            self._reset_hooks()
        assert self._planner is not None
        self._probes += filter(None, map(self._planner.watch_placements, self._undecided()))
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
        is_wanted = any(not self._has_stepped or entry.name in self._arrived for entry in undecided)
        if self._planner is not None and is_wanted:
            with unrecorded():
                self._planner.read_graph(roots)
        if not self._is_paused:
            self._finish()

    def _finish(self, is_last_chance: bool = False) -> None:
        self._reduce(is_last_chance)
        if arrived := [entry for entry in self._undecided() if entry.name in self._arrived]:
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

    def _decide(self, arrived: Sequence[ParamEntry]) -> None:
        assert self._planner is not None
        with unrecorded():
            decided = self._planner.plan(arrived)
        reductions = {name: reduction for name, reduction in decided.items() if reduction is not None}
        if sparse := [entry.name for entry in arrived if entry.name in reductions and local_gradient(entry).is_sparse]:
            raise Error(
                f"{format_list(sparse)}: keep_replicas_equal cannot reduce sparse gradients; name them in skip=[...]"
            )
        for name in decided.keys() - reductions.keys():
            self._hooks.pop(name).remove()
        self._reductions.update(reductions)
        # Buckets of their own for now, since the others' gradients have been reduced.
        for bucket in fill_buckets(arrived, reductions, self._bucket_bytes):
            self._buckets.append(bucket)
            for entry in bucket.members:
                self._bucket_of[entry.name] = bucket
                bucket.arrive(entry.name)

    def _measure_sums(self) -> list[tuple[ParamEntry, float]]:
        summed = [entry for bucket in self._buckets if bucket.parts > 1 for entry in bucket.members]
        with unrecorded():
            seen = [(entry, try_fingerprint(local_gradient(entry))) for entry in summed]
        return [(entry, fingerprint.norm) for entry, fingerprint in seen if fingerprint and fingerprint.norm]

    def follows(self, optimizer: Any) -> bool:
        return optimizer is not None and optimizer in self._optimizers

    def before_step(self, optimizer: Any) -> None:
        if self._arrived:
            self._finish(is_last_chance=True)
        if self._has_stepped or self._planner is None:
            return
        self._has_stepped = True
        self._refuse_second_sums()
        if not self._hooks:
            message = "keep_replicas_equal finds no replicated gradient that is left unreduced"
            warnings.warn(message, ReplicaDriftWarning, stacklevel=2)

    def _refuse_second_sums(self) -> None:
        """An average of equal gradients does no harm, but a sum multiplies them."""
        before = {entry.name: norm for entry, norm in self._summed_norms}
        twice = [
            entry.name
            for entry, norm in self._measure_sums()
            if math.isclose(norm, before.get(entry.name, 0) * self._bucket_of[entry.name].parts, rel_tol=1e-3)
        ]
        self._summed_norms = []
        if twice:
            raise Error(
                f"{format_list(twice)}: the job sums these gradients too; name them in skip=[...], or drop its sum"
            )


def _check_options(options: SyncOptions, names: Sequence[str]) -> None:
    lists = options.replicated, options.partial, options.skip
    if wrong := [pattern for patterns in lists for pattern in patterns if not isinstance(pattern, str)]:
        raise Error(f"a {type(wrong[0]).__name__} is no pattern; give parameters' names, such as '*.norm.weight'")
    if twice := [name for name in names if sum(matches(name, patterns) for patterns in lists) > 1]:
        raise Error(
            f"{format_list(twice)}: matched by more than one of replicated, partial and skip; narrow the patterns"
        )
    for pattern in (pattern for patterns in lists for pattern in patterns):
        # Another pipeline stage may hold it.
        if not any(matches(name, [pattern]) for name in names):
            message = f"no parameter on this rank is called {pattern!r}; they are called {format_list(names)}"
            warnings.warn(message, ReplicaDriftWarning, stacklevel=4)
