"""The guard under DeepSpeed and Megatron-Core."""

import functools
import json
from pathlib import Path

import launches
import pytest
from run_variants import EXAMPLES

from support import jobs

pytestmark = pytest.mark.stacks

JOBS = {
    "zero": "stage0_bfloat16 stage1 stage2_float16 stage2_offload stage3",
    "megatron_gpt": "masters loss_scaling sharded sharded_float32 overlapped split_tensors stages chained",
}
REPLICATED = [(example, job) for example, names in JOBS.items() for job in names.split() if job != "stage3"]


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    @functools.cache
    def ranks_of(example):
        folder, script = tmp_path_factory.mktemp("guard"), Path(__file__).with_name("guarded_jobs.py")
        done = jobs.run(*launches.torchrun(script), example, folder, *JOBS[example].split(), env=launches.ENVIRONMENT)
        assert done.returncode == 0, done.stdout + done.stderr
        return [json.loads((folder / f"guard-{rank}.json").read_text()) for rank in range(2)]

    return lambda example, job: [rank[job] for rank in ranks_of(example)]


@pytest.mark.parametrize(("example", "job"), REPLICATED)
def test_a_healthy_job_is_left_alone(guarded, example, job):
    for rank in guarded(example, job):
        assert rank["healthy"] == {"weights": rank["unguarded"], "warned": []}


@pytest.mark.parametrize(("example", "job"), REPLICATED)
def test_a_flipped_bit_is_caught_under_the_models_own_name(guarded, example, job):
    """Where parameters are gathered late, they are checked before the next step. A skipped step flips nothing."""
    name = "head.weight" if example == "zero" else "decoder.final_layernorm.weight"
    step = {"overlapped": 1, "loss_scaling": 3}.get(job, 2)
    for rank in guarded(example, job):
        assert rank["flipped"].get("drifts") == [["output_layer.weight" if job == "stages" else name, None]], rank
        assert f"after step {step}" in rank["flipped"]["error"]


def test_stage_3_has_no_replicas_and_the_guard_says_so(guarded):
    first = guarded("zero", "stage3")[0]
    assert first["healthy"]["weights"] == first["unguarded"]
    assert ["nothing to check" in warning for warning in first["healthy"]["warned"]] == [True]


@pytest.mark.parametrize(
    ("example", "job", "count"),
    [("zero", "stage2", 15), ("megatron_gpt", "chained", 18)],
)
def test_the_command_finds_the_model_behind_the_masters(example, job, count):
    command = launches.torchrun(EXAMPLES / f"{example}.py")
    done = jobs.run_firstdiff("guard", "--", *command, job, env=launches.ENVIRONMENT)
    (plan,) = [line for line in done.stderr.splitlines() if line.startswith("firstdiff:")]
    assert (done.returncode, f"checking {count} replicated" in plan, "param_groups" in done.stderr) == (
        0,
        True,
        False,
    ), done.stderr
