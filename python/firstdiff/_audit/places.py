"""Where in the program an op is. Taking a place is cheap, and only those that reach the log are spelt out."""

import gc
import linecache
import sys
import weakref
from types import CodeType, FrameType
from typing import NamedTuple

from torch.nn import Module

from .. import _adapters
from .bridge import Record

_DEEPEST = 128
_CONTEXT_LINES = 7
_MODULE_CALL = "_call_impl"


class Place(NamedTuple):
    lines: tuple[tuple[CodeType, int], ...]  # innermost first
    modules: "tuple[weakref.ref[Module], ...]"  # likewise

    @property
    def site(self) -> int:
        return hash(tuple((id(code), line) for code, line in self.lines))


def here() -> Place:
    lines: list[tuple[CodeType, int]] = []
    modules = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and len(lines) < _DEEPEST:
        if not str(frame.f_globals.get("__name__")).startswith("firstdiff."):
            lines.append((frame.f_code, frame.f_lineno or 0))
            if frame.f_code.co_name == _MODULE_CALL and isinstance(module := frame.f_locals.get("self"), Module):
                modules.append(weakref.ref(module))
        frame = frame.f_back
    return Place(tuple(lines), tuple(modules))


def models() -> list[Module]:
    """The modules that no other holds."""
    modules: list[Module] = [each for each in gc.get_objects() if issubclass(type(each), Module)]
    held = {id(child) for module in modules for _, child in _adapters.children(module)}
    return [module for module in modules if id(module) not in held]


def describe_stack(place: Place | None) -> list[Record]:
    stack = []
    for code, line in place.lines if place else ():
        first = max(line - _CONTEXT_LINES, 1)
        source = [text.rstrip() for text in linecache.getlines(code.co_filename)[first - 1 : line + _CONTEXT_LINES]]
        stack.append(
            {"file": code.co_filename, "line": line, "function": code.co_name, "first": first, "source": source}
        )
    return stack


def describe_module(place: Place) -> Record:
    if not place.modules or (module := place.modules[0]()) is None:
        return {}
    outermost = place.modules[-1]()
    holders = models() if outermost is None or outermost is module else [outermost]
    names = (name for model in holders for each, name in _adapters.walk(model, "", set()) if each is module)
    return {"module": next(names, ""), "module_class": _adapters.class_name(module)}
