"""What only a CUDA build needs: queries that find work finished, pinned batches, and our memory on each GPU."""

from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.utils.data import _utils

from .._fingerprint import _DIGEST_ONLY, _compute_on_gpu
from .._patching import Function, replace
from . import bindings, graphs, sessions
from .kernels import tensors_inside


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


def start_gpus(session: sessions.Session) -> None:
    """Takes our memory on the GPUs in use. By the first recorded step, PyTorch's allocator may hold all of it."""
    if torch.cuda.is_initialized() and not graphs.is_capturing():  # type: ignore[no-untyped-call]
        for index in filter(torch.cuda.memory_reserved, range(torch.cuda.device_count())):
            session.awaits_gpu = False
            _compute_on_gpu([], _DIGEST_ONLY, torch.device("cuda", index))


def _watch_pinning(pin_batches: Function) -> Function:
    """A loader's pinning thread works steps ahead. Its batches enter the trace when the job takes them."""

    def pinning(*args: Any, **kwargs: Any) -> Any:
        bindings.load().ignore_thread()
        return pin_batches(*args, **kwargs)

    return pinning


def record_pinned_batch(session: sessions.Session, batch: Any) -> None:
    for tensor in tensors_inside(batch):
        session.hook.new_tensor(bindings.Kind.ENTRY, session.trace.id_of("pinned batch"), tensor._cdata)


def install() -> None:
    replace(_watch_event_query, "query", torch.cuda.Event)
    replace(_watch_stream_query, "query", torch.cuda.Stream)
    replace(_watch_pinning, "_pin_memory_loop", _utils.pin_memory)
    graphs.install()
