"""`confirm` on real PyTorch jobs, alone and under torchrun."""

import contextlib
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import firstdiff
from support import jobs

JOB = Path(__file__).with_name("faulty_job.py")


def at_once(function, values):
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(function, values))


def record_both(folder, ranks, *options):
    at_once(lambda run: jobs.record(folder / run, jobs.python(JOB, run, ranks=ranks), *options), ["good", "bad"])
    return [finding.a.op if finding.a else finding.b.op for finding in firstdiff.diff(*runs_in(folder)).findings]


def runs_in(folder):
    return folder / "good", folder / "bad"


def confirm(folder, number):
    done = jobs.run("firstdiff", "confirm", *runs_in(folder), "--json", "--finding", number, cwd=folder)
    assert done.returncode == 1, done.stdout + done.stderr
    report = json.loads(done.stdout)
    return {**report, "tensors": {pair["title"]: pair for pair in report["tensors"]}}


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    ops = record_both(folder, 1)
    return dict(zip(ops, at_once(lambda index: confirm(folder, index + 1), range(len(ops))), strict=True))


@pytest.fixture(scope="module")
def together(tmp_path_factory):
    folder = tmp_path_factory.mktemp("together")
    return {op: confirm(folder, number) for number, op in enumerate(record_both(folder, 2), 1)}


def test_another_thread_count_is_another_kernel_and_the_script_shows_it(alone):
    report = alone["aten::sum"]
    assert report["replay"]["conclusion"] == "another_kernel"
    assert report["tensors"]["input.self"]["equal"]
    a, b = (load_file(report["reruns"][side]["files"]["op"])["output.result"] for side in "ab")
    pair = report["tensors"]["output.result"]
    assert pair["max_absolute_error"] == abs(a.item() - b.item())
    assert pair["max_ulp_error"] == abs(a.view(torch.int32).item() - b.view(torch.int32).item())
    done = jobs.run(sys.executable, "-I", report["replay"]["script"])
    assert done.returncode == 0, done.stderr
    results = [line.strip() for line in done.stdout.splitlines() if "calls" in line]
    line = "10 calls; distinct results: 1; {} as saved from A, {} as saved from B"
    assert results == [line.format(10, 0), line.format(0, 10)]


def test_the_jobs_own_op_is_replayed_in_backward_with_its_lists_and_strides(alone):
    report = alone["faulty::scatter_"]
    assert report["finding"]["phase"] == "backward"
    assert report["replay"]["conclusion"] == "nondeterministic_kernel", report["replay"]["summary"]
    assert [title for title, pair in report["tensors"].items() if not pair["equal"]] == ["output.parts.1"]
    saved = load_file(report["reruns"]["a"]["files"]["op"])
    assert torch.equal(saved["input.parts.1"], torch.ones(16))
    assert saved["input.maybe"].tolist() == [7, 7, 7]


def test_an_op_on_one_side_is_shown_before_and_after_and_by_the_state_that_it_changes(alone):
    report = alone["aten::mul_"]
    assert report["finding"]["op"] == {"a": None, "b": "aten::mul_"}
    assert report["reruns"]["a"]["files"]["op"] is None
    change, state = report["tensors"].values()
    assert (change["within_run"], change["differing"], change["max_relative_error"]) == ("b", 4, 1)
    assert (state["title"], state["differing"]) == ("parameter weight at step 0", 4)
    assert state["dimensions"][1] == {"count": 1, "first": [2], "last": 2}


def test_a_fault_on_another_rank_is_found_to_the_bit(together):
    report = together["faulty::double"]
    assert (report["finding"]["rank"], report["replay"]["conclusion"]) == (1, "one_off_fault")
    pair = report["tensors"]["output.result"]
    assert (pair["differing"], pair["worst"]["index"], pair["only_bit"]) == (1, [2, 1], 20)


def test_a_collective_is_saved_at_its_launch_and_at_its_wait(together):
    tensors = together["c10d::allreduce_"]["tensors"]
    assert tensors["input.tensors"]["equal"]
    assert tensors["output.tensors"]["worst"] == {"index": [0], "a": "3", "b": "2"}


@pytest.mark.stacks
def test_a_fault_is_confirmed_on_a_rank_that_was_recorded_in_full(tmp_path):
    number = record_both(tmp_path, 2, "--ranks", "1").index("faulty::double") + 1
    assert confirm(tmp_path, number)["tensors"]["output.result"]["only_bit"] == 20


@pytest.mark.stacks
def test_a_fault_on_a_light_rank_is_refused_with_the_rank_to_choose(tmp_path):
    record_both(tmp_path, 2, "--ranks", "0")
    done = jobs.run("firstdiff", "confirm", *runs_in(tmp_path), cwd=tmp_path)
    assert done.returncode == 2 and "--ranks 1" in done.stderr, done.stdout + done.stderr


def test_torchrun_and_its_ranks_are_gone(together):
    for report in together.values():
        for environment in Path("/proc").glob("[0-9]*/environ"):
            with contextlib.suppress(OSError):
                assert f"FIRSTDIFF_RUN={report['folder']}/".encode() not in environment.read_bytes()


def test_a_program_that_recorded_itself_is_not_run_again(recorded, tmp_path):
    runs = [
        recorded(lambda scale=scale: (torch.ones(3, requires_grad=True) * scale).sum().backward()) for scale in (1, 2)
    ]
    done = jobs.run("firstdiff", "confirm", *runs, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (2, "")
    assert "no command to rerun" in done.stderr
