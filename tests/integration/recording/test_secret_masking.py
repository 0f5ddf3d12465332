"""No secret of a job's command or source reaches a run's files or a report. All of them are made up."""

import pytest
import torch

from support import jobs
from support.trace_reader import Process, read_process

SOURCE = """\
import os

import torch

ACCOUNT = dict(auth=("me", "hushone"))  # was ghp_hushtwo0123456789abcdef
torch.manual_seed(0)
model = torch.nn.Linear(3, 3)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
loss, note = model(torch.ones(3)).sum() * float(os.environ["OMP_GAIN"]), dict(password="hushthree")
loss.backward()
optimizer.step()
"""
WORDS = ["hf_hushfour0123456789abcdef", "--pwd=hushfive", "db://me:hush/six@db", "https://hooks.chat.invalid/a/hush"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("masking")
    (folder / "train.py").write_text(SOURCE)
    jobs.record(folder / "a", jobs.python(folder / "train.py", *WORDS), env={"OMP_GAIN": 2})
    (folder / "train.py").write_text("\n" + SOURCE.replace("hushthree", "hushseven"))
    jobs.record(folder / "b", jobs.python(folder / "train.py"), env={"OMP_GAIN": 3})
    return folder


def test_no_file_of_a_run_has_one(folder):
    assert all("hush" not in repr(Process(path).facts) for path in folder.glob("[ab]/*.fdt"))
    contents = [path.read_bytes() for path in folder.glob("[ab]/**/*") if path.is_file()]
    assert not any(b"hush" in content for content in contents)
    assert any(b'dict(password="***")' in content for content in contents)


def test_a_line_that_had_one_still_aligns_and_no_report_has_one(folder):
    files = [folder / "page.html", folder / "packet.txt"]
    report = jobs.report("diff", folder / "a", folder / "b", "--html", files[0], "--evidence", files[1])
    assert [finding["cause"] for finding in report["findings"]] == ["argument"]
    assert "hush" not in str(report) + "".join(path.read_text() for path in files)


def test_confirm_tells_an_edited_source_from_a_masked_one(folder):
    command = ["confirm", folder / "a", folder / "b", "--dry-run", "--force"]
    said = jobs.run_firstdiff(*command).stderr
    assert "train.py has changed since run A" in said
    assert "run B is to run again" in said
    assert "has changed since run B" not in said


def test_the_text_that_an_op_is_given_is_masked(recorded):
    @torch.library.custom_op("masking::fetch", mutates_args=())
    def fetch(x: torch.Tensor, address: str) -> torch.Tensor:
        return x.clone()

    run = recorded(lambda: torch.nn.Identity()(fetch(torch.ones(2), WORDS[2])))
    (op,) = read_process(run).find(name="masking::fetch")
    assert "db://" in repr(op)
    assert "hush" not in repr(op)
