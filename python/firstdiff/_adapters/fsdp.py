"""FSDP, read through its objects' attributes and never imported.

FSDP1 joins a module's parameters into one flat parameter, and shards that. FSDP2 (`fully_shard`) makes each parameter a
DTensor, and swaps a gathered copy into the module while that computes.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.nn import Module

from .layout import Span

WRAPPED_AS = ("_fsdp_wrapped_module",)
# Its autograd functions pass gradients through unchanged.
PACKAGE = "torch.distributed.fsdp."


def flat_buffers(modules: Iterable[Module]) -> Iterator[tuple[torch.Tensor, list[tuple[Module, str, Span]]]]:
    """Each tensor that FSDP1 shows as a parameter, with the module, key and span of the real parameters in it."""
    for wrapper in [module for module in modules if "_handle" in module.__dict__]:
        flat = getattr(vars(wrapper)["_handle"], "flat_param", None)
        if flat is None or not hasattr(flat, "_shard_param_infos"):
            continue
        spans = []
        for index, (info, shard) in enumerate(zip(flat._param_infos, flat._shard_param_infos, strict=True)):
            own = []
            if shard.in_shard:
                span = Span(tuple(flat._shapes[index]), shard.intra_param_start_idx, shard.numel_in_shard)
                own = [(info.module, info.param_name, span)]
                spans.append((info.module, info.param_name, span._replace(start_in_buffer=shard.offset_in_shard)))
            # With use_orig_params each is a view of its own span, except while it is gathered.
            if flat._params is not None and flat._params[index].numel() == (shard.numel_in_shard or 0):
                yield flat._params[index], own
        if flat._params is None and flat.shape == flat._sharded_size:
            yield flat, spans


def is_shard(parameter: Any) -> bool:
    """FSDP1 marks its flat parameters, and the views of them."""
    marks = vars(parameter)
    return bool(marks.get("_is_flat_param") or marks.get("_fsdp_flattened"))


def original_class(kind: type) -> type:
    """FSDP2 gives a module a subclass that it makes on the spot."""
    while len(kind.__bases__) == 2 and kind.__name__ == f"FSDP{kind.__bases__[1].__name__}":
        kind = kind.__bases__[1]
    return kind


class ManagedParameter:
    """FSDP2's record of one parameter."""

    def __init__(self, record: Any) -> None:
        self._record = record

    @property
    def shard(self) -> Any:
        """The tensor that is trained. After a forward pass the module may still hold the gathered copy."""
        return self._record.sharded_param

    @property
    def graph_leaf(self) -> Any:
        """The tensor that stands for the parameter in the autograd graph."""
        return getattr(self._record, "_unsharded_param", self.shard)

    @property
    def mesh(self) -> Any:
        """FSDP reduces the gradient over all of it."""
        return self._record.mesh_info.mesh


def _records(module: Module) -> Iterator[Any]:
    if hasattr(type(module), "_get_fsdp_state"):
        state = module._get_fsdp_state()  # type: ignore[operator]
        for group in getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]:
            yield from group.fsdp_params if group else ()


def describe_ignored(modules: Iterable[Module]) -> Iterator[tuple[int, str]]:
    """The id of each parameter that `fully_shard` was told to leave alone, as one that is sharded by hand often is."""
    for module in modules:
        if hasattr(type(module), "_get_fsdp_state"):
            managed = managed_parameters(module.modules())
            yield from ((id(each), "fsdp_ignores=1") for each in module.parameters() if id(each) not in managed)


def managed_parameters(modules: Iterable[Module]) -> dict[int, ManagedParameter]:
    """By the id of the tensor that each one's module holds now."""
    return {
        id(getattr(record._module_info.module, record._module_info.param_name)): ManagedParameter(record)
        for module in modules
        for record in _records(module)
    }
