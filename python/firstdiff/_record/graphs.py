"""CUDA graphs. Nothing is computed during a capture, so what the job does then is noted, and counts at each replay.

The hook notes the graph's tensors (hook/graphs.h), and makes an op of each replay. This file notes its backward passes
and optimizer steps, so that a replay marks their losses and gradients and ends their steps.
"""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from .._patching import Function, replace
from . import sessions
from .bindings import Phase, Role

_References = list[weakref.ref[Any]]


@dataclass
class _Update:
    """Some backward passes, and the optimizers that follow them. Either may be missing."""

    has_backward: bool = False
    losses: _References = field(default_factory=list)
    optimizers: _References = field(default_factory=list)


@dataclass
class _Graph:
    updates: list[_Update] = field(default_factory=list)
    tensors: int | None = None  # the hook's, if it heard the graph's ops


_graphs: weakref.WeakKeyDictionary[Any, _Graph] = weakref.WeakKeyDictionary()
_capturing: list[_Graph] = []


def _live(references: _References) -> list[Any]:
    return [value for reference in references if (value := reference()) is not None]


def is_capturing() -> bool:
    return bool(_capturing)


def note_backward(roots: Iterable[Any]) -> None:
    updates = _capturing[-1].updates
    if not updates or updates[-1].optimizers:
        updates.append(_Update())
    updates[-1].has_backward = True
    updates[-1].losses += [weakref.ref(root) for root in roots if isinstance(root, torch.Tensor)]


def note_step(optimizer: Any) -> None:
    updates = _capturing[-1].updates
    if not updates:
        updates.append(_Update())
    if all(known is not optimizer for known in _live(updates[-1].optimizers)):
        updates[-1].optimizers.append(weakref.ref(optimizer))


def _begin_capture(session: sessions.Session) -> None:
    session.updates.before_model_call()
    # A graph that is captured before the steps that were asked for is replayed in them.
    session.hook.listen(True, session.options.is_light)
    session.hook.begin_capture()


def _end_capture(session: sessions.Session, graph: _Graph) -> None:
    graph.tensors = session.hook.end_capture()
    if graph.tensors:
        weakref.finalize(graph, session.hook.free_graph, graph.tensors).atexit = False
    if not _capturing:
        session.hook.listen(session is sessions.recording, session.options.is_light)


def _stop_capturing(owner: Any) -> None:
    graph = _graphs.get(owner)
    if graph is not None and any(each is graph for each in _capturing):
        _capturing[:] = [each for each in _capturing if each is not graph]
        if session := sessions.current:
            session.safely(_end_capture, session, graph)


def _watch_capture_begin(begin: Function) -> Function:
    def beginning(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if session := sessions.current:
            session.safely(_begin_capture, session)
        _graphs[self] = _Graph()
        _capturing.append(_graphs[self])
        try:
            return begin(self, *args, **kwargs)
        except BaseException:
            _stop_capturing(self)
            raise

    return beginning


def _watch_capture_end(end: Function) -> Function:
    def ending(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return end(self, *args, **kwargs)
        finally:
            _stop_capturing(self)

    return ending


def _before_replay(session: sessions.Session, graph: _Graph) -> None:
    # The graph may hold a model.
    session.updates.before_model_call()
    for update in graph.updates[:1]:
        if update.has_backward:
            session.updates.before_backward(accumulates=True)
        for optimizer in _live(update.optimizers):
            session.has_optimizer = True
            session.mark_call(optimizer, has_gradients=False)


def _after_replay(session: sessions.Session, graph: _Graph) -> None:
    """All of a graph's updates are marked with the state that its last has left."""
    for update in graph.updates:
        if sessions.current is not session:
            return
        if update.has_backward:
            session.updates.before_backward(accumulates=True)
        if session is sessions.recording:
            session.trace.mark_all(Role.LOSS, "", _live(update.losses))
        if optimizers := _live(update.optimizers):
            depth = session.hook.enter(Phase.OPTIMIZER, 0)
            try:
                for optimizer in optimizers if session is sessions.recording else ():
                    session.models.mark_gradients(optimizer)
                session.updates.end_replayed_step(optimizers)
            finally:
                session.hook.leave(depth)


def _run_replay(session: sessions.Session, graph: _Graph, replay: Function) -> Any:
    session.hook.region(session.trace.id_of("CUDA graph"), graph.tensors is not None)
    if graph.tensors is None or not session.hook.replay_begin(graph.tensors):
        # It fills tensors of its own with the generators' states.
        with session.trace.muted():
            return replay()
    try:
        return replay()
    finally:
        session.hook.kernel_end(None, 0, False)


def _watch_replay(replay: Function) -> Function:
    def replaying(self: Any) -> Any:
        if is_dynamo_compiling() or _capturing or (session := sessions.current) is None:
            return replay(self)
        graph = _graphs.get(self) or _Graph()
        session.safely(_before_replay, session, graph)
        is_recorded = session is sessions.recording_ops
        result = _run_replay(session, graph, replay.__get__(self)) if is_recorded else replay(self)
        session.safely(_after_replay, session, graph)
        return result

    return replaying


def install() -> None:
    for kind in filter(None, (torch.cuda.CUDAGraph, getattr(torch.accelerator, "Graph", None))):
        replace(_watch_capture_begin, "capture_begin", kind)
        replace(_watch_capture_end, "capture_end", kind)
        replace(_watch_replay, "replay", kind)
