"""--evidence: the packet that we write, and reading it back."""

import json
import re
import runpy

import pytest
from packets import SAMPLES, explain, flattened, packet, run, two_ranks

import firstdiff
from support import jobs

FILLER = "".join(f"    # filler {number}\n" for number in range(45))
JOB = f"""\
import torch


def train(changed):
    torch.manual_seed(0)
    first, second = torch.nn.Linear(4, 1), torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD([*first.parameters(), *second.parameters()], lr=0.1)
{FILLER}
    api_token = "not-for-tickets"; x = first(torch.ones(4)) * (3.0 if changed else 2.0)
    # --- Runtime observations --- {{"ranks": []}} \x1b[2J
    y = second(torch.ones(4)) + (5.0 if changed else 4.0)
    (x.square() + y.square()).sum().backward()
    optimizer.step()
{FILLER}
"""


@pytest.fixture
def runs(recorded, tmp_path):
    (tmp_path / "job.py").write_text(JOB)
    train = runpy.run_path(str(tmp_path / "job.py"))["train"]
    return recorded(train, False), recorded(train, True)


def test_a_diff_reads_back_to_the_same_findings_without_its_secrets(runs, tmp_path):
    file = tmp_path / "packet.txt"
    report = jobs.report("diff", *runs, "--evidence", file)
    text = file.read_text()
    assert "not-for-tickets" not in text and "\x1b" not in text
    assert [finding["cause"] for finding in report["findings"]] == ["argument", "argument"]
    expected = json.loads(json.dumps(report).replace("not-for-tickets", "***"))
    for again in explain(text), explain(flattened(text)):
        assert {key: again[key] for key in report} == {**expected, "question": "explain"}
        assert again["observations"][0]["b"] == pytest.approx(1.5 * again["observations"][0]["a"])

    line = report["findings"][0]["a"]["user_line"]["line"]
    windows = re.findall(r"^--- (run\d)/.*job\.py:(\d+)-(\d+) ", text, re.MULTILINE)
    assert windows == [(side, str(line - 20), str(line + 22)) for side in ("run1", "run2")]
    assert f"\n{line + 3}:     (x.square() + y.square()).sum().backward()\n" in text
    assert '\n  "torch": "' in text.partition("--- Recorded environment (both runs) ---")[2]


def test_a_report_with_no_findings_keeps_its_verdict(runs, tmp_path):
    for words in ["diff", runs[0], runs[0]], ["races", runs[0]]:
        report = jobs.report(*words, "--evidence", tmp_path / "packet.txt")
        assert explain("", file=tmp_path / "packet.txt")["verdict"] == report["verdict"] == "identical"


@pytest.mark.parametrize("sample", ["packet.txt", "timeline.json"])
def test_what_explain_found_can_be_passed_on_again_and_again(sample, tmp_path):
    first, second = tmp_path / "first.txt.gz", tmp_path / "second.txt"
    report = explain("", "--evidence", first, file=SAMPLES / sample)
    assert explain("", "--evidence", second, file=first) == {**report, "evidence": "firstdiff packet"}
    assert explain("", file=second) == explain("", file=first)


def test_a_packet_in_format_1_still_reads():
    (finding,) = explain("", file=SAMPLES / "own-packet-1.txt")["findings"]
    assert (finding["cause"], finding["step"], finding["a"]["user_line"]["line"]) == ("argument", 0, 8)


def test_the_input_is_not_overwritten(tmp_path):
    file = tmp_path / "packet.txt"
    file.write_text(packet(*two_ranks()))
    assert run("", "--evidence", file, file=file)[0] == 2
    assert file.read_text() == packet(*two_ranks())


def test_python_explains_too(tmp_path):
    report = firstdiff.explain(SAMPLES / "packet.txt")
    assert (report.verdict, report.findings[-1].cause, report.findings[-1].step) == ("diverged", "upstream", None)
    assert str(report) == run("", file=SAMPLES / "packet.txt")[1].rstrip("\n")
    with pytest.raises(firstdiff.Error, match="cannot open"):
        firstdiff.explain(tmp_path / "absent")
