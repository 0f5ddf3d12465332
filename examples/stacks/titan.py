"""torchtitan's trainer and debug Llama on the CPU: torchrun --nproc-per-node 2 titan.py titan_fsdp2

Each job loads one seed checkpoint, which is torchtitan's own way to start all layouts from the same weights.
"""

import dataclasses
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from unittest import mock

import cuda_on_cpu
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from harness import STEPS, main, plant
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

cuda_on_cpu.for_torchtitan()

from torchtitan.components.dataloader import ParallelAwareDataloader  # noqa: E402
from torchtitan.config import JobConfig  # noqa: E402
from torchtitan.models import llama3  # noqa: E402
from torchtitan.protocols.train_spec import register_train_spec  # noqa: E402
from torchtitan.train import Trainer  # noqa: E402

BATCH_SIZE, LENGTH = 4, 16
# A quarter as wide and a third as deep, since every op is recorded.
ARGUMENTS = dataclasses.replace(
    llama3.llama3_args["debugmodel"], dim=64, n_layers=2, n_heads=4, vocab_size=128, multiple_of=32, max_seq_len=LENGTH
)
SEED_CHECKPOINT = tempfile.TemporaryDirectory()


def _loader(dp_world_size: int, dp_rank: int, **_: object) -> Any:
    """Every layout sees the same sequences in each step."""
    shape = STEPS, dp_world_size, BATCH_SIZE // dp_world_size, LENGTH + 1
    tokens = torch.randint(ARGUMENTS.vocab_size, shape, generator=torch.Generator().manual_seed(0))
    samples: Any = [({"input": row[:-1]}, row[1:]) for row in tokens[:, dp_rank].flatten(0, 1)]
    return ParallelAwareDataloader(samples, dp_rank, dp_world_size, batch_size=shape[2])


def train(
    data: int = 1, replicas: int = 1, tensor: int = 1, stages: int = 1, folder: str = "", resume_at: int = -1
) -> Iterable[Tensor]:
    """With a folder it saves a checkpoint there after every second step, and resumes from any that it finds."""
    config = JobConfig()
    config.job.dump_folder = folder or SEED_CHECKPOINT.name
    config.model.name, config.model.flavor, config.model.hf_assets_path = "small_llama", "debugmodel", None
    config.debug.seed = 0
    config.training.steps, config.training.seq_len = STEPS, LENGTH
    config.training.local_batch_size = BATCH_SIZE // (data * replicas)
    config.training.mixed_precision_param = "float32"
    config.lr_scheduler.warmup_steps, config.metrics.log_freq = 2, 1
    config.checkpoint.enable, config.checkpoint.load_only, config.checkpoint.keep_latest_k = True, not folder, 0
    config.checkpoint.interval, config.checkpoint.load_step = 2, resume_at
    config.checkpoint.initial_load_path = str(Path(SEED_CHECKPOINT.name, "seed"))
    layout = config.parallelism
    layout.data_parallel_shard_degree, layout.data_parallel_replicate_degree = data, replicas
    layout.tensor_parallel_degree, layout.pipeline_parallel_degree = tensor, stages
    layout.pipeline_parallel_microbatch_size = 2
    trainer = Trainer(config)
    for part in trainer.model_parts:
        for module in part.modules():
            if isinstance(module, FSDPModule):
                # gloo has no sum that scales.
                module.set_force_sum_reduction_for_comms(True)
        if "1" in part.layers:
            plant(part.layers["1"].feed_forward.w1, lambda: trainer.step - 1)
    # It ends by sleeping for two seconds.
    with mock.patch("torchtitan.train.time.sleep"):
        trainer.train()
    trainer.close()
    return [weight for part in trainer.model_parts for weight in part.parameters()]


def titan_alone() -> Iterable[Tensor]:
    return train()


def titan_fsdp2() -> Iterable[Tensor]:
    return train(data=2)


def titan_tensor_parallel() -> Iterable[Tensor]:
    return train(tensor=2)


def titan_pipeline() -> Iterable[Tensor]:
    return train(stages=2)


def join() -> None:
    specification = dataclasses.replace(
        llama3.get_train_spec(),
        model_args={"debugmodel": ARGUMENTS},
        build_dataloader_fn=_loader,
        build_tokenizer_fn=None,
    )
    register_train_spec("small_llama", specification)
    torch.manual_seed(0)
    model = llama3.Transformer(ARGUMENTS)
    with torch.no_grad():
        model.init_weights()
    dcp.save(model.state_dict(), checkpoint_id=Path(SEED_CHECKPOINT.name, "seed"), no_dist=True)
    dist.init_process_group("gloo")


JOBS = (titan_alone, titan_fsdp2, titan_tensor_parallel, titan_pipeline)

if __name__ == "__main__":
    main(JOBS, __doc__, join)
