"""Ends a rank's part in a benchmark."""

import gc

import torch.distributed as dist


def leave_group() -> None:
    if dist.is_initialized():
        # Old models hold the group, and a thread of gloo's that frees a tensor while Python exits aborts the process.
        gc.collect()
        dist.barrier()
        dist.destroy_process_group()
