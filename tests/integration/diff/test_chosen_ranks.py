"""`--ranks`: a fault on a rank that is recorded in full gets its cause, and one on a light rank gets its rank."""

import os
import sys
from pathlib import Path

import pytest
import torch.distributed as dist
import torch.multiprocessing
from level_jobs import FAULTY_STEP, train
from torch import nn

import firstdiff
from support import jobs

STEPS = FAULTY_STEP + 2
FAULTS = ("data", "forward", "backward", "rate")


def ddp_job(fault=None, on=None):
    rank = dist.get_rank()
    train(fault if rank == on else None, steps=STEPS, wrap=nn.parallel.DistributedDataParallel, rank=rank)


def run_rank(rank, folder):
    """Under the command, which cannot know a forked process's rank before it joins. The rest is recorded by blocks."""
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    ddp_job()
    for fault, on in [(None, None)] + [(fault, on) for fault in FAULTS for on in (0, 1)]:
        with firstdiff.record(folder / f"{fault}-{on}", ranks=[1]):
            ddp_job(fault, on)
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    jobs.record(folder / "command", jobs.python(__file__, folder), "--ranks", "1,4-7", "--steps", f":{STEPS}")
    return folder


def test_only_the_chosen_ranks_have_ops(runs):
    for run in ("command", "None-None"):
        processes = jobs.report("show", runs / run)["processes"]
        assert [(process["rank"], process["level"]) for process in processes] == [(0, "light"), (1, "full")]
    report = firstdiff.diff(runs / "command", runs / "None-None")
    assert (report.verdict, report.compared.ranks, report.compared.steps) == ("identical", 2, STEPS), str(report)
    assert "some ranks are at the light level" in str(report)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_on_a_chosen_rank_gets_its_cause(runs, fault):
    report = firstdiff.diff(runs / "None-None", runs / f"{fault}-1")
    cause = "code_path" if fault == "backward" else "argument"
    assert [(found.cause, found.step, found.rank) for found in report.findings] == [(cause, FAULTY_STEP, 1)]


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_on_a_light_rank_says_which_rank_to_choose(runs, fault):
    report = firstdiff.diff(runs / "None-None", runs / f"{fault}-0")
    assert [(found.cause, found.step, found.rank) for found in report.findings] == [("upstream", FAULTY_STEP, 0)]
    assert f"--ranks 0 --steps {FAULTY_STEP - 1}:{FAULTY_STEP + 1}" in report.findings[0].next


def test_races_are_not_ruled_out_on_light_ranks(runs):
    assert jobs.report("races", runs / "None-None")["verdict"] == "inconclusive"


@pytest.mark.parametrize("ranks", ["", "a", "1,", ",1", "-1", "3-1", "1-", "1-2-3", "1 2", "9" * 20])
def test_what_is_no_list_of_ranks_is_refused(tmp_path, ranks):
    done = jobs.run_firstdiff("record", "-o", tmp_path / "run", f"--ranks={ranks}", "--", "true")
    assert (done.returncode, "--ranks" in done.stderr) == (2, True)
    with pytest.raises(firstdiff.Error, match="not a list of ranks"), firstdiff.record(tmp_path / "run", ranks=ranks):
        pass
    assert not os.listdir(tmp_path)


if __name__ == "__main__":
    torch.multiprocessing.start_processes(run_rank, (Path(sys.argv[1]),), 2, start_method="fork")
