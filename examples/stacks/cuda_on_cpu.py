"""Lets Megatron-Core and torchtitan run without a GPU, by answering their calls of `torch.cuda` with the CPU.

Their own code runs unchanged. Fused kernels, streams and NCCL are not covered.
"""

import functools
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch

_FACTORIES = ("tensor", "zeros", "ones", "empty", "full", "arange", "zeros_like", "empty_like")


def _nothing(*_args: object, **_kwargs: object) -> None:
    pass


def _on_cpu(make: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    @functools.wraps(make)
    def making(*args: Any, **kwargs: Any) -> torch.Tensor:
        if str(kwargs.get("device")).startswith("cuda"):
            kwargs["device"] = "cpu"
        return make(*args, **kwargs)

    return making


def _type_name(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """Megatron's optimizers tell dtypes by names such as torch.cuda.FloatTensor."""
    result = torch._C.TensorBase.type(tensor, *args, **kwargs)
    is_asked_by_megatron = sys._getframe(1).f_globals["__name__"].startswith("megatron.")
    return result.replace("torch.", "torch.cuda.") if is_asked_by_megatron and isinstance(result, str) else result


def _share_groups(new_group: Callable[..., Any]) -> Callable[..., Any]:
    """Both make dozens of groups of the same ranks, and under gloo each keeps a thread polling."""
    group_of = functools.cache(lambda *ranks: new_group(ranks))
    return lambda ranks, **options: (
        new_group(ranks, **options) if options.get("backend") == "fake" else group_of(*ranks)
    )


def for_megatron() -> None:
    """The CPU's generator stands for the GPU's, so Megatron's tracker swaps its state."""
    for name in _FACTORIES:
        setattr(torch, name, _on_cpu(getattr(torch, name)))
    torch.distributed.new_group = _share_groups(torch.distributed.new_group)
    torch.Tensor.type = _type_name
    torch.Tensor.cuda = torch.nn.Module.cuda = lambda self, *_args, **_kwargs: self
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.synchronize = _nothing
    torch.cuda._lazy_call = lambda call: call()
    torch.cuda.default_generators = {"cpu": torch.default_generator}
    torch.cuda.manual_seed = lambda seed: torch.manual_seed(seed)
    torch.cuda.get_rng_state = torch.cuda.random.get_rng_state = lambda device=None: torch.get_rng_state()


def for_torchtitan() -> None:
    """It asks for its device as it is imported."""
    device = SimpleNamespace(
        set_device=_nothing,
        synchronize=_nothing,
        empty_cache=_nothing,
        reset_peak_memory_stats=_nothing,
        current_device=lambda: 0,
        get_device_name=lambda _: "CPU",
        get_device_properties=lambda _: SimpleNamespace(total_memory=1),
        memory_stats=lambda _: {},
    )
    with mock.patch.multiple("torch._utils", _get_available_device_type=lambda: "cpu"):
        import torchtitan
    for name, module in list(sys.modules.items()):
        if name.startswith(torchtitan.__name__) and "device_module" in vars(module):
            module.device_module = device
    sys.modules["torchtitan.tools.utils"].get_peak_flops = lambda _: 1.0
    meshes = torch.distributed.device_mesh
    meshes.new_group = _share_groups(meshes.new_group)
