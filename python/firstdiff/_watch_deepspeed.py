"""Makes a step of DeepSpeed's engine one step.

ZeRO calls the optimizer once for each group of parameters, on flat copies, and updates the model only afterwards. So
the optimizer's own hooks would count too many steps, and end each before the parameters have changed.
"""

import importlib.machinery
import importlib.util
import sys
from types import ModuleType
from typing import Any

from . import _facts, _session
from ._flat import deepspeed_masters
from ._hook import Phase
from ._patching import Function, replace

_ENGINE = "deepspeed.runtime.engine"

# Some of its wrappers step the optimizer on zeros as they are made, to allocate its state. That is no step.
is_configuring = False


def _begin(session: _session.Session, engine: Any) -> None:
    _facts.note_deepspeed(session.trace, engine)
    session.models.before_wrapped_step(_inner_optimizer(engine), deepspeed_masters(engine.optimizer))


def _inner_optimizer(engine: Any) -> Any:
    return vars(engine.optimizer).get("optimizer", engine.optimizer)


def _watch_stepping(step: Function) -> Function:
    def stepping(engine: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (session := _session.current) is None:
            return step(engine, *args, **kwargs)
        session.has_optimizer = True
        depth = session.hook.enter(Phase.OPTIMIZER, 0)
        session.models.masters = []
        try:
            if _session.listening:
                session.safely(_begin, session, engine)
            result = step(engine, *args, **kwargs)
            if _session.current is session:
                session.safely(lambda: session.end_step(_inner_optimizer(engine)))
            return result
        finally:
            session.models.masters = None
            session.hook.leave(depth)

    return stepping


def _watch_configuring(configure: Function) -> Function:
    def configuring(*args: Any, **kwargs: Any) -> Any:
        global is_configuring
        is_configuring = True
        try:
            return configure(*args, **kwargs)
        finally:
            is_configuring = False

    return configuring


def _patch(module: ModuleType) -> None:
    engine = getattr(module, "DeepSpeedEngine", None)
    for watch, name in ((_watch_stepping, "_take_model_step"), (_watch_configuring, "_configure_optimizer")):
        if hasattr(engine, name):
            replace(watch, name, engine)


class _EngineFinder:
    """A job may import DeepSpeed at any time, as Transformers does once training starts."""

    def __init__(self) -> None:
        self._is_searching = False

    def find_spec(self, name: str, _path: object, _target: object = None) -> importlib.machinery.ModuleSpec | None:
        if name != _ENGINE or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec is not None and isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            execute = spec.loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                execute(module)
                _patch(module)

            spec.loader.exec_module = execute_and_patch  # type: ignore[method-assign]
        return spec


def install() -> None:
    if _ENGINE in sys.modules:
        _patch(sys.modules[_ENGINE])
    else:
        sys.meta_path.insert(0, _EngineFinder())
