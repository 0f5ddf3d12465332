"""Under DDP, rank 1 has a large batch at step 45, and at step 90 a large gradient that no loss shows."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 4))
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
torch.manual_seed(dist.get_rank())
for step in range(92):
    fault = step if dist.get_rank() == 1 else None
    output = model(torch.randn(64, 8) * (30 if fault == 45 else 1))
    root = (output - output.detach() + (1e-12 if fault == 90 else 1)).sqrt()
    (output.square().mean() + root.mean()).backward()
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
