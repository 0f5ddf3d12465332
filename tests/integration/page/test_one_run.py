"""The page of one run, a report in a notebook, and the Python functions that ask about one run."""

import shutil
import sys
from types import ModuleType

import pytest
import torch
from playwright.sync_api import expect

import firstdiff
from support import jobs

from .test_page import HOSTILE, chart, tip_after


def spike_at_step_40(norms):
    torch.manual_seed(0)
    model = torch.nn.Sequential()
    model.add_module(HOSTILE + '"></iframe>', torch.nn.Linear(8, 4))
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(45):
        model(torch.randn(64, 8) * (50 if step == 40 else 1)).square().mean().backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1, foreach=step % 2 == 0).item())
        optimizer.step()
        optimizer.zero_grad()


def test_a_runs_page_has_its_spike_and_its_gradients_before_clipping(recorded, visit, write):
    norms = []
    page = visit(write("--html", "show", recorded(spike_at_step_40, norms)))
    expect(page.locator("h1")).to_contain_text("found 1 spike, at step 40")
    expect(page.locator("#origin .marked")).to_contain_text("50 if step == 40")
    curve = chart(page, "Gradient norm by step")
    for step, key in ((40, "Shift"), (41, "ArrowRight"), (0, "Home")):
        tip = tip_after(curve, key)
        assert (tip["title"], float(tip["Gradient norm"])) == (f"Step {step}", pytest.approx(norms[step], rel=1e-3))


def test_an_audits_page_has_the_line_the_script_and_what_was_not_checked(visit, tmp_path):
    (tmp_path / "job.py").write_text("import torch\ntorch.rand(2)\ntorch.arange(300).bfloat16()\n")
    options = "--keep", tmp_path / "kept", "--html", tmp_path / "page.html"
    assert jobs.run_firstdiff("audit", *options, "--", *jobs.python(tmp_path / "job.py")).returncode == 1
    page = visit(tmp_path / "page.html")
    expect(page.locator("h1")).to_contain_text("1 fault in the job's own ops")
    expect(page.locator("#origin .marked")).to_contain_text("arange(300)")
    expect(page.locator("#origin")).to_contain_text("reproduce.py")
    expect(page.locator("#unchecked")).to_contain_text("aten::rand: it draws random numbers")


def test_a_notebook_shows_the_page_after_the_run_is_gone(recorded, visit, tmp_path, monkeypatch):
    run = recorded(spike_at_step_40, [])
    monkeypatch.setitem(sys.modules, "ipykernel", ModuleType("ipykernel"))
    report = firstdiff.spikes(run)
    shutil.rmtree(run)
    (tmp_path / "notebook.html").write_text(f"<meta charset=utf-8>{report._repr_html_()}<h1>The next cell</h1>")
    notebook = visit(tmp_path / "notebook.html")
    expect(notebook.locator("h1")).to_have_text("The next cell")
    assert "cause[spike]" in notebook.locator("iframe").text_content()
    page = notebook.frame_locator("iframe")
    expect(page.locator(".origins button")).to_contain_text(report.findings[0].summary)
    chart(page, "Loss by step")


@pytest.mark.parametrize(
    ("question", "options", "words", "verdict"),
    [
        ("races", {}, [], "diverged"),
        ("races", {"ignore": "aten::zero_"}, ["--ignore", "aten::zero_"], "identical"),
        ("replicas", {}, [], "diverged"),
        ("replicas", {"replicas": {"*": "all"}}, ["--replicated", "*"], "diverged"),
        ("replicas", {"replicas": {"b*": [[0, 1]]}}, ["--replicated", "b*@0,1"], "diverged"),
        ("replicas", {"tied": [("weight", "other")]}, ["--tied", "weight,other"], None),
        ("replicas", {"replicas": {"bias": "none"}}, ["--sharded", "bias"], "identical"),
    ],
)
def test_python_answers_as_the_command_does(two_ranks, question, options, words, verdict):
    report = getattr(firstdiff, question)(two_ranks, **options)
    assert report.raw == jobs.report(question, two_ranks, *words)
    assert verdict in (report.verdict, None)


@pytest.mark.parametrize("options", [{"replicas": ["bias"]}, {"replicas": {"bias": "some"}}, {"tied": ["weight"]}])
def test_a_rule_that_cannot_be_read_is_refused(two_ranks, options):
    with pytest.raises(firstdiff.Error, match=r"pass a dict|write"):
        firstdiff.replicas(two_ranks, **options)
