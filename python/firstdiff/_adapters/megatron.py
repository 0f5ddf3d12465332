"""Megatron, which shards plain tensors itself and says how in attributes of each parameter."""

from typing import Any

_ATTRIBUTES = ("tensor_model_parallel", "sequence_parallel", "partition_dim", "allreduce", "shared")


def describe_sharding(parameter: Any) -> list[str]:
    marks = vars(parameter)
    return [f"{name}={int(marks[name])}" for name in _ATTRIBUTES if isinstance(marks.get(name), int)]


def is_shard(parameter: Any) -> bool:
    """`allreduce` is False for an expert, which other ranks do not have."""
    marks = vars(parameter)
    return bool(marks.get("tensor_model_parallel")) or marks.get("allreduce") is False


def is_whole(parameter: Any) -> bool:
    return has_partial_gradient(parameter) or vars(parameter).get("tensor_model_parallel") is False


def has_partial_gradient(parameter: Any) -> bool:
    """Under sequence parallelism each rank computes the gradient of its own tokens."""
    return bool(vars(parameter).get("sequence_parallel"))
