"""Megatron, which shards plain tensors itself and says how in attributes of each parameter."""

from typing import Any

_ATTRIBUTES = ("tensor_model_parallel", "sequence_parallel", "partition_dim", "allreduce", "shared")


def describe_sharding(parameter: Any) -> list[str]:
    marks = vars(parameter)
    return [f"{name}={int(marks[name])}" for name in _ATTRIBUTES if isinstance(marks.get(name), int)]


def has_partial_gradient(parameter: Any) -> bool:
    """Under sequence parallelism each rank computes the gradient of its own tokens."""
    return bool(vars(parameter).get("sequence_parallel"))
