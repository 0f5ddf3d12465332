"""Tells the session what PyTorch reports to no listener: CUDA graphs, and queries that find work finished."""

from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from .._patching import Function, replace
from . import sessions


def record_stream_finished(session: sessions.Session, stream: torch.cuda.Stream) -> None:
    session.hook.stream_finished(stream.device_index, stream.cuda_stream)


def _watch_event_query(query: Function) -> Function:
    def querying(self: Any) -> Any:
        has_happened = query(self)
        if not is_dynamo_compiling() and has_happened and (session := sessions.current) and self.cuda_event:
            session.hook.event_happened(self.cuda_event)
        return has_happened

    return querying


def _watch_stream_query(query: Function) -> Function:
    def querying(self: Any) -> Any:
        is_finished = query(self)
        if not is_dynamo_compiling() and is_finished and (session := sessions.current):
            record_stream_finished(session, self)
        return is_finished

    return querying


def _count_capture(change: int) -> None:
    if session := sessions.current:
        session.hook.capture(change)


def _watch_capture_begin(begin: Function) -> Function:
    def beginning(*args: Any, **kwargs: Any) -> Any:
        _count_capture(1)
        try:
            return begin(*args, **kwargs)
        except BaseException:
            _count_capture(-1)
            raise

    return beginning


def _watch_capture_end(end: Function) -> Function:
    def ending(*args: Any, **kwargs: Any) -> Any:
        try:
            return end(*args, **kwargs)
        finally:
            _count_capture(-1)

    return ending


def _watch_replay(replay: Function) -> Function:
    def replaying(*args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling() and (session := sessions.current):
            # The graph may hold a model and its backward pass.
            session.safely(session.updates.before_model_call)
        if is_dynamo_compiling() or (session := sessions.recording_ops) is None:
            return replay(*args, **kwargs)
        session.hook.region(session.trace.id_of("CUDA graph"))
        # It fills tensors of its own with the generators' states.
        with session.trace.muted():
            return replay(*args, **kwargs)

    return replaying


def install() -> None:
    replace(_watch_event_query, "query", torch.cuda.Event)
    replace(_watch_stream_query, "query", torch.cuda.Stream)
    replace(_watch_capture_begin, "capture_begin", torch.cuda.CUDAGraph)
    replace(_watch_capture_end, "capture_end", torch.cuda.CUDAGraph)
    replace(_watch_replay, "replay", torch.cuda.CUDAGraph)
