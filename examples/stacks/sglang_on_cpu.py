"""Import this before SGLang, to run it on a CPU without its compiled kernels.

It imports them whatever the device, and with its `torch_native` attention it calls none. So each is a stand-in that
raises when it is called.
"""

import importlib.abc
import importlib.machinery
import inspect
import os
import sys
import types
from typing import Any
from unittest.mock import MagicMock

ABSENT = ("sgl_kernel", "torchvision", "decord", "torchao")


class StandIn(types.ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return MagicMock(side_effect=NotImplementedError(f"{self.__name__}.{name}"))


def _importer() -> str:
    frame = inspect.currentframe()
    while frame and frame.f_globals["__name__"].startswith(("importlib", "_frozen_importlib", __name__)):
        frame = frame.f_back
    return frame.f_globals["__name__"] if frame else ""


class Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Other libraries must still find these absent."""

    def find_spec(self, fullname: str, path: Any, target: Any = None) -> Any:
        is_wanted = fullname.partition(".")[0] in ABSENT and _importer().startswith("sglang.")
        return importlib.machinery.ModuleSpec(fullname, self, is_package=True) if is_wanted else None

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> types.ModuleType:
        return StandIn(spec.name)

    def exec_module(self, module: types.ModuleType) -> None:
        pass


os.environ["SGLANG_USE_CPU_ENGINE"] = "1"
# Its scheduler would spend a minute compiling two helpers.
os.environ["TORCHDYNAMO_DISABLE"] = "1"
sys.meta_path.append(Finder())
