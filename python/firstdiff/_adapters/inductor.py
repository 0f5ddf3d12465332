"""Inductor: each kernel that it generates becomes an op, or failing that the whole graph does.

Compilation is left as it is, and its own ops are not recorded. A graph's generated module is changed just before it
first runs under a recording, so the kernels and Inductor's caches are those of an unrecorded job.

The first half of this file reads that module's source: its kernels, and the user's lines behind its calls. The second
half wraps the kernels.
"""

import bisect
import contextlib
import functools
import inspect
import linecache
import os
import re
import sys
import weakref
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any, NamedTuple

from .._patching import Function, hide_from_dynamo, hide_members_from_dynamo, replace, when_imported
from .._record import sessions
from .._record.bindings import Kind, encode
from .._record.kernels import Argument, Kernel, Use, hash_code, record_tuning, run_as_op

_DEFINITION = re.compile(r"^(\w+) = async_compile\.(\w+)\((?:[^\n]*?'''(.*?)''')?", re.MULTILINE | re.DOTALL)
_CPP_SIGNATURE = re.compile(r'extern "C"\s+(?:\w+\s+)?void\s+\w+\(([^)]*)\)')
_REAL = re.compile(r"(?<![\w.])-?\d+(?:\.\d+(?:e[-+]?\d+)?|e[-+]?\d+)(?![\w.])")
_NUMBER = re.compile(r"-?\b\d[\d.]*(?:e[-+]?\d+)?")
_COMMENT = re.compile(r"^\s*(?:#|//) .*", re.MULTILINE)
_CALL = re.compile(r"\s+(?:\w+ = )?([\w.]+)\(")
_OP_PREFIXES = ("extern_kernels.", "aten.", "torch.ops.", "inductor_ops.")
_FRAME = re.compile(r'^\s*File "(.+)", line (\d+), in (.+)\n(.*)', re.MULTILINE)
_MOST_CONSTANTS = 32

# For each graph that has run: the modules that had been loaded by then, and whether its kernels are followed.
_prepared: dict[str, tuple[int, bool]] = {}
# The graphs whose autotuners' choices each session has recorded.
_tuned: weakref.WeakKeyDictionary[sessions.Session, set[str]] = weakref.WeakKeyDictionary()


Parameters = list[tuple[str, Use]]


class Definition(NamedTuple):
    kernel: Kernel
    parameters: Parameters | None  # None for a Triton kernel, whose autotuner has them


class Frame(NamedTuple):
    file: str
    function: str
    line: int


def use_by_name(name: str) -> Use:
    if name.startswith("in_ptr"):
        return Use.READS
    return Use.FILLS if name.startswith("out_ptr") else Use.UPDATES


def _cpp_parameters(source: str) -> Parameters | None:
    signatures = _CPP_SIGNATURE.findall(source)
    if len(signatures) != 1:
        return None
    declarations = [words for part in signatures[0].split(",") if (words := part.replace("*", " ").split())]
    return [(words[-1], Use.READS if words[0] == "const" else use_by_name(words[-1])) for words in declarations]


def _describe(name: str, body: str, reuses_inputs: bool = False) -> Kernel:
    constants = tuple(dict.fromkeys(map(float, _REAL.findall(body))))[:_MOST_CONSTANTS]
    return Kernel(f"inductor::{name}", hash_code(body), constants, hash_code(_NUMBER.sub("", body)), reuses_inputs)


@functools.lru_cache(maxsize=1024)
def whole_graph(source: str, is_backward: bool) -> Kernel:
    """Comments are left out of the hash: they hold paths, and a count of the graphs compiled earlier."""
    return _describe("backward_graph" if is_backward else "graph", _COMMENT.sub("", source), is_backward)


def _kernel(name: str, source: str) -> Kernel:
    """Leaves out what differs between equal kernels: the number in the name, and what precedes Triton's `def`."""
    body = source.rpartition("@triton.jit")[2].replace(name, "")
    return _describe(re.sub(r"_\d+$", "", name), body)


def definitions(source: str) -> dict[str, Definition] | None:
    """The module's kernels by name, or None if it has one of a kind that we cannot follow."""
    if "CppWrapperCodeCache" in source or "def call(" not in source:
        return None
    found = {}
    for name, kind, body in _DEFINITION.findall(source):
        parameters = _cpp_parameters(body) if kind == "cpp_pybinding" else None
        if parameters is None and kind != "triton":
            return None
        found[name] = Definition(_kernel(name, body), parameters)
    return found


def _locate(file: str, line: int, text: str) -> int:
    """The line that has this text today, or 0. Inductor's cache keeps stacks from whichever edit first compiled."""
    if linecache.getline(file, line).strip() == text:
        return line
    same = [number for number, other in enumerate(linecache.getlines(file), 1) if other.strip() == text]
    return same[0] if len(same) == 1 else 0


def _frame(file: str, function: str, line: int, text: str, loaded: set[object]) -> Frame:
    """The cache may also have been filled by a copy of the program in another folder."""
    name = os.path.basename(file)
    files = (
        [file] if file in loaded else [each for each in loaded if type(each) is str and each.endswith(os.sep + name)]
    )
    found = [Frame(each, function, at) for each in files if (at := _locate(each, line, text))]
    return found[0] if len(found) == 1 else Frame(file, function, 0)


def _frames(stack_trace: str, loaded: set[object]) -> list[Frame]:
    """Outermost first. Empty if any frame cannot be found in the source that this program has loaded."""
    frames = [
        _frame(file, function, int(line), text.strip(), loaded)
        for file, line, function, text in _FRAME.findall(stack_trace)
        if "/firstdiff/_" not in file
    ]
    return frames if all(frame.line for frame in frames) else []


def _calls(source: str, kernels: dict[str, Definition]) -> list[tuple[int, bool]]:
    """The lines that compute, and whether each calls a generated kernel."""
    called = ((number, _CALL.match(text)) for number, text in enumerate(source.split("\n"), 1))
    names = ((number, match[1].removesuffix(".run")) for number, match in called if match)
    return [(number, name in kernels) for number, name in names if name in kernels or name.startswith(_OP_PREFIXES)]


def origins(
    source: str, kernels: dict[str, Definition], line_map: Sequence[tuple[int, str | None]]
) -> Iterator[tuple[int, list[Frame]]]:
    """For each line that computes, the stack of the op that it was made from. A fused kernel has its first op's."""
    loaded: set[object] = {
        vars(module).get("__file__") for module in list(sys.modules.values()) if type(module) is type(sys)
    }
    starts = [start for start, _ in line_map]
    previous = 0
    for line, is_kernel in _calls(source, kernels):
        end = bisect.bisect_right(starts, line)
        # A C++ kernel is called only once the op after it is known, so that op's entry precedes the kernel's line.
        stacks = [stack for _, stack in line_map[previous:end] if stack] if is_kernel else [line_map[end - 1][1]][:end]
        previous = end
        if stacks and stacks[0]:
            yield line, _frames(stacks[0], loaded)


def _watch_kernel(launch: Function, kernel: Kernel, parameters: Parameters) -> Function:
    def launching(*args: Any, **kwargs: Any) -> Any:
        arguments = ((name, use, value) for (name, use), value in zip(parameters, args, strict=False))
        return run_as_op(kernel, arguments, functools.partial(launch, *args, **kwargs))

    return launching


class _TritonKernel:
    """Stands for an autotuner of Inductor's in one module. Its trial runs are inside the op."""

    def __init__(self, tuner: Any, kernel: Kernel) -> None:
        self._tuner = tuner
        names = list(tuner.triton_meta["signature"])
        self.run = _watch_kernel(tuner.run, kernel, [(name, use_by_name(name)) for name in names])

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tuner, name)


def _watch_allocation(allocate: Function) -> Function:
    def allocating(*args: Any, **kwargs: Any) -> Any:
        tensor = allocate(*args, **kwargs)
        if session := sessions.recording_ops:
            session.hook.new_tensor(Kind.ALLOCATE, session.trace.id_of("inductor::empty_strided"), tensor._cdata)
        return tensor

    return allocating


def _instrument(scope: dict[str, Any], kernels: dict[str, Definition]) -> None:
    wrappers: dict[str, object] = {
        name: _watch_allocation(scope[name]) for name in scope if name.startswith("empty_strided_")
    }
    for name, (kernel, parameters) in kernels.items():
        original = scope[name]
        wrappers[name] = _watch_kernel(original, kernel, parameters) if parameters else _TritonKernel(original, kernel)
    scope.update(wrappers, _firstdiff_follows=True)


def _prepare(session: sessions.Session, graph: Any, modules: list[ModuleType]) -> bool:
    """Returns whether the graph's kernels are followed. Those of a CUDA graph are replayed without Python."""
    is_replayed = graph.cudagraph_info is not None and not graph.disabled_cudagraphs_reason
    kernels = None if is_replayed else definitions(graph.source_code)
    scopes = [vars(module) for module in modules if vars(module).get("key") == graph.cache_key]
    if kernels is None or not scopes:
        return False
    for scope in scopes:
        if "_firstdiff_follows" in scope:
            continue
        _instrument(scope, kernels)
        for line, frames in origins(graph.source_code, kernels, graph.cache_linemap or ()):
            for depth, (file, function, user_line) in enumerate(frames):
                session.hook.origin(encode(scope["__file__"]), line, depth, encode(file), encode(function), user_line)
    return True


def _is_followed(session: sessions.Session, graph: Any) -> bool:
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


def _record_tuning(session: sessions.Session, graph: Any, whole: Kernel | None) -> None:
    """After a graph's first run. An autotuner chooses by timing, and a reduction's order depends on its choice."""
    _tuned[session].add(graph.cache_key)
    sources = {name: body for name, kind, body in _DEFINITION.findall(graph.source_code) if kind == "triton"}
    for module in sys.modules["torch._inductor.codecache"].PyCodeCache.modules if sources else ():
        for name, source in sources.items() if vars(module).get("key") == graph.cache_key else ():
            launchers: Sequence[object] = getattr(vars(module).get(name), "launchers", [])
            if len(launchers) == 1:
                kernel = _kernel(name, source)
                record_tuning(session.trace, whole or kernel, kernel.code, getattr(launchers[0], "config", None))


def _watch_graph(run: Function) -> Function:
    def running(graph: Any, inputs: Any) -> Any:
        session = sessions.recording_ops
        if session is None:
            return run(graph, inputs)
        is_backward = bool(graph.fx_kwargs.get("is_backward"))
        depth = session.hook.enter_graph(not is_backward and not graph.fx_kwargs.get("is_inference"))
        try:
            whole = None if _is_followed(session, graph) else whole_graph(graph.source_code, is_backward)
            if whole is None:
                outputs = run(graph, inputs)
            else:
                outputs = run_as_op(whole, _graph_arguments(graph, inputs), functools.partial(run, graph, inputs))
            if graph.cache_key not in _tuned.setdefault(session, set()):
                session.safely(_record_tuning, session, graph, whole)
            return outputs
        finally:
            session.hook.leave(depth)

    return running


def _watch_compiling(announce: Function) -> Function:
    """Dynamo, and autograd for a backward graph, compile inside this context."""

    @contextlib.contextmanager
    def compiling(*args: Any, **kwargs: Any) -> Iterator[None]:
        session = sessions.recording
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
