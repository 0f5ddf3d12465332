"""Runs every case on four ranks in one job, since starting a job costs more than all of them together."""

import faulthandler
import gc
import json
import sys
import traceback
import warnings
from pathlib import Path

import guard_cases  # noqa: F401
import sync_cases  # noqa: F401
import torch.distributed as dist
from helpers import CASES


def run_case(case, folder):
    # A hang shows where each rank is.
    faulthandler.dump_traceback_later(120, exit=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result = case(folder)
        except Exception:
            # The other ranks would wait for this one.
            sys.exit(f"{case.__name__} failed on rank {dist.get_rank()}:\n{traceback.format_exc()}")
    warned = [str(warning.message) for warning in caught if warning.category.__name__ == "ReplicaDriftWarning"]
    return {"result": result, "warned": warned}


def main(folder, *wanted):
    dist.init_process_group("gloo")
    rank, results = dist.get_rank(), {}
    # The guard looks through the heap for wrappers, and need not look through torch's.
    gc.freeze()
    for name in wanted or CASES:
        results[name] = run_case(CASES[name], Path(folder, name))
        gc.collect()
        dist.barrier()
    Path(folder, f"rank-{rank}.json").write_text(json.dumps(results))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
