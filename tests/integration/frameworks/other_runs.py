"""Records what test_megatron.py and test_torchtitan.py need beside the examples' jobs: other_runs.py FUNCTION FOLDER"""

import os
import sys
from pathlib import Path
from unittest import mock

import torch
from run_variants import EXAMPLES

import firstdiff


def megatron(folder):
    import megatron_gpt as example
    from megatron.core import tensor_parallel

    example.join()
    for name, fault, ddp, size in [
        ("data", "", {}, 1),
        ("sharded", "", example.SHARDED, 1),
        ("tensor", "", {}, 2),
        ("tensor_faulty", "forward", {}, 2),
    ]:
        layout = {"tensor_model_parallel_size": size, "hidden_dropout": 0.0, "attention_dropout": 0.0}
        with mock.patch.dict(os.environ, FAULT=fault), firstdiff.record(folder / name):
            example.train(*example.build(torch.float32, ddp, **layout))
    for name in ("tracker", "other_seed", "extra_draw"):
        with firstdiff.record(folder / name):
            built = example.build(torch.float32, {})
            tensor_parallel.model_parallel_cuda_manual_seed(1, tp_rank=5 * (name == "other_seed"))
            with tensor_parallel.get_cuda_rng_tracker().fork():
                if name == "extra_draw":
                    torch.rand(3)
            example.train(*built)


def titan_alone(folder):
    import titan

    titan.join()
    with firstdiff.record(folder / "alone"):
        titan.train()


def titan_resumes(folder):
    import titan
    from torchtitan.components.optimizer import OptimizersContainer

    titan.join()
    for name, layout in [("fsdp2", {"data": 2}), ("pipeline", {"stages": 2})]:
        options = {"folder": str(folder / f"{name}_checkpoints"), **layout}
        with firstdiff.record(folder / name):
            titan.train(**options)
        with firstdiff.record(folder / f"{name}_resumed"):
            titan.train(resume_at=2, **options)
        with (
            mock.patch.object(OptimizersContainer, "state_dict", dict),
            mock.patch.object(OptimizersContainer, "load_state_dict"),
            firstdiff.record(folder / f"{name}_without_optimizer"),
        ):
            titan.train(resume_at=2, **options)
    with firstdiff.record(folder / "replicated"):
        titan.train(replicas=2)


if __name__ == "__main__":
    sys.path.append(str(EXAMPLES))
    globals()[sys.argv[1]](Path(sys.argv[2]))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
