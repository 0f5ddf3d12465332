"""Tools for patching PyTorch and other libraries inside a job.

`replace` wraps a function so that it keeps its name, and so that Dynamo does not compile the wrapper. `when_imported`
puts a patch off until the job imports the library, since importing it ourselves would cost every job seconds.
"""

import functools
import importlib.machinery
import sys
from collections.abc import Callable, Sequence
from types import FunctionType, ModuleType
from typing import Any, TypeVar

import torch

from ._library import warn

Function = Callable[..., Any]
Patch = Callable[[ModuleType], None]
_Hidden = TypeVar("_Hidden", bound=Function)


def hide_from_dynamo(function: _Hidden, with_callees: bool = True) -> _Hidden:
    """Between graph breaks Dynamo compiles each frame that starts, and would compile ours."""
    frames: Any = torch._C._dynamo.eval_frame
    skip, default = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip if with_callees else default))
    return function


def hide_members_from_dynamo(module: ModuleType) -> None:
    """All its functions and methods, since the wrappers call them where Dynamo may be watching."""
    members = [member for member in vars(module).values() if getattr(member, "__module__", "") == module.__name__]
    methods = [method for kind in members if isinstance(kind, type) for method in vars(kind).values()]
    for function in members + methods:
        if isinstance(function := getattr(function, "__wrapped__", function), FunctionType):
            hide_from_dynamo(function)


def replace(wrap: Callable[[Function], Function], name: str, *holders: object) -> None:
    """Wraps the first holder's attribute, and gives each holder the wrapper."""
    original = getattr(holders[0], name)
    wrapper = wrap(original)
    # pybind11 tells a call to a base class from a virtual call by the name of the running frame.
    wrapper.__code__ = wrapper.__code__.replace(co_name=name)
    functools.update_wrapper(hide_from_dynamo(wrapper, with_callees=False), original)
    for holder in holders:
        setattr(holder, name, wrapper)


def apply_patch(patch: Patch, module: ModuleType) -> None:
    """A patch that fails, on a version that we do not know, must not fail the import."""
    try:
        patch(module)
    except Exception as error:
        warn(f"part of the work of {module.__name__} is not recorded: {type(error).__name__}: {error}")


class _Finder:
    def __init__(self) -> None:
        self.patches: dict[str, list[Patch]] = {}

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name not in self.patches:
            return None
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None and isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            execute = spec.loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                execute(module)
                for patch in self.patches[name]:
                    apply_patch(patch, module)

            spec.loader.exec_module = execute_and_patch  # type: ignore[method-assign]
        return spec


@functools.cache
def _finder() -> _Finder:
    finder = _Finder()
    sys.meta_path.insert(0, finder)
    return finder


def when_imported(name: str, patch: Patch) -> None:
    """Patches the module when the job imports it, or at once if it already has."""
    if (module := sys.modules.get(name)) is not None:
        apply_patch(patch, module)
    else:
        _finder().patches.setdefault(name, []).append(patch)
