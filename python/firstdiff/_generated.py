"""Reads the Python module that Inductor generates for a graph: its kernels, and the user's lines behind its calls."""

import bisect
import functools
import linecache
import re
import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ._kernels import Kernel, Use, hash_code

_DEFINITION = re.compile(r"^(\w+) = async_compile\.(\w+)\((?:[^\n]*?'''(.*?)''')?", re.MULTILINE | re.DOTALL)
_CPP_SIGNATURE = re.compile(r'extern "C"\s+(?:\w+\s+)?void\s+\w+\(([^)]*)\)')
_REAL = re.compile(r"(?<![\w.])-?\d+(?:\.\d+(?:e[-+]?\d+)?|e[-+]?\d+)(?![\w.])")
_NUMBER = re.compile(r"-?\b\d[\d.]*(?:e[-+]?\d+)?")
_COMMENT = re.compile(r"^\s*(?:#|//) .*", re.MULTILINE)
_CALL = re.compile(r"\s+(?:\w+ = )?([\w.]+)\(")
_OP_PREFIXES = ("extern_kernels.", "aten.", "torch.ops.", "inductor_ops.")
_FRAME = re.compile(r'^\s*File "(.+)", line (\d+), in (.+)\n(.*)', re.MULTILINE)
_MOST_CONSTANTS = 32

Parameters = list[tuple[str, Use]]


class Definition(NamedTuple):
    kernel: Kernel
    parameters: Parameters | None  # a Triton kernel says its own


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
    """Its comments hold paths, and a count of the graphs before it."""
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
    """Inductor's cache keeps the stacks of the version of the code that first made the graph. 0 if it is gone."""
    if linecache.getline(file, line).strip() == text:
        return line
    same = [number for number, other in enumerate(linecache.getlines(file), 1) if other.strip() == text]
    return same[0] if len(same) == 1 else 0


def _frames(stack_trace: str, loaded: set[object]) -> list[Frame]:
    """Outermost first. Nothing, unless all of it is code of this program as it is now."""
    frames = [
        Frame(file, function, _locate(file, int(line), text.strip()) if file in loaded else 0)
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
