"""Local SGD, as in PostLocalSGDOptimizer: after a warm-up each rank steps alone, but for periodic averaging."""

import functools
import gc
import sys
import weakref
from typing import Any

from .._patching import Function, replace

PACKAGE = "torch.distributed.algorithms.model_averaging"


@functools.cache
def _instances(base: type) -> weakref.WeakSet[Any]:
    """The heap is searched once, and later ones are seen as they are made."""
    instances = weakref.WeakSet(each for each in gc.get_objects() if issubclass(type(each), base))

    def watch_making(make: Function) -> Function:
        def making(averager: Any, *args: Any, **kwargs: Any) -> None:
            make(averager, *args, **kwargs)
            instances.add(averager)

        return making

    replace(watch_making, "__init__", base)
    return instances


def find_averagers() -> list[Any]:
    """A job may call one by hand, so no optimizer need hold it."""
    base = getattr(sys.modules.get(f"{PACKAGE}.averagers"), "ModelAverager", None)
    return list(_instances(base)) if base else []


def warmup_left(averager: Any) -> int:
    """How many more steps, with the one under way, keep the replicas equal."""
    return max(0, int(getattr(averager, "warmup_steps", 0)) - int(averager.step))
