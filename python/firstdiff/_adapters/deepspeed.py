"""DeepSpeed, read through its objects' attributes and never imported.

ZeRO calls the optimizer once for each group of parameters, on flat master copies, and updates the model only
afterwards. The optimizer's own hooks would count too many steps, and end each before the parameters have changed. So a
step is one call of the engine's `_take_model_step`. The gradients are those of the masters.
"""

import functools
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch

from .._patching import Function, replace, when_imported
from .layout import FrameworkStep, Master, Span, StepRunner
from .masters import whole

WRAPPER_CLASSES = ("DeepSpeedEngine",)
# The engine's methods give the values that are in force, where its config may say "auto" or nothing.
_SETTINGS = {
    "stage": "zero_optimization_stage",
    "overlap_comm": "zero_overlap_comm",
    "contiguous_gradients": "zero_contiguous_gradients",
    "reduce_scatter": "zero_reduce_scatter",
    "reduce_bucket_size": "zero_reduce_bucket_size",
    "offload_optimizer": "zero_use_cpu_optimizer",
    "gradient_accumulation_steps": "gradient_accumulation_steps",
    "train_micro_batch_size_per_gpu": "train_micro_batch_size_per_gpu",
    "gradient_clipping": "gradient_clipping",
    "fp16": "fp16_enabled",
    "bf16": "bfloat16_enabled",
}

# Some of its wrappers step the optimizer on zeros as they are made, to allocate its state. That is no step.
is_configuring = False


def _zero3_span(parameter: Any) -> Span | None:
    """What `ds_tensor` holds of a parameter that ZeRO stage 3 has partitioned. The last ranks' are padded."""
    partition = vars(parameter).get("ds_tensor")
    # The group itself is asked, since the job may have left it by the time that it ends.
    if partition is None or (group := parameter.ds_process_group or torch.distributed.group.WORLD) is None:
        return None
    first = min(partition.ds_numel * group.rank(), parameter.ds_numel)
    return Span(tuple(parameter.ds_shape), first, min(partition.ds_numel, parameter.ds_numel - first))


def partition_of(parameter: Any) -> tuple[torch.Tensor, Span] | None:
    span = _zero3_span(parameter) if "ds_tensor" in parameter.__dict__ else None
    return span and (parameter.ds_tensor, span)


def _joined_partitions(buffer: torch.Tensor, parameters: list[Any]) -> Master:
    """Stage 3 partitions each parameter, and then joins this rank's partitions."""
    spans, start = [], 0
    for parameter in parameters:
        if span := _zero3_span(parameter):
            spans.append((parameter, span._replace(start_in_buffer=start)))
            start += parameter.ds_tensor.ds_numel
    return Master(buffer, spans)


def _partition_of_joined(buffer: torch.Tensor, parameters: list[Any], group: Any = None) -> Master:
    """The other stages join the parameters, and then partition the result.

    The parameters are views of that flat tensor, so their offsets hold whatever order and padding it has.
    """
    rank = 0 if group is None else group.rank()
    start = min((parameter.storage_offset() for parameter in parameters), default=0) + rank * buffer.numel()
    spans = []
    for parameter in parameters:
        offset = parameter.storage_offset() - start
        first, end = (min(max(edge - offset, 0), parameter.numel()) for edge in (0, buffer.numel()))
        spans.append((parameter, Span(tuple(parameter.shape), first, end - first, offset + first)))
    return Master(buffer, spans, group)


def _masters(optimizer: Any) -> list[Master]:
    """Empty for an optimizer that DeepSpeed has not wrapped."""
    attributes = vars(optimizer)
    if "fp32_partitioned_groups_flat" in attributes:
        return list(map(_joined_partitions, attributes["fp32_partitioned_groups_flat"], attributes["fp16_groups"]))
    for buffers, groups in (
        ("single_partition_of_fp32_groups", "bit16_groups"),
        ("fp32_groups_flat_partition", "bf16_groups"),
    ):
        if buffers in attributes:
            process_groups = (group or torch.distributed.group.WORLD for group in attributes["real_dp_process_group"])
            return list(map(_partition_of_joined, attributes[buffers], attributes[groups], process_groups))
    if "fp32_groups_flat" in attributes:
        return list(map(_partition_of_joined, attributes["fp32_groups_flat"], attributes["fp16_groups"]))
    return [
        Master(copy, [(parameter, whole(parameter))])
        for copies, parameters in zip(
            attributes.get("fp32_groups", ()), attributes.get("fp16_groups", ()), strict=False
        )
        for copy, parameter in zip(copies, parameters, strict=True)
    ]


def _settings(engine: Any) -> Iterator[tuple[str, object]]:
    for name, method in _SETTINGS.items():
        if hasattr(type(engine), method):
            yield f"deepspeed.{name}", getattr(engine, method)()


def _watch_stepping(take_step: Function, run_step: StepRunner) -> Function:
    def stepping(engine: Any, /, *args: Any, **kwargs: Any) -> Any:
        step = FrameworkStep(
            optimizers=lambda: [vars(engine.optimizer).get("optimizer", engine.optimizer)],
            masters=lambda: [_masters(engine.optimizer)],
            settings=lambda: _settings(engine),
        )
        return run_step(step, functools.partial(take_step, engine, *args, **kwargs))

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


def watch_steps(run_step: StepRunner) -> None:
    def patch(module: ModuleType) -> None:
        engine = getattr(module, "DeepSpeedEngine", None)
        if hasattr(engine, "_take_model_step"):
            replace(functools.partial(_watch_stepping, run_step=run_step), "_take_model_step", engine)
        if hasattr(engine, "_configure_optimizer"):
            replace(_watch_configuring, "_configure_optimizer", engine)

    when_imported("deepspeed.runtime.engine", patch)
