"""The guard's own gloo group, made through the job's store.

On the job's groups a check could be paired with another collective: one of a checkpoint that is being written in the
background, or of a rank that took no step. Here it can only time out. The job's count of groups is not touched either.
"""

import contextlib
import ctypes
import hashlib
import itertools
import json
import time
import zlib
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from . import network
from .messages import format_ranks

_c10d: Any = torch._C._distributed_c10d if dist.is_available() else None


class RankMissingError(Exception):
    """Some rank did not come, or has gone."""


@contextlib.contextmanager
def _detect_missing_rank() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RankMissingError("another rank did not come to the check") from error


def _zeros(count: int, dtype: torch.dtype) -> torch.Tensor:
    return torch.zeros(count, dtype=dtype, device="cpu")


def _device_of_job() -> Any:
    """The job's own gloo device if it has one, since each device keeps a thread polling."""
    world: Any = dist.group.WORLD
    try:
        return world._get_backend(torch.device("cpu")).options._devices[0]
    except (AttributeError, IndexError, RuntimeError):
        return None


def _options(device: Any, timeout: timedelta) -> Any:
    options = _c10d.ProcessGroupGloo._Options()
    options._devices, options._threads, options._timeout = [device], 1, timeout
    return options


def job_store() -> Any:
    return dist.distributed_c10d._get_default_store()


def meet(store: Any, key: str, ranks: int, patience: float) -> bool:
    """Whether all the ranks come here within the patience of the first. All that come get the same answer."""
    is_last, deadline = store.add(f"{key}/arrived", 1) == ranks, time.monotonic() + patience
    while not (is_last or store.check([f"{key}/met"]) or time.monotonic() > deadline):
        time.sleep(0.005)
    return bool(store.compare_set(f"{key}/met", "", "yes" if is_last else "no") == b"yes")


class Channel:
    def __init__(self, ranks: Sequence[int], timeout: float) -> None:
        self.ranks = ranks
        self.rank = dist.get_rank()
        self._timeout = timedelta(seconds=timeout)
        store = job_store()
        prefix = f"firstdiff/{hashlib.sha256(repr(list(ranks)).encode()).hexdigest()}"
        # A store outlives restarts of the job, so each meeting needs keys of its own.
        with _detect_missing_rank():
            meeting = (store.add(prefix, 1) - 1) // len(ranks)
            store = _c10d.PrefixStore(f"{prefix}/{meeting}", store)
            address = network.address_towards(network.rendezvous_host(job_store()))
            store.set(f"here/{self.rank}", address)
        self.store = store
        try:
            options = _options(_device_of_job() or self._make_device(address), self._timeout)
            self._group = _c10d.ProcessGroupGloo(store, ranks.index(self.rank), len(ranks), options)
        except RuntimeError as error:
            with _detect_missing_rank():
                absent = [rank for rank in ranks if not store.check([f"here/{rank}"])]
            if absent:
                raise RankMissingError(f"{format_ranks(absent)} did not come to the check in {timeout:g} s") from error
            raise RankMissingError("the ranks could not connect through gloo; GLOO_SOCKET_IFNAME may help") from error

    def _make_device(self, address: str) -> Any:
        for interface in network.named_interfaces():
            with contextlib.suppress(RuntimeError):
                return _c10d.ProcessGroupGloo.create_device(interface=interface)
        if network.is_loopback(address):
            keys = [f"here/{rank}" for rank in self.ranks]
            self.store.wait(keys, self._timeout)
            others = (each.decode() for each in self.store.multi_get(keys))
            address = network.address_towards(next(itertools.filterfalse(network.is_loopback, others), address))
        return _c10d.ProcessGroupGloo.create_device(hostname=address)

    def add_up(self, numbers: Sequence[int], min_timeout: timedelta | None = None) -> list[int]:
        total = torch.tensor(numbers, dtype=torch.int64, device="cpu")
        options = _c10d.AllreduceOptions()
        options.timeout = max(min_timeout or self._timeout, self._timeout)
        with _detect_missing_rank():
            self._group.allreduce([total], options).wait()
        return total.tolist()

    def _gather(self, mine: torch.Tensor) -> list[torch.Tensor]:
        parts = [_zeros(len(mine), mine.dtype) for _ in self.ranks]
        with _detect_missing_rank():
            self._group.allgather([parts], [mine]).wait()
        return parts

    def exchange(self, message: object) -> dict[int, Any]:
        """Gives every rank's message, by its rank."""
        packed = zlib.compress(json.dumps(message).encode(), 1)
        longest = max(map(int, self._gather(torch.tensor([len(packed)], device="cpu"))))
        parts = self._gather(torch.frombuffer(bytearray(packed.ljust(longest, b"\0")), dtype=torch.uint8))
        unpacked = (zlib.decompressobj().decompress(ctypes.string_at(part.data_ptr(), longest)) for part in parts)
        return dict(zip(self.ranks, map(json.loads, unpacked), strict=True))

    def send(self, tensor: torch.Tensor, ranks: Sequence[int]) -> None:
        data = tensor.cpu().contiguous().view(-1).view(torch.uint8)
        with _detect_missing_rank():
            for work in [self._group.send([data], self.ranks.index(rank), 0) for rank in ranks]:
                work.wait()

    def receive(self, like: torch.Tensor, rank: int) -> torch.Tensor:
        data = _zeros(like.numel() * like.element_size(), torch.uint8)
        with _detect_missing_rank():
            self._group.recv([data], self.ranks.index(rank), 0).wait()
        return data.view(like.dtype).view(like.shape)
