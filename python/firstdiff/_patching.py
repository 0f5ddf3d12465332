"""Wraps PyTorch's functions so that they keep their names, and Dynamo keeps out of ours."""

import functools
from collections.abc import Callable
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


def replace(wrap: Callable[[Function], Function], name: str, *holders: object) -> None:
    """Wraps the first holder's attribute, and gives each holder the wrapper."""
    original = getattr(holders[0], name)
    wrapper = functools.wraps(original)(hide_from_dynamo(wrap(original), with_callees=False))
    for holder in holders:
        setattr(holder, name, wrapper)
