"""A sampler that works as inference servers do: flat batches that change, a prefix cache, and fused weights.

As a script it serves one job from a process with a group of its own, which is then killed.
"""

import multiprocessing
from dataclasses import dataclass

import torch
import torch.distributed as dist
from policy import PROMPT, VOCABULARY, WIDTH, Job, Policy
from torch import nn
from torch.nn import functional as F

SHARED = 3
SLOTS = 512


class SplitProjection(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(3))

    def forward(self, x):
        return torch.cat([self.q(x), self.k(x), self.v(x)], -1)


class ServedBlock(nn.Module):
    def __init__(self, block):
        super().__init__()
        self.norm, self.out, self.up, self.down = block.norm, block.out, block.up, block.down
        self.fused = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.pool = torch.zeros(SLOTS, 2 * WIDTH)

    def forward(self, x, slots, visible):
        q, keys_and_values = self.fused(self.norm(x)).split([WIDTH, 2 * WIDTH], -1)
        self.pool = self.pool.to(x.dtype)
        self.pool[slots] = keys_and_values
        x = x + self.out(F.scaled_dot_product_attention(q, *self.pool.chunk(2, -1), visible))
        return x + self.down(F.gelu(self.up(x)))


class Served(nn.Module):
    def __init__(self):
        super().__init__()
        policy = Policy()
        self.words, self.places, self.scores = policy.words, policy.places, policy.head
        self.blocks = nn.ModuleList(map(ServedBlock, policy.blocks))

    def forward(self, ids, positions, slots, visible, last):
        x = self.words(ids.long()) + self.places(positions)
        for block in self.blocks:
            x = block(x, slots, visible)
        return self.scores(x[last])


@dataclass
class Request:
    tokens: list
    slots: list
    left: int


class Serving(Job):
    keeps_prefix = False
    stale = None
    server_temperature = Job.temperature

    def make_sampler(self):
        for block in self.trainer.blocks:
            block.qkv = SplitProjection().to(self.dtype)
        self.prefix, self.used = [], 0
        return Served().to(self.dtype)

    @torch.no_grad()
    def send_weights(self, step):
        own = self.sampler.state_dict()
        for name, weight in self.trainer.state_dict().items():
            block, _, part = name.partition(".qkv.")
            if part and not (step and name == self.stale):
                own[f"{block}.fused.weight"].chunk(3)["qkv".index(part[0])].copy_(weight)
            elif not part:
                own[name.replace("head", "scores")].copy_(weight)
        self.prefix = self.prefix if self.keeps_prefix else []

    def prompts(self):
        ids = torch.randint(1, VOCABULARY, (self.rows, PROMPT))
        ids[:, :SHARED] = torch.arange(1, SHARED + 1)
        ids[1] = ids[0]
        return ids, torch.ones_like(ids)

    def run_batch(self, batch):
        read = [(request, at) for request in batch for at in range(len(request.slots), len(request.tokens))]
        visible = torch.zeros(len(read), SLOTS, dtype=torch.bool)
        for row, (request, _) in enumerate(read):
            request.slots.append(self.used + row)
            visible[row, request.slots] = True
        slots = torch.arange(self.used, self.used + len(read))
        self.used += len(read)
        ids = torch.tensor([request.tokens[at] for request, at in read], dtype=torch.int32)
        last = [row for row, (request, at) in enumerate(read) if at == len(request.tokens) - 1]
        logits = self.sampler(ids, torch.tensor([at for _, at in read]), slots, visible, last)
        drawn = torch.multinomial((logits / self.server_temperature).softmax(-1), 1).tolist()
        for request, token in zip(batch, drawn, strict=True):
            request.tokens += token
            request.left -= 1

    @torch.no_grad()
    def sample(self, ids, mask):
        """Requests arrive one by one, and the early ones end first."""
        requests = []
        for row, prompt in enumerate(ids.tolist()):
            requests.append(Request(prompt, self.prefix.copy(), self.new + row))
            self.run_batch(requests[-1:])
            self.prefix = requests[-1].slots[:SHARED]
        while running := [request for request in requests if request.left]:
            self.run_batch(running)
        texts = nn.utils.rnn.pad_sequence([torch.tensor(request.tokens) for request in requests], batch_first=True)
        lengths = torch.tensor([len(request.tokens) for request in requests])
        return texts, (torch.arange(texts.shape[1]) < lengths[:, None]).long()


def new_job():
    job = Serving()
    job.trainer = Policy()
    job.sampler = job.make_sampler()
    return job


def serve(pipe):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    dist.barrier()
    job = new_job()
    job.send_weights(0)
    pipe.send([each.tolist() for each in job.sample(*job.prompts())])
    pipe.recv()


if __name__ == "__main__":
    own, other = multiprocessing.Pipe()
    server = multiprocessing.get_context("spawn").Process(target=serve, args=(other,))
    server.start()
    other.close()
    texts = own.recv()
    server.kill()
    server.join()
    job = new_job()
    job.optimizer = torch.optim.SGD(job.trainer.parameters(), 0.1)
    job.learn(*map(torch.tensor, texts))
