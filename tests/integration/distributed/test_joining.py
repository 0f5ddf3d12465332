"""Who may record into one folder, going by what launchers put in the environment. No Slurm runs here."""

import sys
from concurrent.futures import ThreadPoolExecutor

import node_job
import pytest

import firstdiff
from support import jobs


def slurm(task, job=77, **more):
    return {"SLURM_JOB_ID": job, "SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": 2, "SLURM_PROCID": task, **more}


def ranked(rank, port=29400):
    return {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": 2, "RANK": rank}


def attempt(run, variables, *command):
    words = {name: str(value) for name, value in variables.items()}
    return jobs.run("firstdiff", "record", "-o", run, "--", *(command or ["true"]), env=words)


@pytest.mark.parametrize(
    ("first", "second", "is_let_in"),
    [
        ({}, {}, False),
        (slurm(0), slurm(1), True),
        (slurm(0), slurm(0), False),
        (slurm(0), slurm(1, job=78), False),
        (slurm(0), slurm(0, SLURM_RESTART_COUNT=1), True),
        (slurm(0), {}, False),
        ({}, slurm(1), False),
        (ranked(0), ranked(1, port=29401), False),
        ({"FIRSTDIFF_JOB": "night"}, {"FIRSTDIFF_JOB": "night"}, True),
        ({"FIRSTDIFF_JOB": "night"}, {"FIRSTDIFF_JOB": "day"}, False),
    ],
)
def test_only_the_rest_of_a_job_joins_its_folder(tmp_path, first, second, is_let_in):
    assert attempt(tmp_path, first).returncode == 0
    done = attempt(tmp_path, second)
    assert (done.returncode == 0, "nothing is overwritten" not in done.stderr) == (is_let_in, is_let_in)
    assert len(list(tmp_path.glob("launch-*"))) == 1 + is_let_in


def test_of_two_jobs_that_race_for_a_folder_one_gets_it(tmp_path):
    tasks = [slurm(task, job, SLURM_STEP_NUM_TASKS=8) for task in range(8) for job in (1, 2)]
    with ThreadPoolExecutor(len(tasks)) as pool:
        outcomes = list(pool.map(lambda task: attempt(tmp_path, task).returncode, tasks))
    assert sorted([outcomes[0::2], outcomes[1::2]]) == [[0] * 8, [2] * 8]


@pytest.mark.stacks
def test_one_launch_for_each_rank(tmp_path):
    port = jobs.free_port()

    def start(rank):
        return attempt(tmp_path, slurm(rank) | ranked(rank, port), *jobs.python(node_job.__file__))

    with ThreadPoolExecutor() as pool:
        assert [done.returncode for done in pool.map(start, range(2))] == [0, 0]
    report = firstdiff.diff(tmp_path, tmp_path)
    assert (report.verdict, report.compared.ranks) == ("identical", 2)


@pytest.mark.stacks
def test_a_restart_is_another_attempt(tmp_path):
    torchrun = f"--nproc-per-node 2 --max-restarts 1 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:{jobs.free_port()}"
    command = [sys.executable, "-m", "torch.distributed.run", *torchrun.split(), "--local-addr", "127.0.0.1"]
    jobs.record(tmp_path, [*command, node_job.__file__, "restart"], env={"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"})
    processes = jobs.report("show", tmp_path)["processes"]
    assert [(one["attempt"], one["rank"]) for one in processes] == [(0, 0), (0, 1), (1, 0), (1, 1)]
    assert firstdiff.diff(tmp_path, tmp_path).verdict == "identical"
