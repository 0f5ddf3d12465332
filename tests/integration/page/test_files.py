"""What --html, --perfetto and --evidence will and will not write to."""

import gzip
import json
import os
import resource
import signal
import subprocess
import sys

import pytest

import firstdiff
from support import jobs

OPTIONS = ["--html", "--perfetto", "--evidence"]


def firstdiff_in(folder, *words):
    return jobs.run("firstdiff", *words, cwd=folder)


def assert_refused(done, phrase):
    assert (done.returncode, done.stdout) == (2, "")
    assert phrase in done.stderr


def test_the_report_and_the_status_do_not_change(runs, tmp_path):
    plain = firstdiff_in(tmp_path, "diff", runs.good, runs.bad, "--json")
    files = [word for option in OPTIONS for word in (option, option[2:])]
    for _ in range(2):
        done = firstdiff_in(tmp_path, "diff", runs.good, runs.bad, "--json", *files)
        assert (done.returncode, done.stdout) == (1, plain.stdout)
    assert sorted(os.listdir(tmp_path)) == ["evidence", "html", "perfetto"]


@pytest.mark.parametrize("option", OPTIONS)
def test_only_an_earlier_output_of_the_same_kind_is_replaced(option, runs, tmp_path):
    (tmp_path / "mine").write_text("<!DOCTYPE html>\nmy notes")
    (tmp_path / "link").symlink_to("mine")
    firstdiff_in(tmp_path, "diff", runs.good, runs.bad, OPTIONS[OPTIONS.index(option) - 1], "other")
    for name in ("mine", "link", "other"):
        before = (tmp_path / name).read_bytes()
        assert_refused(firstdiff_in(tmp_path, "diff", runs.good, runs.bad, option, name), "is left alone")
        assert (tmp_path / name).read_bytes() == before


def test_replacing_keeps_the_link_the_mode_and_the_compression(runs, tmp_path):
    (tmp_path / "target").touch(mode=0o600)
    (tmp_path / "link.gz").symlink_to("target")
    for other, verdict in ((runs.bad, "diverged"), (runs.good, "identical")):
        firstdiff_in(tmp_path, "diff", runs.good, other, "--perfetto", "link.gz")
        assert json.loads(gzip.decompress((tmp_path / "target").read_bytes()))["otherData"]["verdict"] == verdict
    assert (tmp_path / "link.gz").is_symlink()
    assert (tmp_path / "target").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("words", "phrase"),
    [
        ("--html missing/page.html", "No such file or directory"),
        ("--html .", "Is a directory"),
        ("--html --json", "takes the name of a file"),
        ("--html same --perfetto ./same", "also the file of --html"),
        ("--keep runs --html runs", "also the folder of --keep"),
    ],
)
def test_a_bad_path_is_refused_before_the_job_starts(words, phrase, tmp_path):
    assert_refused(firstdiff_in(tmp_path, "check", *words.split(), "--", "touch", "started"), phrase)
    assert os.listdir(tmp_path) == []


def test_an_input_is_not_replaced_though_it_is_ours(runs, tmp_path):
    firstdiff_in(tmp_path, "diff", runs.good, runs.bad, "--evidence", "packet")
    before = (tmp_path / "packet").read_bytes()
    assert_refused(firstdiff_in(tmp_path, "explain", "packet", "--evidence", "./packet"), "also an input")
    redirected = jobs.run("sh", "-c", "firstdiff explain - --evidence packet < packet", cwd=tmp_path)
    assert_refused(redirected, "is redirected")
    assert (tmp_path / "packet").read_bytes() == before


def test_a_failed_write_keeps_the_earlier_file_and_the_report(runs, tmp_path):
    firstdiff_in(tmp_path, "diff", runs.good, runs.good, "--html", "page")
    before = (tmp_path / "page").read_bytes()

    def limit_files():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))

    command = ["firstdiff", "diff", runs.good, runs.bad, "--html", "page"]
    done = subprocess.run(command, cwd=tmp_path, preexec_fn=limit_files, capture_output=True, text=True)
    assert done.returncode == 2
    assert done.stdout.startswith("diverged")
    assert "cannot write the page 'page': File too large" in done.stderr
    assert os.listdir(tmp_path) == ["page"]
    assert (tmp_path / "page").read_bytes() == before


def test_a_pipe_is_written_to(runs, tmp_path):
    done = firstdiff_in(tmp_path, "diff", runs.good, runs.bad, "--html", "/dev/stdout")
    assert done.stdout.index("diverged") < done.stdout.index("<!DOCTYPE html>")


def test_check_writes_into_the_folder_that_it_is_about_to_make(tmp_path):
    job = [sys.executable, "-c", "import torch; torch.ones(2, requires_grad=True).sum().backward()"]
    done = firstdiff_in(tmp_path, "check", "--keep", "runs", "--html", "runs/page.html", "--", *job)
    assert done.returncode == 0, done.stderr
    assert "aten::sum" in (tmp_path / "runs" / "page.html").read_text()


def test_python_writes_what_the_command_does(runs, write, tmp_path):
    firstdiff.diff(
        runs.good, runs.bad, html=tmp_path / "page", perfetto=tmp_path / "timeline", evidence=tmp_path / "packet"
    )
    assert (tmp_path / "page").read_text() == write("--html", "diff", runs.good, runs.bad).read_text()
    assert (tmp_path / "timeline").read_text() == write("--perfetto", "diff", runs.good, runs.bad).read_text()
    assert jobs.report("explain", tmp_path / "packet")["findings"]
    with pytest.raises(firstdiff.Error, match="is left alone"):
        firstdiff.diff(runs.good, runs.bad, html=tmp_path / "timeline")
    with pytest.raises(firstdiff.Error, match="also an input"):
        firstdiff.explain(tmp_path / "packet", evidence=tmp_path / "packet")
