"""Megatron-Core, read through its objects' attributes and never imported.

It shards plain tensors itself, and says how in attributes of each parameter. Its optimizers give PyTorch's float32
copies of the parameters or, in the distributed optimizer, of this rank's slice of each. A chained optimizer holds
several of those. So a step is the outermost call of one's `step`, which also copies the masters back.
"""

import functools
import threading
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import Any

import torch
from torch.nn import Module

from .._patching import Function, replace, when_imported
from .layout import FrameworkStep, Master, Span, StepRunner
from .masters import held_by, whole

WRAPPER_CLASSES = ("Float16Module", "_BaseDataParallel")
_ATTRIBUTES = ("tensor_model_parallel", "sequence_parallel", "partition_dim", "allreduce", "shared")
_OPTIMIZER_SETTINGS = ("optimizer", "bf16", "fp16", "clip_grad", "use_precision_aware_optimizer")
_WRAPPER_SETTINGS = (
    *("use_distributed_optimizer", "overlap_grad_reduce", "overlap_param_gather"),
    *("grad_reduce_in_fp32", "average_in_collective", "bucket_size"),
)
_MODEL_SETTINGS = (
    *("tensor_model_parallel_size", "pipeline_model_parallel_size", "expert_model_parallel_size"),
    *("context_parallel_size", "sequence_parallel", "recompute_granularity", "deterministic_mode"),
)


class _Progress(threading.local):
    is_stepping = False


_progress = _Progress()


def describe_sharding(parameter: Any) -> list[str]:
    marks = vars(parameter)
    return [f"{name}={int(marks[name])}" for name in _ATTRIBUTES if isinstance(marks.get(name), int)]


def has_partial_gradient(parameter: Any) -> bool:
    """Under sequence parallelism each rank computes the gradient of its own tokens."""
    return bool(vars(parameter).get("sequence_parallel"))


def _wrappers(modules: Iterable[Module]) -> list[Module]:
    """Its DistributedDataParallel, which is not PyTorch's. One that is still being built has no buckets."""
    return [module for module in modules if {"ddp_config", "expert_parallel_bucket_groups"} <= vars(module).keys()]


def describe_groups(modules: Iterable[Module]) -> Iterator[tuple[int, str]]:
    """The id of each parameter in a wrapper, with its words of the `sharding` fact."""
    for wrapper in _wrappers(modules):
        attributes = vars(wrapper)
        for parameter in wrapper.parameters():
            is_dense = vars(parameter).get("allreduce", True)
            groups = {
                "data_parallel_group": attributes.get("dp_cp_group" if is_dense else "expt_dp_group"),
                "tensor_parallel_group": attributes.get("tp_group") if is_dense else None,
            }
            names = {key: getattr(group, "group_name", None) for key, group in groups.items()}
            if words := " ".join(f"{key}={name}" for key, name in names.items() if name):
                yield id(parameter), words


def gradient_for_optimizer(tensor: Any) -> Any:
    """The precision-aware optimizer reads this in place of `grad`, which must have the parameter's dtype."""
    return vars(tensor).get("decoupled_grad")


def accumulated_gradient(parameter: Any) -> Any:
    """Backward adds to this, and leaves `grad` empty."""
    return vars(parameter).get("main_grad")


def _leaves(optimizer: Any) -> Iterator[Any]:
    """A rank with nothing to train has a stub, which holds no optimizer."""
    if "chained_optimizers" in vars(optimizer):
        for member in optimizer.chained_optimizers:
            yield from _leaves(member)
    elif vars(optimizer).get("optimizer") is not None:
        yield optimizer


def inner_optimizers(optimizer: Any) -> list[Any]:
    """Empty unless it is chained."""
    return [leaf.optimizer for leaf in _leaves(optimizer)] if hasattr(optimizer, "chained_optimizers") else []


def _pairs(optimizer: Any, model_groups: str, master_groups: str) -> Iterator[tuple[Any, Any]]:
    attributes = vars(optimizer)
    for parameters, masters in zip(attributes.get(model_groups, ()), attributes.get(master_groups, ()), strict=True):
        yield from zip(parameters, masters, strict=True)


def _slices(optimizer: Any) -> list[Master]:
    """With `overlap_param_gather` the other ranks' slices arrive only in the next forward pass."""
    group, is_late = optimizer.data_parallel_group, bool(optimizer.ddp_config.overlap_param_gather)
    held = set(map(id, held_by(optimizer.optimizer)))
    masters = []
    for model_groups, master_groups, is_copy in (
        ("model_float16_groups", "shard_fp32_from_float16_groups", True),
        ("model_float16_groups", "shard_float16_groups", False),
        ("model_fp32_groups", "shard_fp32_groups", False),
    ):
        for parameter, master in _pairs(optimizer, model_groups, master_groups):
            if id(master) in held:
                part = optimizer._get_model_param_range_map(parameter)["param"]
                span = Span(tuple(parameter.shape), part.start, part.size)
                masters.append(Master(master, [(parameter, span)], group, is_copy, is_gathered_late=is_late))
    own = {id(master.spans[0][0]) for master in masters}
    others = [each for buffer in optimizer.buffers for each in buffer.params if id(each) not in own]
    spans = [(parameter, Span(tuple(parameter.shape), 0, 0)) for parameter in others]
    return [*masters, Master(torch.empty(0, device="cpu"), spans, group, False, is_gathered_late=is_late)]


def _masters(optimizer: Any) -> list[Master]:
    if "model_param_gbuf_map" in vars(optimizer):
        return _slices(optimizer)
    pairs = _pairs(optimizer, "float16_groups", "fp32_from_float16_groups")
    return [Master(master, [(parameter, whole(parameter))]) for parameter, master in pairs]


def _settings(config: Any, names: Iterable[str]) -> Iterator[tuple[str, object]]:
    return ((f"megatron.{name}", getattr(config, name)) for name in names if hasattr(config, name))


def describe_settings(modules: Iterable[Module], trained: set[int]) -> Iterator[tuple[str, object]]:
    """A reference model may have a wrapper too, with other settings."""
    for wrapper in [each for each in _wrappers(modules) if not trained.isdisjoint(map(id, each.parameters()))][:1]:
        yield from _settings(wrapper.ddp_config, _WRAPPER_SETTINGS)
        yield from _settings(vars(wrapper).get("config"), _MODEL_SETTINGS)


def _watch_stepping(take_step: Function, run_step: StepRunner) -> Function:
    def stepping(optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if _progress.is_stepping:
            return take_step(optimizer, *args, **kwargs)
        step = FrameworkStep(
            optimizers=lambda: [leaf.optimizer for leaf in _leaves(optimizer)],
            masters=lambda: [_masters(leaf) for leaf in _leaves(optimizer)],
            settings=lambda: _settings(vars(optimizer).get("config"), _OPTIMIZER_SETTINGS),
        )
        _progress.is_stepping = True
        try:
            return run_step(step, functools.partial(take_step, optimizer, *args, **kwargs))
        finally:
            _progress.is_stepping = False

    return stepping


def watch_steps(run_step: StepRunner) -> None:
    def patch_class(kind: type) -> None:
        if "step" in vars(kind):
            replace(functools.partial(_watch_stepping, run_step=run_step), "step", kind)

    def patch(module: ModuleType) -> None:
        """Subclasses in other files, and in the job, have steps of their own."""
        base: Any = module.MegatronOptimizer
        pending, seen = base.__subclasses__(), set()
        while pending:
            if (kind := pending.pop()) not in seen:
                seen.add(kind)
                patch_class(kind)
                pending += kind.__subclasses__()
        base.__init_subclass__ = classmethod(patch_class)

    when_imported("megatron.core.optimizer.optimizer", patch)
