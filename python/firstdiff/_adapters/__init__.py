"""What firstdiff knows about each framework, in one file for each.

An adapter says, as far as its framework changes them: where a step ends, which parameters its flat or master tensors
hold, where its gradients are, and how it shards. It answers in the terms of `layout.py`. This file combines the
adapters' answers, so a new framework is a new file and a line in each function here that it bears on.

`masters.py` does by their values what an adapter does for master tensors, for optimizers that have none.
`inductor.py` and `triton.py` are of another kind: they make ops of kernels, and `_record/patches.py` installs them.
"""

from collections.abc import Iterable, Iterator, Sequence
from types import FrameType
from typing import Any

import torch
from torch.nn import Module

from . import checkpoint, ddp, deepspeed, dtensor, fsdp, local_sgd, megatron
from .layout import Master, Span, StepRunner

# The attributes under which wrappers hold a module. The last three are those of activation checkpointing,
# torch.compile and Lightning's Fabric, which need no adapter besides.
_WRAPPED_AS = (*fsdp.WRAPPED_AS, "_checkpoint_wrapped_module", "_orig_mod", "_forward_module")
# These hold it as `module`, which is too common a name to go by.
_WRAPPER_CLASSES = (*ddp.WRAPPER_CLASSES, *deepspeed.WRAPPER_CLASSES, *megatron.WRAPPER_CLASSES)


def children(module: Module) -> list[tuple[str, Module]]:
    items = list(vars(module).get("_modules", {}).items())
    return [(key, child) for key, child in items if isinstance(child, Module)]


def _is_wrapped(parent: Module, key: str) -> bool:
    return key in _WRAPPED_AS or (key == "module" and any(c.__name__ in _WRAPPER_CLASSES for c in type(parent).__mro__))


def child_name(parent: Module, name: str, key: str) -> str:
    return name if _is_wrapped(parent, key) else f"{name}.{key}" if name else key


def walk(module: Module, name: str, seen: set[int]) -> Iterator[tuple[Module, str]]:
    """Names are those of the unwrapped model, so that a run under DDP pairs with one that is not."""
    if id(module) not in seen:
        seen.add(id(module))
        yield module, name
        for key, child in children(module):
            yield from walk(child, child_name(module, name, key), seen)


def class_name(module: Module) -> str:
    """That of the class that the user wrote. A parametrization, too, swaps in a subclass."""
    return fsdp.original_class(type(module)).__name__.removeprefix("Parametrized")


def watch_steps(run_step: StepRunner) -> None:
    """Has `run_step` run each step of the frameworks whose steps are not those of the optimizer."""
    deepspeed.watch_steps(run_step)
    megatron.watch_steps(run_step)


def is_allocating_state(step: FrameType) -> bool:
    """Whether a framework is calling the optimizer's `step` only to allocate its state."""
    return deepspeed.is_configuring or checkpoint.is_allocating_state(step)


def flat_buffers(modules: Iterable[Module]) -> Iterator[tuple[torch.Tensor, list[tuple[Module, str, Span]]]]:
    """The tensors that modules show as parameters, but that hold parts of others: each with its module and key."""
    return fsdp.flat_buffers(modules)


def partition_of(parameter: Any) -> tuple[torch.Tensor, Span] | None:
    """This rank's part of a parameter that is an empty placeholder between its uses."""
    return deepspeed.partition_of(parameter)


def describe_sharding(parameter: Any) -> list[str]:
    """Words of the form `key=value`, which the trace format's page explains. It runs ops."""
    return megatron.describe_sharding(parameter) + dtensor.describe_sharding(parameter)


def describe_groups(modules: Sequence[Module], masters: list[Master]) -> dict[int, str]:
    """By a parameter's id, the words that say across which process group a framework keeps it equal, and how."""
    described = [*fsdp.describe_ignored(modules), *ddp.describe_groups(modules), *megatron.describe_groups(modules)]
    for master in masters:
        if group := getattr(master.gathered_over, "group_name", None):
            described += [(id(parameter), f"zero_group={group}") for parameter, _ in master.spans]
    if averagers := local_sgd.find_averagers():
        word = f"local_sgd_after={min(map(local_sgd.warmup_left, averagers))}"
        trained = {id(each) for module in modules for each in module.parameters(recurse=False) if each.requires_grad}
        described += [(key, word) for key in trained]
    words: dict[int, dict[str, str]] = {}
    for key, text in described:
        words.setdefault(key, {})[text.partition("=")[0]] = text
    return {key: " ".join(own.values()) for key, own in words.items()}


def describe_settings(modules: Sequence[Module], trained: set[int]) -> Iterator[tuple[str, object]]:
    """Of the framework whose wrapper holds the parameters with these ids, for the facts `setting.KEY`."""
    return megatron.describe_settings(modules, trained)


def gradient_for_optimizer(tensor: Any) -> Any:
    """What an optimizer reads as the gradient of a tensor that it holds; None if there is none."""
    decoupled = megatron.gradient_for_optimizer(tensor)
    return tensor.grad if decoupled is None else decoupled


def accumulated_gradient(parameter: Any) -> Any:
    """Where backward leaves the gradient of a model's parameter; None if there is none."""
    main = megatron.accumulated_gradient(parameter)
    return parameter.grad if main is None else main


def is_hidden_shard(parameter: Any) -> bool:
    """Whether this plain tensor is a shard, though `describe_sharding` has no word for that."""
    return fsdp.is_shard(parameter) or ddp.is_shard(parameter)


def has_partial_gradient(parameter: Any) -> bool:
    """Whether a framework says that the ranks' gradients must be summed."""
    return megatron.has_partial_gradient(parameter)
