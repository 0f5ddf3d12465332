"""Two ranks that write a buffer during its all-reduce, and never reduce their bias's gradient."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
torch.manual_seed(1 + dist.get_rank())
for step in range(4):
    optimizer.zero_grad()
    model(torch.randn(2, 4)).square().mean().backward()
    dist.all_reduce(model.weight.grad)
    statistics = torch.ones(4)
    work = dist.all_reduce(statistics, async_op=True)
    if step == 2:
        statistics.zero_()
    work.wait()
    optimizer.step()
dist.destroy_process_group()
