"""Gradients that one collective reduces together."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from .._shards import is_dtensor
from .agreement import split
from .inventory import Held, local
from .prescription import Treatment


def local_gradient(held: Held) -> Any:
    return local(held.parameter.grad)


class Bucket:
    """The gradients stay as they are until `finish`, so a reduction that was launched too soon can be done again."""

    def __init__(self, members: Sequence[Held], treatment: Treatment) -> None:
        self.members, self._wrapper = members, treatment.wrapper
        self._groups = [axis.get_group() for axis in (*treatment.averaged, *treatment.summed)]
        self._divisor = math.prod(len(axis.ranks) for axis in treatment.averaged)
        self.parts = math.prod(len(axis.ranks) for axis in treatment.summed)
        self._flat: torch.Tensor | None = None
        self._views: list[torch.Tensor] = []
        self._work: Any = None
        self._is_outdated = False
        self.arrived: set[str] = set()
        # What each summed gradient held before: that is whole already, and must count once.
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
        """It is not under DDP's no_sync."""
        return self._wrapper is None or self._wrapper.require_forward_param_sync

    def begin(self) -> None:
        for held in self.members if self.parts > 1 else ():
            if held.parameter.grad is None:
                self._earlier.pop(held.name, None)
            elif not self.arrived:
                self._earlier[held.name] = local_gradient(held).clone()

    def arrive(self, name: str) -> None:
        self.arrived.add(name)
        self._is_outdated |= self.is_launched

    def _allocate(self, dtype: torch.dtype) -> torch.Tensor:
        first = self.members[0].parameter
        # With FSDP's offloading the gradients are on the host, and the mesh is not.
        device = first.device_mesh.device_type if is_dtensor(first) else first.device
        shapes = [local(held.parameter).shape for held in self.members]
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
        for held, view in zip(self.members, self._views, strict=True) if self._earlier else ():
            if held.name in self._earlier:
                view.sub_(self._earlier[held.name].to(view.device), alpha=1 - 1 / self.parts)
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


def fill_buckets(inventory: Sequence[Held], treatments: Mapping[str, Treatment], limit: int) -> list[Bucket]:
    """From the last parameter to the first, as backward roughly goes. FSDP has a stream of its own, so it is apart."""
    treated = [held for held in reversed(inventory) if held.name in treatments]
    buckets = []
    for kind in split(treated, lambda h: (treatments[h.name], h.parameter.dtype, h.parameter.device, h.fsdp is None)):
        members: list[Held] = []
        size = 0
        for held in kind:
            members.append(held)
            size += local(held.parameter).nbytes
            if size >= limit or held is kind[-1]:
                buckets.append(Bucket(members, treatments[held.name]))
                members, size = [], 0
    places = {held.name: place for place, held in enumerate(treated)}
    return sorted(buckets, key=lambda bucket: (bucket.waits_for_ddp, places[bucket.members[-1].name]))
