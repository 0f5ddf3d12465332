"""Ties each wait in Python to the collective that it waits for. Waits are no ops, so the hook cannot see them."""

import contextlib
import functools
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from .._patching import Function, replace
from . import sessions
from .cuda import record_stream_finished

_STREAM_WAITS = ("synchronize", "block_current_stream")


class _Launches(NamedTuple):
    """What a work or its future stands for: one launch, or all that a group has gathered."""

    session: sessions.Session
    serials: list[int]
    # It runs on a stream, as NCCL's do. Its future is then done at once, and a wait for it holds up no host.
    is_on_stream: bool


_launches: weakref.WeakKeyDictionary[Any, _Launches] = weakref.WeakKeyDictionary()
# By the id of each group that is gathering its launches, to make them all at once later: those so far.
_coalescing: dict[int, list[_Launches]] = {}


def _is_on_stream(group: Any, args: Sequence[Any]) -> bool:
    first = args[0] if args else None
    while isinstance(first, (list, tuple)) and first:
        first = first[0]
    if not (torch.version.cuda and isinstance(first, torch.Tensor)):
        return False
    with torch._C.DisableTorchFunction(), contextlib.suppress(RuntimeError):
        return first.is_cuda and group._get_backend(first.device).name() != "gloo"
    return False


def _await_work(work: Any, launches: _Launches) -> None:
    """A call that returns no work has waited itself."""
    if isinstance(work, dist.Work):
        _launches[work] = launches
    else:
        for serial in launches.serials:
            launches.session.hook.waited(serial)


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
        if serial:
            launches = _Launches(session, [serial], _is_on_stream(self, args))
            if id(self) in _coalescing:
                _coalescing[id(self)].append(launches)
            if id(self) not in _coalescing or work is not None:
                _await_work(work, launches)
        return work

    return launching


def _watch_coalescing_start(start: Function) -> Function:
    def starting(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = start(self, *args, **kwargs)
        _coalescing[id(self)] = []
        return result

    return starting


def _watch_coalescing_end(end: Function) -> Function:
    def ending(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        gathered = [each for each in _coalescing.pop(id(self), ()) if each.session is sessions.recording]
        work = end(self, *args, **kwargs)
        if gathered:
            _await_work(work, gathered[0]._replace(serials=[each.serials[0] for each in gathered]))
        return work

    return ending


def _launch_of(handle: Any) -> _Launches | None:
    known = _launches.get(handle)
    return known if known is not None and known.session is sessions.recording else None


def _watch_waiting(wait: Function, name: str) -> Function:
    is_query = name in ("is_completed", "done")

    def waiting(self: Any, *args: Any, **kwargs: Any) -> Any:
        known = _launch_of(self)
        if known is None or (name == "done" and known.is_on_stream):
            return wait(self, *args, **kwargs)
        if name in _STREAM_WAITS and not known.is_on_stream:
            # It returns while the backend's thread may still be writing the results, so they cannot be read yet.
            if name == "block_current_stream":
                _lose_waits([self])
            return wait(self, *args, **kwargs)
        session = known.session
        if not is_query:
            session.hook.will_wait(known.serials[0])
        # Some backends copy the result into place during the wait, which is still the collective's own work.
        with session.trace.muted():
            outcome = wait(self, *args, **kwargs)
        if outcome is not False:
            _await_work(None, known)
            # The wait is recorded on the current stream, but an answer to the host holds for every stream.
            has_timeout = known.is_on_stream and any((*args, *kwargs.values()))
            if (is_query or has_timeout) and torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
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
                _lose_waits([self])
        return future

    return getting_future


def _lose_waits(handles: Any) -> None:
    for known in filter(None, map(_launch_of, handles)):
        for serial in known.serials:
            known.session.hook.lose_wait(serial)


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
    for holder, names in ((dist.Work, ("wait", "is_completed", *_STREAM_WAITS)), (torch._C.Future, ("wait", "done"))):
        for name in vars(holder).keys() & names:
            replace(functools.partial(_watch_waiting, name=name), name, holder)
    replace(_watch_coalescing_start, "_start_coalescing", dist.ProcessGroup)
    replace(_watch_coalescing_end, "_end_coalescing", dist.ProcessGroup)
    replace(_watch_getting_future, "get_future", dist.Work)
    for holder, name in ((torch._C.Future, "then"), (torch._C.Future, "add_done_callback"), (dist.Work, "boxed")):
        replace(_watch_chaining, name, holder)
    replace(_watch_collecting, "_collect_all", torch._C)
