"""`firstdiff audit` on real jobs: what it finds, what it leaves alone, and that the job cannot tell."""

import json
import re
import sys
from pathlib import Path

import pytest

from support import jobs

SCRIPT = Path(__file__).with_name("audited_jobs.py")
MARKED = [
    (number, *match.groups())
    for number, line in enumerate(SCRIPT.read_text().splitlines()[1:], 2)
    if (match := re.search(r"# finds: (\w+), (.*)", line))
]


def audit(command, *options, **how):
    done = jobs.run_firstdiff("audit", "--json", *options, "--", *command, **how)
    assert done.stdout, done.stderr
    return json.loads(done.stdout), done


def digests(output):
    return sorted(re.findall(r"^digest .*", output, re.MULTILINE))


def unchecked(report):
    return {row["reason"]: row["ops"] for row in report["audit"]["unchecked"]}


@pytest.fixture(scope="module")
def healthy(tmp_path_factory):
    scratch = tmp_path_factory.mktemp("healthy")
    report, done = audit(jobs.python(SCRIPT, "healthy"), "--steps", ":15", "--sample", "50%", env={"TMPDIR": scratch})
    return report, done, scratch


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faulty")
    outputs = [word for kind in ("html", "perfetto", "evidence") for word in (f"--{kind}", folder / kind)]
    report, done = audit(
        jobs.python(SCRIPT, "faulty"), "--steps", ":8", "--sample", "1", *outputs, env={"TMPDIR": folder}
    )
    return report, done, folder


def test_healthy_jobs_have_no_finding_and_leave_no_folder(healthy):
    report, done, scratch = healthy
    assert (report["verdict"], report["findings"], done.returncode) == ("identical", [], 0)
    assert report["compared"]["steps"] == 15
    assert report["compared"]["ops"] > 200 and report["audit"]["sampled"] > 10 and report["audit"]["backwards"] == 4
    assert "failed" not in unchecked(report)
    assert not list(scratch.glob("firstdiff-*"))


def test_results_generators_and_python_state_are_those_of_a_plain_run(healthy):
    plain = jobs.run(*jobs.python(SCRIPT, "healthy"))
    assert digests(healthy[1].stderr) == digests(plain.stdout) != []
    assert healthy[1].stderr.count("said once") == 1


def test_an_error_from_a_signal_handler_reaches_the_job(healthy):
    assert "interrupted" in healthy[1].stderr


def test_it_says_what_it_could_not_check(healthy):
    left_out = unchecked(healthy[0])
    assert left_out["side_effect"] == ["test::accumulates", "test::prints"]
    assert {"test::draws", "aten::bernoulli_"} <= set(left_out["random"])


def test_what_looks_intended_is_only_a_warning(healthy):
    phrases = [
        "test::noisy .* follows Python state",
        "Reverse .* changes the gradient",
        "Spike .* estimator",
        "Quantize .* estimator",
        "300 and 301 both become 300. That is harmless",
        "learning rate is still rising",
    ]
    warnings = healthy[0]["warnings"]
    assert [sum(bool(re.search(phrase, each)) for each in warnings) for phrase in phrases] == [1] * 6, warnings
    assert len(warnings) == len(phrases), warnings


def test_each_fault_is_one_finding_at_its_line_and_step(faulty):
    report, done, _ = faulty
    assert (report["verdict"], report["difference"], done.returncode) == ("diverged", "fault", 1)
    assert [finding["step"] for finding in report["findings"]] == [0, 1, 2, 3, 4, 5, 6, 7, 9], report["findings"]
    for finding, (line, cause, phrase) in zip(report["findings"], MARKED, strict=True):
        assert finding["cause"] == cause and phrase in finding["summary"]
        assert line in [frame["line"] for frame in finding["a"]["forward_stack"] or finding["a"]["stack"]]
    phases = [finding["phase"] for finding in report["findings"]]
    assert phases == ["forward"] * 3 + ["backward", "optimizer", "forward", "backward", "backward", "forward"]
    assert report["findings"][3]["relative_error"] == pytest.approx(0.05, rel=1e-2)
    assert re.search(r"with 100% of the elements.*up.weight \(100%\)", report["findings"][4]["summary"])


def test_a_sampled_fault_is_told_at_once_with_its_machine(faulty):
    report, done, _ = faulty
    assert "test::glitches gave another result when it was repeated, in step 9" in done.stderr
    assert report["findings"][-1]["summary"].endswith(f"on cpu of host {report['findings'][-1]['a']['host']}.")


@pytest.mark.parametrize(
    ("finding", "modules", "says"),
    [
        (3, [SCRIPT], "gradient 0, [24, 32]: relative error 0.05 over"),
        (4, [], "of torch.bfloat16, rounding drops 100% of the update"),
        pytest.param(5, [], "32 distinct values and 0 zeros, against 19 distinct", marks=pytest.mark.stacks),
        pytest.param(7, [SCRIPT], "gradient 1, [24, 32]: relative error 0.5 over", marks=pytest.mark.stacks),
    ],
)
def test_the_script_shows_the_fault_without_firstdiff(faulty, finding, modules, says):
    done = jobs.run(sys.executable, faulty[0]["audit"]["scripts"][finding], *modules, env={"PYTHONPATH": None})
    assert "10 as saved from A" in done.stdout, done.stderr
    assert says in done.stdout


def test_each_finding_has_a_script_of_its_own(faulty):
    report = faulty[0]
    assert len({script for script in report["audit"]["scripts"] if Path(script).exists()}) == len(report["findings"])


@pytest.mark.parametrize("op", [pytest.param("hardsigmoid", marks=pytest.mark.stacks), "hardswish_"])
def test_a_flipped_bit_in_the_jobs_call_or_in_the_hooks_repeat_is_found(op, tmp_path):
    report, _ = audit(jobs.python(SCRIPT, "flipped_bit", op), "--steps", "5:", "--sample", "1", "--keep", tmp_path)
    (finding,) = report["findings"]
    assert finding["a"]["op"] == f"aten::{op}" and "once in 11 calls on the same inputs, in 1 of" in finding["summary"]
    assert report["audit"]["sampled"] >= 8


@pytest.mark.stacks
def test_a_low_rate_is_that_share_of_the_ops_from_the_first_sampled_step_on():
    job = "import sys, torch\nw = torch.ones(4, requires_grad=True)\no = torch.optim.SGD([w])\n"
    job += "for _ in range(int(sys.argv[1])): w.sum().backward(); [w.grad.neg() for _ in range(200)]; o.step()"
    counts = [audit(jobs.python("-c", job, steps), "--sample", "1%")[0]["audit"]["sampled"] for steps in (4, 503)]
    assert counts == [pytest.approx(100, rel=0.3), pytest.approx(1000, rel=0.15)]


def test_the_page_and_the_packet_hold_the_findings(faulty):
    report, _, folder = faulty
    assert "def train(layer" in (folder / "html").read_text()
    assert json.loads((folder / "perfetto").read_text())["traceEvents"]
    again = jobs.report("explain", folder / "evidence")
    assert [finding["cause"] for finding in again["findings"]] == [finding["cause"] for finding in report["findings"]]


@pytest.mark.parametrize(("command", "phrase"), [("true", "No op was checked"), ("false", "exited with status 1")])
def test_a_job_that_fails_or_runs_no_op_is_inconclusive(command, phrase):
    report, done = audit([command])
    assert (report["verdict"], done.returncode) == ("inconclusive", 2)
    assert phrase in report["lacking"][0]


def test_a_folder_in_use_is_refused(tmp_path):
    (tmp_path / "mine").write_text("kept")
    done = jobs.run_firstdiff("audit", "--keep", tmp_path, "--", "true")
    assert done.returncode == 2 and "not empty" in done.stderr


@pytest.mark.stacks
def test_collectives_are_never_repeated_and_a_fault_has_its_rank():
    report, done = audit(jobs.python(SCRIPT, "ranks", ranks=2), "--steps", "0:")
    assert [(each["rank"], each["a"]["op"]) for each in report["findings"]] == [(1, "Wrong")], report
    assert unchecked(report)["collective"] == ["test::sums"]
    assert sum("goes with a collective" in warning for warning in report["warnings"]) == 2
    assert digests(done.stderr) == digests(jobs.run(*jobs.python(SCRIPT, "ranks", ranks=2)).stdout) != []
