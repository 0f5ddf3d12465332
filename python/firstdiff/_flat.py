"""Finds a model's own parameters in the flat buffers that FSDP1 and DeepSpeed's ZeRO keep them in.

Both are read through their objects' attributes, and neither is imported.
"""

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from ._shards import Cut, Place


class Span(NamedTuple):
    """A run of a parameter's elements, in row-major order, that lies in a buffer."""

    shape: tuple[int, ...]
    first: int
    length: int
    start_in_buffer: int = 0


class Master(NamedTuple):
    """What the optimizer is given in place of the parameters, often in a longer dtype."""

    buffer: torch.Tensor
    spans: list[tuple[torch.Tensor, Span]]
    # The process group over which the whole parameters are gathered after each step, if they are.
    gathered_over: Any = None


def cut(buffer: torch.Tensor, span: Span) -> Cut | None:
    """A view in the parameter's own shape where the span is whole rows, and else a flat one. It runs ops.

    None if the buffer is not in memory, as when it is swapped out.
    """
    if not buffer.is_contiguous() or buffer.numel() < span.start_in_buffer + span.length:
        return None
    values = buffer.detach().view(-1).narrow(0, span.start_in_buffer, span.length)
    total, row = math.prod(span.shape), math.prod(span.shape[1:])
    if span.length == total:
        return Cut(values.view(span.shape), None)
    if span.first % row or span.length % row:
        return Cut(values, Place((total,), (span.first,), False))
    offset = (span.first // row, *[0] * (len(span.shape) - 1))
    return Cut(values.view(-1, *span.shape[1:]), Place(span.shape, offset, False))


def fsdp_buffers(modules: Iterable[Module]) -> Iterator[tuple[torch.Tensor, list[tuple[Module, str, Span]]]]:
    """Each tensor that FSDP1 shows as a parameter, with the module and the key of each that this rank has of it."""
    for wrapper in modules:
        flat = getattr(vars(wrapper).get("_handle"), "flat_param", None)
        if flat is None or not hasattr(flat, "_shard_param_infos"):
            continue
        spans = []
        for index, (where, shard) in enumerate(zip(flat._param_infos, flat._shard_param_infos, strict=True)):
            own = []
            if shard.in_shard:
                span = Span(tuple(flat._shapes[index]), shard.intra_param_start_idx, shard.numel_in_shard)
                own = [(where.module, where.param_name, span)]
                spans.append((where.module, where.param_name, span._replace(start_in_buffer=shard.offset_in_shard)))
            # With use_orig_params each is a view of its own span, except while it is gathered.
            if flat._params is not None and flat._params[index].numel() == (shard.numel_in_shard or 0):
                yield flat._params[index], own
        if flat._params is None and flat.shape == flat._sharded_size:
            yield flat, spans


def zero3_span(parameter: Any) -> Span | None:
    """What `ds_tensor` holds of a parameter that ZeRO stage 3 has partitioned. The last ranks' are padded."""
    partition = vars(parameter).get("ds_tensor")
    # The group itself is asked, since the job may have left it by the time that it ends.
    if partition is None or (group := parameter.ds_process_group or torch.distributed.group.WORLD) is None:
        return None
    first = min(partition.ds_numel * group.rank(), parameter.ds_numel)
    return Span(tuple(parameter.ds_shape), first, min(partition.ds_numel, parameter.ds_numel - first))


def _joined_partitions(buffer: torch.Tensor, parameters: list[Any]) -> Master:
    spans, start = [], 0
    for parameter in parameters:
        if span := zero3_span(parameter):
            spans.append((parameter, span._replace(start_in_buffer=start)))
            start += parameter.ds_tensor.ds_numel
    return Master(buffer, spans)


def _partition_of_joined(buffer: torch.Tensor, parameters: list[Any], group: Any = None) -> Master:
    """The parameters are views of one flat tensor, so their offsets hold whatever order and padding it has."""
    rank = 0 if group is None else group.rank()
    start = min((parameter.storage_offset() for parameter in parameters), default=0) + rank * buffer.numel()
    spans = []
    for parameter in parameters:
        offset = parameter.storage_offset() - start
        first, end = (min(max(edge - offset, 0), parameter.numel()) for edge in (0, buffer.numel()))
        spans.append((parameter, Span(tuple(parameter.shape), first, end - first, offset + first)))
    return Master(buffer, spans, group)


def deepspeed_masters(optimizer: Any) -> list[Master]:
    """Empty for an optimizer that DeepSpeed has not wrapped."""
    held = vars(optimizer)
    if "fp32_partitioned_groups_flat" in held:
        return list(map(_joined_partitions, held["fp32_partitioned_groups_flat"], held["fp16_groups"]))
    for buffers, groups in (
        ("single_partition_of_fp32_groups", "bit16_groups"),
        ("fp32_groups_flat_partition", "bf16_groups"),
    ):
        if buffers in held:
            sharers = (group or torch.distributed.group.WORLD for group in held["real_dp_process_group"])
            return list(map(_partition_of_joined, held[buffers], held[groups], sharers))
    if "fp32_groups_flat" in held:
        return list(map(_partition_of_joined, held["fp32_groups_flat"], held["fp16_groups"]))
    return [
        Master(copy, [(parameter, Span(tuple(parameter.shape), 0, parameter.numel()))])
        for copies, parameters in zip(held.get("fp32_groups", ()), held.get("fp16_groups", ()), strict=False)
        for copy, parameter in zip(copies, parameters, strict=True)
    ]
