"""When the hook is compiled again, and how. The compiler is a script, so nothing here takes long."""

import shutil

import pytest

from firstdiff._record import build

COMPILER = """#!/bin/sh
echo "$@" >> {calls}
case "$*" in *{refused}*) echo "error: refused"; exit 1;; esac
while [ "$1" != -o ]; do shift; done
touch "$2"
"""


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    """Installs one that fails when it is given that word. Returns the file that lists its calls."""

    def install(refused):
        script = tmp_path / "c++"
        script.write_text(COMPILER.format(calls=tmp_path / "calls", refused=refused))
        script.chmod(0o755)
        monkeypatch.setenv("CXX", str(script))
        monkeypatch.setenv("FIRSTDIFF_CACHE", str(tmp_path / "cache"))
        return tmp_path / "calls"

    return install


@pytest.mark.parametrize(("header", "matters"), [("diff.h", False), ("record.h", True), ("error.h", True)])
def test_only_a_header_that_the_hook_reaches_makes_it_stale(tmp_path, monkeypatch, compiler, header, matters):
    compiler("nothing")
    monkeypatch.setattr(build, "_HEADERS", shutil.copytree(build._HEADERS, tmp_path / "include"))
    before = build.build_hook()
    with (build._HEADERS / "firstdiff" / header).open("a") as file:
        file.write("\n")
    assert (build.build_hook() != before) == matters


def test_the_whole_of_aten_is_the_fallback(compiler):
    calls = compiler("AT_PER_OPERATOR_HEADERS")
    assert build.build_hook().exists()
    assert ["PER_OPERATOR" in line for line in calls.read_text().splitlines()] == [True] * 3 + [False] * 4


def test_a_failure_quotes_the_compiler(compiler):
    compiler("rarely.cpp")
    with pytest.raises(build.BuildError, match="error: refused"):
        build.build_hook()
