"""Each example's jobs, how they are launched, and what the reports must say of them."""

import json
import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import run_variants

import firstdiff
from support import jobs
from support.threads import one_thread

TOOLS = Path(sys.executable).parent
ENVIRONMENT = {"DS_ACCELERATOR": "cpu", "HF_HUB_OFFLINE": "1", "PATH": f"{os.environ['PATH']}{os.pathsep}{TOOLS}"}


def python(script):
    return jobs.python(script)


def torchrun(script, *options):
    *launcher, _ = jobs.python(script, ranks=2)
    return [*launcher, *options, script]


def deepspeed(script):
    options = f"--num_accelerators 2 --no_local_rank --master_addr 127.0.0.1 --master_port {jobs.free_port()}"
    return [TOOLS / "deepspeed", *options.split(), script]


def accelerate(script):
    options = f"--multi_gpu --num_processes 2 --main_process_ip 127.0.0.1 --main_process_port {jobs.free_port()}"
    return [sys.executable, "-m", "accelerate.commands.launch", *options.split(), script]


@dataclass(frozen=True)
class Launch:
    """Jobs that run in one launch; in this process if they have no launcher."""

    example: str
    jobs: str
    launcher: object = None
    is_quick: bool = False
    module: str = "blocks.1.mlp.up"

    @property
    def ranks(self):
        return 1 if self.launcher in (None, python) else 2


IN_LLAMA = "model.layers.1.mlp.up_proj"
# The faulty module, where it is not the launch's. Megatron numbers each stage's layers from 0.
MODULES = {
    "experts": "blocks.1.mlp.expert.up",
    "stages": "decoder.layers.0.mlp.linear_fc1",
    "chained": "decoder.layers.1.mlp",
}
LAUNCHES = (
    Launch("loops", "autocast scaler accumulation two_optimizers forked_workers", is_quick=True),
    Launch("generation", "cached uncached", is_quick=True, module=IN_LLAMA),
    Launch("parallel", "fsdp1 fsdp1_original_parameters pipeline experts", torchrun, is_quick=True),
    Launch("loops", "spawned_workers", python),
    Launch("parallel", "ddp fsdp2 tensor_parallel restart", torchrun),
    Launch("hugging_face", "trainer accelerate", accelerate, module=IN_LLAMA),
    Launch("lightning_trainer", "fit", torchrun, module="model.blocks.1.mlp.up"),
    Launch("zero", "stage0_bfloat16 stage1 stage1_bfloat16 stage2 stage2_overlap stage2_bfloat16", deepspeed),
    Launch("zero", "stage0_float16 stage2_float16 stage2_offload", deepspeed),
    # Stage 3 replaces F.linear for the rest of the process, so it shares its launch with no other.
    Launch("zero", "stage3 stage3_offload stage3_init", deepspeed),
    Launch(
        "megatron_gpt",
        "masters loss_scaling sharded sharded_float32 overlapped precision_aware split_tensors stages chained",
        torchrun,
        module="decoder.layers.1.mlp.linear_fc1",
    ),
    Launch("titan", "titan_fsdp2 titan_tensor_parallel titan_pipeline", torchrun, module="layers.1.feed_forward.w1"),
)
LAUNCH_OF = {job: launch for launch in LAUNCHES for job in launch.jobs.split()}


def each(names=LAUNCH_OF):
    """Runs a test for each of these jobs, and leaves the slow ones to `make test-stacks`."""
    cases = [pytest.param(job, marks=() if LAUNCH_OF[job].is_quick else pytest.mark.stacks) for job in names]
    return pytest.mark.parametrize("job", cases)


def run_launch(launch, folder):
    words = launch.example, folder, *launch.jobs.split()
    if launch.launcher is None:
        with one_thread():
            run_variants.run_variants(*words)
    else:
        done = jobs.run(*launch.launcher(run_variants.__file__), *words, env=ENVIRONMENT)
        assert done.returncode == 0, done.stdout + done.stderr


def weights_of(runs):
    """For each rank, the checksum of each variant's final weights."""
    return [json.loads(file.read_text())[runs.name] for file in sorted(runs.parent.glob("weights-*.json"))]


def alarms(warnings):
    """Two are as they should be: of the meta tensors that ZeRO makes as it starts, and of an attempt that died."""
    return [
        warning for warning in warnings if not re.match("[36]0 tensors could|The run was cut short in step 1", warning)
    ]


def check_healthy(run, job):
    for question in ("races", "replicas")[: LAUNCH_OF[job].ranks]:
        report = jobs.report(question, run)
        assert (report["verdict"], report["findings"]) == ("identical", []), report
        # Nothing does synchronise the norms of a tensor-parallel model.
        assert job in ("tensor_parallel", "split_tensors") or not alarms(report["warnings"]), report


def check_fault(clean, faulty, job, phase):
    launch = LAUNCH_OF[job]
    module = MODULES.get(job, launch.module)
    step = 0 if launch.example == "generation" else 2
    report = firstdiff.diff(clean, faulty)
    found = [(f.cause, f.step, f.rank, f.phase, f.module, f.b.op) for f in report.findings]
    assert found == [("argument", step, launch.ranks - 1, phase, module, "aten::mul")], str(report)
    assert "1 against 1.5" in report.findings[0].summary
