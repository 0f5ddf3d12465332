"""`show`, on the demo's runs and on a job that overflows."""

import json
import os
import re

import pytest
import torch
from console import assert_trouble

from support import jobs
from support.jobs import run_firstdiff

OVERFLOWING_JOB = """
import torch
weight = torch.ones(8, requires_grad=True)
optimizer = torch.optim.SGD([weight], lr=0.01)
for step in range(25):
    scale = torch.full([8], 1000.0 if step == 23 else 0.0)
    factor = scale.exp()
    (weight * factor).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def listing(folder, *words):
    done = run_firstdiff("show", folder, "--json", *words)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.fixture(scope="module")
def overflowed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("overflow")
    (folder / "job.py").write_text(OVERFLOWING_JOB)
    jobs.record(folder / "run", jobs.python(folder / "job.py"))
    return folder / "run"


def test_the_overview_has_the_losses_that_the_job_printed(demo, good):
    printed = re.search(r"losses: (.*)", demo[1].stderr)[1].split()
    (process,) = listing(good)["processes"]
    assert [f"{loss:.4f}" for step in process["steps"] for loss in step["losses"]] == printed
    assert (process["rank"], process["ending"], process["unfingerprinted"]) == (0, "finished", 0)
    text = run_firstdiff("show", good).stdout
    for phrase in ["demo/train.py", process["torch"], "8 steps", "finished", printed[-1][:4]]:
        assert phrase in text


def test_a_long_run_is_shortened_in_the_middle(overflowed):
    text = run_firstdiff("show", overflowed).stdout
    assert re.search(r"\.\.\. \d+ more", text)
    assert re.search(r"^ +23 .*inf .*with NaN or Inf", text, re.MULTILINE)


def test_filters_combine(good, demo_line):
    filters = ["--step", "2:4", "--module", "blocks.1", "--op", "gel?", "--rank", "0"]
    ops = listing(good, *filters)["ops"]
    assert [(op["step"], op["module"], op["op"]) for op in ops] == [(s, "blocks.1.mlp.1", "aten::gelu") for s in (2, 3)]
    lines = run_firstdiff("show", good, *filters).stdout.splitlines()
    for line, op in zip(lines, ops, strict=True):
        (output,) = op["outputs"]
        assert output["shape"] == [8, 32, 256]
        assert "(float32[8, 32, 256], approximate=" in line
        assert f"#{output['digest']} norm {output['norm']:.6g}" in line
        assert line.endswith(f"train.py:{demo_line('self.mlp(self')}")


def test_views_and_marks_need_all(good):
    def kinds(*words):
        return {op["kind"] for op in listing(good, "--step", "1", *words)["ops"]}

    assert {"view", "mark"} <= kinds("--all") - kinds()


def test_asking_for_what_is_not_there(good):
    done = run_firstdiff("show", good, "--step", "99")
    assert (done.returncode, done.stdout) == (0, "")
    assert "no op matches" in done.stderr
    assert_trouble(run_firstdiff("show", good, "--rank", "3", "--json"), "no rank 3")


def test_the_environment(good):
    (process,) = listing(good, "--environment")["processes"]
    facts = {fact["key"]: fact["value"] for fact in process["facts"]}
    text = run_firstdiff("show", good, "--environment").stdout
    assert re.search(rf"^  torch\.version +{re.escape(facts['torch.version'])}$", text, re.MULTILINE)
    assert "launch.command" in text


def test_the_first_nan(good, overflowed):
    assert run_firstdiff("show", good, "--nan").returncode == 0
    done = run_firstdiff("show", overflowed, "--nan")
    assert done.returncode == 1
    assert "factor = scale.exp()" in done.stdout
    assert json.loads(run_firstdiff("show", overflowed, "--nan", "--json").stdout)["findings"][0]["step"] == 23


@pytest.mark.parametrize(("words", "status"), [(["show", "--ops"], 0), (["show", "--json"], 0), (["diff"], 1)])
def test_a_closed_pipe_is_no_error(words, status, good, bad):
    reader, writer = os.pipe()
    os.close(reader)
    done = run_firstdiff(*words, good, *([bad] if "diff" in words else []), stdout=writer)
    os.close(writer)
    assert (done.returncode, done.stderr) == (status, "")


def test_ops_after_an_update_are_in_the_next_step_though_an_optimizer_is_idle(recorded):
    def job():
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
        optimizer, _idle = (torch.optim.SGD(layer.parameters()) for layer in model)
        for step in range(3):
            model(torch.full([2], 1.0 - step).sqrt()).sum().backward()
            optimizer.step()

    run = recorded(job)
    assert [op["step"] for op in listing(run, "--op", "sqrt")["ops"]] == [0, 1, 2]
    (op,) = listing(run, "--op", "full", "--step", "1")["ops"]
    assert op["arguments"]["fill_value"] == "0"
    assert "NaN or Inf at step 2: aten::sqrt" in run_firstdiff("show", run).stdout
