"""Ties each wait in Python to the collective that it waits for. Waits are no ops, so the hook cannot see them."""

import functools
import weakref
from typing import Any

import torch
import torch.distributed as dist

from .._patching import Function, replace
from . import sessions
from .cuda import record_stream_finished

# Works and their futures.
_launches: weakref.WeakKeyDictionary[Any, tuple[sessions.Session, int]] = weakref.WeakKeyDictionary()
# The ids of the groups that are gathering their launches, to make them all at once later.
_coalescing: set[int] = set()


def _watch_launching(launch: Function) -> Function:
    def launching(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        session = sessions.recording
        if session is None:
            return launch(self, *args, **kwargs)
        session.hook.will_launch()
        try:
            work = launch(self, *args, **kwargs)
        finally:
            serial = session.hook.launched()
        if serial and isinstance(work, dist.Work):
            _launches[work] = session, serial
        elif serial and id(self) in _coalescing:
            session.hook.lose_wait(serial)
        elif serial:
            session.hook.waited(serial)
        return work

    return launching


def _watch_coalescing(call: Function, starts: bool) -> Function:
    def coalescing(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        (_coalescing.add if starts else _coalescing.discard)(id(self))
        return call(self, *args, **kwargs)

    return coalescing


def _launch_of(handle: Any) -> tuple[sessions.Session, int] | None:
    known = _launches.get(handle)
    return known if known is not None and known[0] is sessions.recording else None


def _watch_waiting(wait: Function, is_query: bool) -> Function:
    def waiting(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (known := _launch_of(self)) is None:
            return wait(self, *args, **kwargs)
        session, serial = known
        if not is_query:
            session.hook.will_wait(serial)
        # Some backends copy the result into place during the wait, which is still the collective's own work.
        with session.trace.muted():
            outcome = wait(self, *args, **kwargs)
        if outcome is not False:
            session.hook.waited(serial)
            # The wait is recorded on the current stream, but an answer to the host holds for every stream.
            if is_query and torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
                record_stream_finished(session, torch.cuda.current_stream())
        return outcome

    return waiting


def _watch_getting_future(get_future: Function) -> Function:
    def getting_future(self: Any) -> Any:
        future = get_future(self)
        if known := _launch_of(self):
            _launches[future] = known
            # A DDP communication hook hands its future to C++, which waits out of our sight.
            if torch._C._current_graph_task_id() != -1:
                known[0].hook.lose_wait(known[1])
        return future

    return getting_future


def _lose_waits(handles: Any) -> None:
    for handle in handles:
        if known := _launch_of(handle):
            known[0].hook.lose_wait(known[1])


def _watch_chaining(chain: Function) -> Function:
    def chaining(self: Any, *args: Any, **kwargs: Any) -> Any:
        _lose_waits([self])
        return chain(self, *args, **kwargs)

    return chaining


def _watch_collecting(collect: Function) -> Function:
    def collecting(futures: Any) -> Any:
        _lose_waits(futures)
        return collect(futures)

    return collecting


def install() -> None:
    # Their names change from release to release, and their signatures do not.
    for name, method in list(vars(dist.ProcessGroup).items()):
        if "-> c10d::Work" in (getattr(method, "__doc__", None) or "") and callable(method):
            replace(_watch_launching, name, dist.ProcessGroup)
    for holder, names in ((dist.Work, ("wait", "is_completed")), (torch._C.Future, ("wait", "done"))):
        for name in names:
            replace(functools.partial(_watch_waiting, is_query=name != "wait"), name, holder)
    for name, starts in (("_start_coalescing", True), ("_end_coalescing", False)):
        replace(functools.partial(_watch_coalescing, starts=starts), name, dist.ProcessGroup)
    replace(_watch_getting_future, "get_future", dist.Work)
    for holder, name in ((torch._C.Future, "then"), (torch._C.Future, "add_done_callback"), (dist.Work, "boxed")):
        replace(_watch_chaining, name, holder)
    replace(_watch_collecting, "_collect_all", torch._C)
