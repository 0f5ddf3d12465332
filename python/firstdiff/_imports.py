"""Patches a library when the job imports it, since importing it ourselves would cost every job seconds."""

import functools
import importlib.machinery
import sys
from collections.abc import Callable, Sequence
from types import ModuleType

from ._problems import warn

Patch = Callable[[ModuleType], None]


def apply_patch(patch: Patch, module: ModuleType) -> None:
    """A version that we do not know must still import."""
    try:
        patch(module)
    except Exception as error:
        warn(f"part of the work of {module.__name__} is not recorded: {type(error).__name__}: {error}")


class _Finder:
    def __init__(self) -> None:
        self.patches: dict[str, Patch] = {}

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
                apply_patch(self.patches[name], module)

            spec.loader.exec_module = execute_and_patch  # type: ignore[method-assign]
        return spec


@functools.cache
def _finder() -> _Finder:
    finder = _Finder()
    sys.meta_path.insert(0, finder)
    return finder


def when_imported(name: str, patch: Patch) -> None:
    """At once, if the module has been imported."""
    if (module := sys.modules.get(name)) is not None:
        apply_patch(patch, module)
    else:
        _finder().patches[name] = patch
