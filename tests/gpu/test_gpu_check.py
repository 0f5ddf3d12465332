"""The runner of `make gpu-check`."""

import os
import sys
import time

import check
import pytest

TESTS = """
import os, signal, pytest
def test_fails(): assert False
def test_crashes(): os.kill(os.getpid(), signal.SIGKILL)
def test_passes(): pass
def test_skips(): pytest.skip("no such thing")
"""


def checks(seconds=300):
    return check.Checks({**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}, time.monotonic() + seconds, 300)


def test_it_goes_on_after_a_failure_and_a_crash(tmp_path):
    (tmp_path / "test_some.py").write_text(TESTS)
    runner = checks()
    runner.run_tests([tmp_path / "test_some.py"])
    assert [(row.name.partition("::")[2], row.outcome) for row in runner.rows] == [
        ("test_fails", "FAILED"),
        ("test_crashes", "FAILED: pytest ended"),
        ("test_passes", "passed"),
        ("test_skips", "skipped: no such thing"),
    ]
    assert "::test_fails" in check.table(runner.rows) and "::test_passes" not in check.table(runner.rows)


def test_what_hangs_is_ended_and_what_has_no_time_is_told():
    runner = checks(seconds=0)
    runner.run("hangs", [sys.executable, "-c", "import signal; signal.pause()"], limit=0.01)
    runner.run_tests(check.GPU_TESTS[:1])
    assert [row.outcome for row in runner.rows] == [check.TIMED_OUT, check.NO_TIME]


def test_it_runs_every_file_that_needs_a_gpu():
    assert sorted(check.GPU_TESTS) == sorted(check.HERE.glob("test_on_gpu*.py"))


def test_zlib_is_taken_from_a_folder(tmp_path):
    with pytest.raises(SystemExit, match="there is no zlib"):
        check.zlib_options(tmp_path)
    for name in ("zlib.h", "libz.so.1"):
        (tmp_path / name).touch()
    assert check.zlib_options(tmp_path) == [f"-DZLIB_INCLUDE_DIR={tmp_path}", f"-DZLIB_LIBRARY={tmp_path}/libz.so.1"]
