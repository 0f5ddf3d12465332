"""demo, diff, races and firstdiff.diff on real runs."""

import json
import re
import sys

import pytest
from console import assert_trouble, run_on_terminal

import firstdiff
from support import jobs
from support.jobs import run_firstdiff

RACING_JOB = """
import sys, torch, torch.distributed as dist
dist.init_process_group("gloo", init_method="file://" + sys.argv[1], rank=0, world_size=1)
weight = torch.ones(64, requires_grad=True)
optimizer = torch.optim.SGD([weight], lr=0.1)
weight.square().sum().backward()
work = dist.all_reduce(weight.grad, async_op=True)
weight.grad.mul_(0.5)
work.wait()
optimizer.step()
dist.destroy_process_group()
"""


def test_the_demo_finds_its_bug_and_names_the_code_path(demo):
    _, done = demo
    assert done.returncode == 0, done.stdout + done.stderr
    assert "cause[random]" in done.stdout
    assert "torch.multinomial" in done.stdout
    assert re.search(r"on the (portable|avx2|avx512|neon) code path", done.stdout)
    assert len(re.findall(r"recorded 1 process, 8 steps, [\d,]+ ops, [\d.]+ [kM]B", done.stderr)) == 2


def test_the_demo_overwrites_nothing(demo):
    assert_trouble(run_firstdiff("demo", "--python", sys.executable, "--keep", demo[0]), "not empty")


def test_text_fits_on_a_screen(good, bad, demo_line):
    done = run_firstdiff("diff", good, bad)
    assert done.returncode == 1
    assert done.stderr == ""
    assert len(done.stdout.splitlines()) <= 40
    assert f"train.py:{demo_line('x = x + self.dropout')} in forward" in done.stdout
    assert "The loss first differs at step 4" in done.stdout


def test_json_follows_the_contract(good, bad, demo_line):
    done = run_firstdiff("diff", "--json", good, bad)
    report = json.loads(done.stdout)
    assert (done.returncode, report["format"], report["verdict"], report["drifted"]) == (1, 1, "diverged", [])
    assert report["compared"]["ranks"] == 1
    assert report["loss"]["step"] == 4
    (finding,) = report["findings"]
    where = [finding[key] for key in ("cause", "step", "rank", "phase", "module")]
    assert where == ["random", 4, 0, "forward", "blocks.0.dropout"]
    assert finding["summary"]
    assert finding["next"]
    for side in "ab":
        assert finding[side]["user_line"] in finding[side]["stack"]
        assert finding[side]["user_line"]["line"] == demo_line("x = x + self.dropout")


def test_a_run_is_identical_to_itself(good):
    done = run_firstdiff("diff", good, good)
    assert done.returncode == 0
    assert done.stdout.startswith("identical: ")


def test_options_reach_the_analysis(good, bad):
    report = json.loads(run_firstdiff("diff", good, good, "--json", "--tolerance", "1e-3", "--offset", "0").stdout)
    assert (report["verdict"], report["tolerance"]) == ("identical", 1e-3)
    assert json.loads(run_firstdiff("diff", good, good, "--json", "--offset", "-1").stdout)["offset"] == -1
    assert run_firstdiff("diff", good, bad, "--ignore", "nothing", "--ignore", "*").returncode != 1


def test_colour_only_on_a_terminal_that_wants_it(good, bad):
    colour = re.compile(rb"\x1b\[[\d;]*m")
    assert colour.search(run_on_terminal("diff", good, bad))
    assert colour.search(run_on_terminal("diff", good, bad, NO_COLOR=""))
    assert not colour.search(run_on_terminal("diff", good, bad, NO_COLOR="1"))
    assert not colour.search(run_on_terminal("diff", good, bad, "--json"))
    assert b"\x1b" not in run_on_terminal("diff", good, bad, TERM="dumb")
    assert "\x1b" not in run_firstdiff("diff", good, bad).stdout


def test_a_report_that_cannot_be_written_is_trouble(good):
    with open("/dev/full", "w") as full:
        done = run_firstdiff("diff", good, good, stdout=full)
    assert done.returncode == 2
    assert "No space left" in done.stderr


def test_races_shows_the_launch_the_access_and_the_wait(good, tmp_path):
    assert run_firstdiff("races", good).returncode == 0
    (tmp_path / "job.py").write_text(RACING_JOB)
    folder = tmp_path / "run"
    jobs.record(folder, jobs.python(tmp_path / "job.py", tmp_path / "store"))
    done = run_firstdiff("races", folder)
    assert done.returncode == 1
    for source in ["cause[race]", "dist.all_reduce(", "weight.grad.mul_(0.5)", "work.wait()"]:
        assert source in done.stdout
    assert json.loads(run_firstdiff("races", folder, "--json").stdout)["findings"][0]["cause"] == "race"


def test_python_gets_the_same_report(good, bad):
    report = firstdiff.diff(good, str(bad))
    assert report.raw == json.loads(run_firstdiff("diff", good, bad, "--json").stdout)
    assert f"{report}\n" == run_firstdiff("diff", good, bad).stdout
    assert (report.verdict, report.compared.ranks) == ("diverged", 1)
    (finding,) = report.findings
    assert isinstance(finding, firstdiff.Finding)
    assert (finding.cause, finding.step, finding.b.user_line.function) == ("random", 4, "forward")
    options = firstdiff.diff(good, good, tolerance=1e-3, offset=2).raw
    assert (options["tolerance"], options["offset"]) == (1e-3, 2)
    assert not firstdiff.diff(good, bad, ignore=["nothing", "*"]).findings


@pytest.mark.parametrize(
    ("name", "options", "phrase"),
    [
        ("typo\x1b", {}, r"no run at .*typo\\x1b"),
        ("a\0b", {}, "NUL"),
        (".", {"tolerance": -1}, "tolerance"),
        (".", {"offset": 2**64}, "offset"),
    ],
)
def test_python_raises_on_trouble(good, name, options, phrase):
    with pytest.raises(firstdiff.Error, match=phrase):
        firstdiff.diff(good, good / name, **options)
