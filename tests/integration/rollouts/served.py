"""served.py FAULT: an RL job whose sampler is a process of its own."""

import io
import multiprocessing
import sys

import torch
from policy import Job, Policy


def serve(pipe, fault):
    job = Job()
    job.sampler = Policy().eval()
    on_disk = {name: value.clone() for name, value in job.sampler.state_dict().items()}
    for weights in iter(pipe.recv, None):
        job.sampler.load_state_dict(torch.load(io.BytesIO(weights)))
        if fault == "restores":
            job.sampler.load_state_dict(on_disk)  # restores
        pipe.send([part.tolist() for part in job.sample(*job.prompts())])


if __name__ == "__main__":
    context = multiprocessing.get_context("fork")
    near, far = context.Pipe()
    sampler = context.Process(target=serve, args=(far, sys.argv[1]))
    sampler.start()
    job = Job()
    job.trainer = Policy()
    job.optimizer = torch.optim.SGD(job.trainer.parameters(), lr=3.0)
    for _ in range(job.steps):
        file = io.BytesIO()
        torch.save(job.trainer.state_dict(), file)
        near.send(file.getvalue())
        job.learn(*map(torch.tensor, near.recv()))
    near.send(None)
    sampler.join()
