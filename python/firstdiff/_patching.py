"""Wraps PyTorch's functions so that they keep their names, and Dynamo keeps out of ours."""

import functools
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any, TypeVar

import torch

Function = Callable[..., Any]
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
