"""Whatever a trace or a path holds is shown, and never obeyed by the terminal."""

import json
import os
import unicodedata

import pytest

from support import jobs
from support.jobs import run_firstdiff

HOSTILE = "\x1b]0;title\x07\x1b[2J\x9b\u202e%s"
JOB = f"""
import sys, torch
torch.manual_seed(0)
model = torch.nn.ModuleDict({{{HOSTILE!r}: torch.nn.Linear(4, 4)}})
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
data = torch.full([4], float(sys.argv[1]))  # {HOSTILE}
model[{HOSTILE!r}](data).sum().backward()
optimizer.step()
"""


def assert_only_text(output):
    assert {char for char in output.decode() if unicodedata.category(char) in ("Cc", "Cf")} <= {"\n"}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hostile") / (HOSTILE + os.fsdecode(b"\xff"))
    folder.mkdir()
    (folder / "job.py").write_text(JOB, encoding="utf-8")
    for value in "12":
        jobs.record(folder / value, jobs.python(folder / "job.py", value, HOSTILE))
    return [folder / value for value in "12"]


@pytest.mark.parametrize("words", ["diff", "races", "show", "show --all", "show --environment", "show --nan"])
def test_reports_and_listings(words, runs):
    command = [*words.split(), *(runs if words == "diff" else runs[:1])]
    text = run_firstdiff(*command, text=False)
    assert_only_text(text.stdout + text.stderr)
    assert rb"\x1b[2J\u{9b}\u{202e}%s" in text.stdout
    document = run_firstdiff(*command, "--json", text=False).stdout
    assert_only_text(document)
    assert json.dumps(HOSTILE + "\ufffd")[1:-1] in json.dumps(json.loads(document))


@pytest.mark.parametrize("words", ["{}", "diff {} b", "show a --{}", "record -o run {}", "doctor --python {}"])
def test_error_messages(words, tmp_path):
    done = run_firstdiff(*(word.replace("{}", HOSTILE) for word in words.split()), text=False, cwd=tmp_path)
    assert done.returncode != 0
    assert_only_text(done.stdout + done.stderr)
    assert rb"\x1b[2J" in done.stdout + done.stderr
