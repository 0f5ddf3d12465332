"""Stands in for Transformer Engine's FusedAdam, as Megatron's precision-aware optimizer uses it.

It is given slices of the bfloat16 parameters themselves, reads their float32 gradients from `decoupled_grad`, and keeps
the masters in its own state.
"""

from typing import Any

import torch


class FusedAdam(torch.optim.AdamW):
    def __init__(self, params: Any, lr: float, betas: tuple[float, float], eps: float, **_options: object) -> None:
        super().__init__(params, lr, betas, eps)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:
        for group in self.param_groups:
            step = group["step"] = group.get("step", 0) + 1
            first, second = group["betas"]
            for parameter in group["params"]:
                gradient, state = parameter.decoupled_grad, self.state[parameter]
                if not state:
                    state.update(exp_avg=torch.zeros_like(gradient), exp_avg_sq=torch.zeros_like(gradient))
                    state["master_param"] = parameter.to(torch.float32, copy=True)
                mean = state["exp_avg"].lerp_(gradient, 1 - first) / (1 - first**step)
                variance = state["exp_avg_sq"].lerp_(gradient.square(), 1 - second) / (1 - second**step)
                state["master_param"].addcdiv_(mean, variance.sqrt() + group["eps"], value=-group["lr"])
                parameter.copy_(state["master_param"])
