"""Follows the graphs that Inductor compiles: each generated kernel becomes an op, or failing that the whole graph does.

Compilation is left as it is, and its own ops are not recorded. A graph's generated module is changed just before it
first runs under a recording, so the kernels and Inductor's caches are those of an unrecorded job.
"""

import contextlib
import functools
import inspect
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from . import _generated, _session
from ._hook import encode
from ._imports import when_imported
from ._kernels import Argument, Kernel, Use, run_as_op
from ._patching import Function, hide_from_dynamo, hide_members_from_dynamo, replace

# For each graph that has run: the modules that had been loaded by then, and whether its kernels are followed.
_prepared: dict[str, tuple[int, bool]] = {}


def _watch_kernel(launch: Function, kernel: Kernel, parameters: _generated.Parameters) -> Function:
    def launching(*args: Any, **kwargs: Any) -> Any:
        arguments = ((name, use, value) for (name, use), value in zip(parameters, args, strict=False))
        return run_as_op(kernel, arguments, functools.partial(launch, *args, **kwargs))

    return launching


class _TritonKernel:
    """Stands for an autotuner of Inductor's in one module. Its trial runs are inside the op."""

    def __init__(self, tuner: Any, kernel: Kernel) -> None:
        self._tuner = tuner
        names = list(tuner.triton_meta["signature"])
        self.run = _watch_kernel(tuner.run, kernel, [(name, _generated.use_by_name(name)) for name in names])

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tuner, name)


def _watch_allocation(allocate: Function) -> Function:
    def allocating(*args: Any, **kwargs: Any) -> Any:
        tensor = allocate(*args, **kwargs)
        if session := _session.following:
            session.hook.allocated(session.trace.id_of("inductor::empty_strided"), tensor._cdata)
        return tensor

    return allocating


def _instrument(scope: dict[str, Any], kernels: dict[str, _generated.Definition]) -> None:
    wrappers: dict[str, object] = {
        name: _watch_allocation(scope[name]) for name in scope if name.startswith("empty_strided_")
    }
    for name, (kernel, parameters) in kernels.items():
        original = scope[name]
        wrappers[name] = _watch_kernel(original, kernel, parameters) if parameters else _TritonKernel(original, kernel)
    scope.update(wrappers, _firstdiff_follows=True)


def _prepare(session: _session.Session, graph: Any, modules: list[ModuleType]) -> bool:
    """Returns whether the graph's kernels are followed. Those of a CUDA graph are replayed without Python."""
    is_replayed = graph.cudagraph_info is not None and not graph.disabled_cudagraphs_reason
    kernels = None if is_replayed else _generated.definitions(graph.source_code)
    scopes = [vars(module) for module in modules if vars(module).get("key") == graph.cache_key]
    if kernels is None or not scopes:
        return False
    for scope in scopes:
        if "_firstdiff_follows" in scope:
            continue
        _instrument(scope, kernels)
        for line, frames in _generated.origins(graph.source_code, kernels, graph.cache_linemap or ()):
            for depth, (file, function, user_line) in enumerate(frames):
                session.hook.origin(encode(scope["__file__"]), line, depth, encode(file), encode(function), user_line)
    return True


def _is_followed(session: _session.Session, graph: Any) -> bool:
    """Graphs with equal code share a key, and may each have a module of their own."""
    try:
        modules = sys.modules["torch._inductor.codecache"].PyCodeCache.modules
        latest = id(modules[-1]) if modules else 0
        known = _prepared.get(graph.cache_key)
        if known is None or known[0] != latest:
            known = _prepared[graph.cache_key] = latest, _prepare(session, graph, modules)
        return known[1]
    except (AttributeError, KeyError, TypeError):
        # An Inductor that we do not know.
        return False


def _graph_arguments(graph: Any, inputs: Any) -> Iterator[Argument]:
    mutated = set(graph.mutated_input_idxs)
    yield "inputs", Use.READS, [value for index, value in enumerate(inputs) if index not in mutated]
    yield "mutated", Use.UPDATES, [value for index, value in enumerate(inputs) if index in mutated]


def _watch_graph(run: Function) -> Function:
    def running(graph: Any, inputs: Any) -> Any:
        session = _session.following
        if session is None:
            return run(graph, inputs)
        is_backward = bool(graph.fx_kwargs.get("is_backward"))
        depth = session.hook.enter_graph(not is_backward and not graph.fx_kwargs.get("is_inference"))
        try:
            if _is_followed(session, graph):
                return run(graph, inputs)
            whole = _generated.whole_graph(graph.source_code, is_backward)
            return run_as_op(whole, _graph_arguments(graph, inputs), functools.partial(run, graph, inputs))
        finally:
            session.hook.leave(depth)

    return running


def _watch_compiling(announce: Function) -> Function:
    """Dynamo, and autograd for a backward graph, compile inside this context."""

    @contextlib.contextmanager
    def compiling(*args: Any, **kwargs: Any) -> Iterator[None]:
        session = _session.listening
        with announce(*args, **kwargs), session.trace.muted() if session else contextlib.nullcontext():
            yield

    hide_from_dynamo(inspect.unwrap(compiling))
    return compiling


def _patch_graphs(module: ModuleType) -> None:
    replace(_watch_graph, "__call__", module.CompiledFxGraph)


def _patch_compiler(module: ModuleType) -> None:
    handler = module.CompilationCallbackHandler
    handler.install_callbacks = _watch_compiling(handler.install_callbacks)


def install() -> None:
    hide_members_from_dynamo(sys.modules[__name__])
    when_imported("torch._inductor.output_code", _patch_graphs)
    when_imported("torch._dynamo.callback", _patch_compiler)
