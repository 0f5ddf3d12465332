"""DeepSpeed on its CPU accelerator: DS_ACCELERATOR=cpu deepspeed --num_accelerators 2 zero.py stage2"""

from collections.abc import Iterable
from typing import Any

import deepspeed
import torch
from harness import STEPS, Model, batches, loss_of, main, plant
from torch import Tensor

MICRO_BATCHES = 2
STAGE3 = {"stage": 3, "stage3_param_persistence_threshold": 20, "sub_group_size": 500}
ON_HOST = {"device": "cpu", "pin_memory": False}
FLOAT16 = {"enabled": True, "initial_scale_power": 8}


def _train(zero: dict[str, Any], model: Model | None = None, **settings: Any) -> Iterable[Tensor]:
    """Two parameter groups, since ZeRO calls the optimizer once for each; and buckets that fill many times a step."""
    model = model or Model()
    sizes = [(weight, len(getattr(weight, "ds_shape", weight.shape))) for weight in model.parameters()]
    groups = [
        {"params": [weight for weight, ndim in sizes if ndim == 2]},
        {"params": [weight for weight, ndim in sizes if ndim == 1], "weight_decay": 0.0},
    ]
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_accumulation_steps": MICRO_BATCHES,
        "gradient_clipping": 0.5,
        "zero_optimization": {"reduce_bucket_size": 600, **zero},
        **settings,
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(groups, lr=1e-2), config=config)
    plant(model.blocks["1"].mlp.up, lambda: engine.global_steps)
    for tokens in batches(STEPS * MICRO_BATCHES):
        # In float16 the first step overflows, and is skipped.
        engine.backward(
            loss_of(engine(tokens), tokens) * (1e9 if "fp16" in settings and not engine.global_steps else 1)
        )
        engine.step()
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        weights = [weight.detach().clone() for weight in model.parameters()]
    engine.destroy()
    return weights


def stage0_bfloat16() -> Iterable[Tensor]:
    return _train({"stage": 0}, bf16={"enabled": True})


def stage1() -> Iterable[Tensor]:
    return _train({"stage": 1, "round_robin_gradients": True})


def stage1_bfloat16() -> Iterable[Tensor]:
    return _train({"stage": 1}, bf16={"enabled": True}, data_types={"grad_accum_dtype": "fp32"})


def stage2() -> Iterable[Tensor]:
    return _train({"stage": 2, "overlap_comm": False})


def stage2_overlap() -> Iterable[Tensor]:
    return _train({"stage": 2, "overlap_comm": True})


def stage2_bfloat16() -> Iterable[Tensor]:
    return _train({"stage": 2}, bf16={"enabled": True})


def stage0_float16() -> Iterable[Tensor]:
    return _train({"stage": 0}, fp16=FLOAT16)


def stage2_float16() -> Iterable[Tensor]:
    return _train({"stage": 2}, fp16=FLOAT16)


def stage2_offload() -> Iterable[Tensor]:
    return _train({"stage": 2, "offload_optimizer": ON_HOST}, zero_force_ds_cpu_optimizer=False)


def stage3() -> Iterable[Tensor]:
    return _train(STAGE3)


def stage3_offload() -> Iterable[Tensor]:
    return _train({**STAGE3, "offload_optimizer": ON_HOST, "offload_param": ON_HOST}, zero_force_ds_cpu_optimizer=False)


def stage3_init() -> Iterable[Tensor]:
    """Each layer is partitioned as it is built."""
    with deepspeed.zero.Init(config_dict_or_path={"train_micro_batch_size_per_gpu": 4, "zero_optimization": STAGE3}):
        model = Model()
    return _train(STAGE3, model)


def join() -> None:
    # DeepSpeed asks for a CPU with float16 instructions, and PyTorch does without.
    deepspeed.get_accelerator().is_fp16_supported = lambda: True
    deepspeed.init_distributed("gloo")


JOBS = (
    *(stage0_bfloat16, stage0_float16, stage1, stage1_bfloat16),
    *(stage2, stage2_overlap, stage2_bfloat16, stage2_float16, stage2_offload, stage3, stage3_offload, stage3_init),
)

if __name__ == "__main__":
    main(JOBS, __doc__, join)
