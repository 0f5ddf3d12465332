"""Python runs this at start-up in every process of a job that firstdiff starts, since its folder is on PYTHONPATH.

It waits for torch to be imported, and then starts firstdiff. That Python need not have firstdiff installed, so the
package is loaded by its path. The job may also start tools on an old Python, so this file keeps to the syntax of 3.6.
"""

import importlib.machinery
import importlib.util
import os
import sys
from types import ModuleType

_FOLDER = os.path.dirname(os.path.abspath(__file__))
_OLDEST_PYTHON = (3, 10)
# The variable that asks for it, the module that starts it, and what the job is without it.
_SERVICES = (
    ("FIRSTDIFF_RUN", "_record.api", "unrecorded"),
    ("FIRSTDIFF_GUARD", "_guard.api", "unguarded"),
    ("FIRSTDIFF_AUDIT", "_audit.api", "unaudited"),
)


class _PackageFinder:
    """The job's own `import firstdiff` must get the copy that records it."""

    def find_spec(self, name: str, _path: object, _target: object = None) -> "importlib.machinery.ModuleSpec | None":
        if name != "firstdiff":
            return None
        return importlib.util.spec_from_file_location(name, os.path.join(os.path.dirname(_FOLDER), "__init__.py"))


class _TorchWatcher:
    def __init__(self) -> None:
        self._is_searching = False

    def find_spec(self, name: str, _path: object, _target: object = None) -> "importlib.machinery.ModuleSpec | None":
        if name != "torch" or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec is not None and isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            loader = spec.loader
            execute = loader.exec_module

            def execute_and_start(module: ModuleType) -> None:
                execute(module)
                self._start_services()

            loader.exec_module = execute_and_start  # type: ignore[method-assign]
        return spec

    def _start_services(self) -> None:
        if self not in sys.meta_path:
            return
        sys.meta_path.remove(self)
        for variable, module, state in _SERVICES:
            if not os.environ.get(variable):
                continue
            try:
                if sys.version_info < _OLDEST_PYTHON:
                    raise RuntimeError("firstdiff needs Python 3.10 or later")
                importlib.import_module(f"firstdiff.{module}").start_from_environment()
            except Exception as error:
                print(f"firstdiff: warning: the job runs {state}: {error}", file=sys.stderr)


def _run_hidden_sitecustomize() -> None:
    others = [folder for folder in sys.path if os.path.abspath(folder) != _FOLDER]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec is not None and spec.loader is not None:
        sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["sitecustomize"])


if any(os.environ.get(variable) for variable, _, _ in _SERVICES):
    sys.meta_path[:0] = [_TorchWatcher(), _PackageFinder()]
    # A .pth file may have imported it already.
    if "torch" in sys.modules:
        sys.meta_path[0]._start_services()  # type: ignore[attr-defined]
_run_hidden_sitecustomize()
