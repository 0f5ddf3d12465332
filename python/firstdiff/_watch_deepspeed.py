"""Makes a step of DeepSpeed's engine one step.

ZeRO calls the optimizer once for each group of parameters, on flat copies, and updates the model only afterwards. So
the optimizer's own hooks would count too many steps, and end each before the parameters have changed.
"""

from types import ModuleType
from typing import Any

from . import _facts, _session
from ._flat import deepspeed_masters
from ._hook import Phase
from ._imports import when_imported
from ._patching import Function, replace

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


def install() -> None:
    when_imported("deepspeed.runtime.engine", _patch)
