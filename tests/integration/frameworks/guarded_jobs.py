"""Runs an example's jobs under a ReplicaGuard, healthy and with a bit flipped: guarded_jobs.py EXAMPLE FOLDER JOB...

It leaves in FOLDER/guard-RANK.json, for each job and variant, the final weights or the error, and any warnings.
"""

import functools
import importlib
import itertools
import json
import sys
import warnings
from pathlib import Path
from unittest import mock

import torch
from run_variants import EXAMPLES

import firstdiff


def flip_after_step(holder, method, weight):
    """On rank 1, in step 2, after the framework has written the model."""
    update, steps = getattr(holder, method), itertools.count()

    def updating(*args, **kwargs):
        result = update(*args, **kwargs)
        if next(steps) == 2 and torch.distributed.get_rank() == 1:
            weight.data.view(-1).view(torch.uint8)[weight.element_size() - 1] ^= 1
        return result

    setattr(holder, method, updating)


def guard_megatron(example, flips, guards):
    def build(*args, build=example.build, **kwargs):
        model, wrapper, optimizer = build(*args, **kwargs)
        guards.append(firstdiff.ReplicaGuard(wrapper, optimizer))
        if flips:
            is_late = wrapper.ddp_config.overlap_param_gather
            place = (wrapper, "finish_grad_sync") if is_late else (optimizer, "step_with_ready_grads")
            embedding = model.shared_embedding_or_output_weight()
            is_staged = model.config.pipeline_model_parallel_size > 1
            flip_after_step(*place, embedding if is_staged else model.decoder.final_layernorm.weight)
        return model, wrapper, optimizer

    return mock.patch.object(example, "build", build)


def guard_deepspeed(example, flips, guards):
    def initialize(initialize=example.deepspeed.initialize, **kwargs):
        engine, *rest = initialize(**kwargs)
        guards.append(firstdiff.ReplicaGuard(engine, engine.optimizer))
        if flips:
            flip_after_step(engine.optimizer, "step", engine.module.head.weight)
        return engine, *rest

    return mock.patch.object(example.deepspeed, "initialize", initialize)


def outcome(harness, job, patch):
    guards = []
    with patch(guards), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", firstdiff.ReplicaDriftWarning)
        try:
            found = {"weights": harness.checksum(job())}
        except firstdiff.ReplicaDriftError as error:
            found = {"error": str(error), "drifts": [[drift.name, drift.state] for drift in error.drifts]}
    guards[0].close()
    return {**found, "warned": [str(each.message) for each in caught if each.category is firstdiff.ReplicaDriftWarning]}


def main(name, folder, *jobs):
    harness, example = map(importlib.import_module, ("harness", name))
    example.join()
    guard, found = guard_deepspeed if name == "zero" else guard_megatron, {}
    for job in jobs:
        found[job] = {"unguarded": harness.checksum(getattr(example, job)())}
        for variant in ["healthy"] + ["flipped"] * (not job.startswith("stage3")):
            patch = functools.partial(guard, example, variant == "flipped")
            found[job][variant] = outcome(harness, getattr(example, job), patch)
    Path(folder, f"guard-{harness.rank()}.json").write_text(json.dumps(found))
    harness.leave_group()


if __name__ == "__main__":
    sys.path.append(str(EXAMPLES))
    main(*sys.argv[1:])
