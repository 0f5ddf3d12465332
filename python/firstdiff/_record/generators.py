"""Records where a job seeds or restores a default generator, so that a `random` finding can name that line."""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from .._patching import Function, replace
from . import sessions

_CPU = -1


def _watch_reseeding(reseed: Function, name: str) -> Function:
    def reseeding(*args: Any, **kwargs: Any) -> Any:
        result = reseed(*args, **kwargs)
        if not is_dynamo_compiling() and (session := sessions.recording_ops):
            session.hook.reseeded(session.trace.id_of(f"torch.{name}"), _CPU, 0)
        return result

    return reseeding


def _gpu_states() -> list[tuple[int, int]]:
    """Nothing during a capture, in which a generator refuses to tell."""
    generators: Any = torch.cuda.default_generators
    with contextlib.suppress(RuntimeError):
        return [(generator.initial_seed(), generator.get_offset()) for generator in generators]
    return []


def _run_and_compare(session: sessions.Session, name: str, stack: int, work: Callable[[], Any]) -> None:
    before = _gpu_states()
    work()
    for gpu, (old, new) in enumerate(zip(before, _gpu_states(), strict=False)):
        if old != new and session is sessions.recording_ops:
            session.hook.reseeded(session.trace.id_of(name), gpu, stack)


def _watch_deferring(defer: Function) -> Function:
    """Whatever sets a GPU's generator, in PyTorch or in Megatron's and Transformer Engine's trackers, goes through
    `_lazy_call`. That waits for CUDA to start, so the stack is taken now and the state then."""

    def deferring(callable: Callable[[], Any], **kwargs: Any) -> Any:
        if is_dynamo_compiling() or (session := sessions.recording_ops) is None:
            return defer(callable, **kwargs)
        caller = sys._getframe(1)
        name = f"{caller.f_globals.get('__name__', '').removesuffix('.random')}.{caller.f_code.co_name}"
        return defer(functools.partial(_run_and_compare, session, name, session.hook.stack(), callable), **kwargs)

    return deferring


def install() -> None:
    for name in ("seed", "set_rng_state"):
        replace(functools.partial(_watch_reseeding, name=name), name, torch.random, torch)
    # Dynamo and TorchScript know manual_seed by its identity, so it stays where its body can be wrapped instead.
    seeding = functools.partial(_watch_reseeding, name="manual_seed")
    if hasattr(torch.random, "_manual_seed_impl"):
        replace(seeding, "_manual_seed_impl", torch.random)
    else:
        replace(seeding, "manual_seed", torch.random, torch)
    if torch.version.cuda:
        # Those that are loaded have imported it by name.
        defer = torch.cuda._lazy_call
        modules = [module for module in list(sys.modules.values()) if type(module) is type(sys)]
        importers = [module for module in modules if vars(module).get("_lazy_call") is defer]
        replace(_watch_deferring, "_lazy_call", torch.cuda, *importers)
