"""Trains through each kernel of scaled_dot_product_attention, and prints the one that is chosen by default."""

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

# With few heads and many keys, the backward kernels split their sums over thread blocks.
weights = [torch.nn.Parameter(torch.randn(1, 2, 2048, 64).bfloat16().cuda()) for _ in range(3)]
optimizer = torch.optim.SGD(weights, lr=0.1)
for backend in (SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION):
    for dropout in (0.0, 0.1):
        with sdpa_kernel(backend):
            functional.scaled_dot_product_attention(*weights, dropout_p=dropout).float().square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
print(SDPBackend(torch._fused_sdp_choice(*weights)).name)
with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.MATH], set_priority=True):
    print(SDPBackend(torch._fused_sdp_choice(*weights)).name)
print("warns only:", torch.is_deterministic_algorithms_warn_only_enabled())
