"""DistributedDataParallel: which parameters it replicates, and whose gradients it reduces."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

WRAPPER_CLASSES = ("DistributedDataParallel", "DataParallel")


def _wrappers(modules: Iterable[Module]) -> list[Any]:
    """One that is still being built has no reducer."""
    return [module for module in modules if isinstance(module, DistributedDataParallel) and "reducer" in vars(module)]


def unwrap(model: Module) -> Module:
    return model.module if isinstance(model, DistributedDataParallel) else model


def wrappers_by_parameter(modules: Iterable[Module]) -> dict[int, Any]:
    """By the id of each parameter that a wrapper has made equal across its `process_group`."""
    return {id(parameter): wrapper for wrapper in _wrappers(modules) for parameter in wrapper._module_parameters}


def describe_groups(modules: Iterable[Module]) -> Iterator[tuple[int, str]]:
    """The id of each parameter that a wrapper does not ignore, with its word of the `sharding` fact."""
    for wrapper in _wrappers(modules):
        for name, parameter in wrapper.module.named_parameters():
            if name not in wrapper.parameters_to_ignore:
                key = "ddp_group" if parameter.requires_grad else "frozen_ddp_group"
                yield id(parameter), f"{key}={wrapper.process_group.group_name}"


def reduced_parameters(wrapper: Any) -> list[Any]:
    """Those in its buckets, which leave out any that was frozen when the wrapper was made."""
    return [parameter for bucket in wrapper.reducer._get_zeros_like_grad_buckets() for parameter in bucket.parameters()]


def has_synchronised(wrapper: Any) -> bool:
    """False if the last forward pass ran under `no_sync`."""
    return bool(wrapper.require_forward_param_sync)


def is_shard(parameter: Any) -> bool:
    """DDP turns a DTensor into its local part, and leaves the placements on that."""
    placements = getattr(vars(parameter).get("_st_info"), "placements", None) or ()
    return any(not placement.is_replicate() for placement in placements)
