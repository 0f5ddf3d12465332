"""Help, and every way of typing a command wrongly."""

import re
import subprocess
import sys

import pytest
from console import assert_trouble

from support.jobs import run_firstdiff

COMMANDS = [
    "record",
    "diff",
    "check",
    "audit",
    "replicas",
    "races",
    "rollouts",
    "confirm",
    "explain",
    "guard",
    "show",
    "doctor",
    "demo",
]


def test_help_lists_each_command_with_an_example():
    done = run_firstdiff("--help")
    assert done.returncode == 0
    assert re.findall(r"^  (\w+)  ", done.stdout, re.MULTILINE) == COMMANDS
    assert set(re.findall(r"^  firstdiff (\w+)", done.stdout, re.MULTILINE)) == set(COMMANDS)


def test_no_words_is_trouble_and_shows_the_help():
    done = run_firstdiff()
    assert (done.returncode, done.stdout, done.stderr) == (2, "", run_firstdiff("-h").stdout)


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_takes_every_option_that_its_help_names(command):
    done = run_firstdiff(command, "--help")
    assert done.returncode == 0
    assert done.stdout == run_firstdiff("help", command).stdout
    assert f"firstdiff {command}" in done.stdout.partition("Example")[2]
    assert max(map(len, done.stdout.splitlines())) <= 100
    options = re.findall(r"^  (?:-\w, )?(--[\w-]+)( \S)?", done.stdout, re.MULTILINE)
    assert options
    for option, takes_value in options:
        value = ["1:2" if "step" in option else "1"] if takes_value else []
        assert run_firstdiff(command, option, *value, "--help").stdout == done.stdout


def test_the_module_and_the_binary_give_one_version():
    version = run_firstdiff("--version").stdout
    assert re.fullmatch(r"firstdiff \d+\.\d+\.\d+\n", version)
    assert subprocess.check_output([sys.executable, "-m", "firstdiff", "--version"], text=True) == version


@pytest.mark.parametrize(
    ("words", "phrase"),
    [
        ("recrod", "did you mean 'record'?"),
        ("frobnicate", "unknown command 'frobnicate'"),
        ("help frobnicate", "unknown command"),
        ("--json diff a b", "options go after a command"),
        ("diff a b --tolerence=1", "did you mean --tolerance?"),
        ("diff a b -x", "no option -x"),
        ("diff a b --json=yes", "--json takes no value"),
        ("diff a b --ignore", "--ignore needs a value"),
        ("diff a", "two runs"),
        ("diff a b c", "'c' is one too many"),
        ("diff a b --tolerance -1", "relative error"),
        ("diff a b --tolerance nan", "relative error"),
        ("diff a b --tolerance 1%", "relative error"),
        ("diff a b --offset 1.5", "whole number"),
        ("diff a b --offset 99999999999999999999", "whole number"),
        ("races a --tolerance 1", "no option --tolerance"),
        ("record -- true", "-o RUN"),
        ("record -o -- true", "--output needs a value"),
        ("record -o run", "needs a command"),
        ("record -o run --steps 5 -- true", "A:B"),
        ("record -o run --steps -1:3 -- true", "A:B"),
        ("record -o run --steps 1:2:3 -- true", "A:B"),
        ("record -o run --steps 3:3 -- true", "holds no step"),
        ("check --json", "needs a command"),
        ("audit --sample 0 -- true", "above 0"),
        ("audit --sample 150% -- true", "above 0"),
        ("audit --sample 1x -- true", "above 0"),
        ("show", "one run"),
        ("show a --rank -1", "from 0"),
        ("show a --nan --ops", "choose one"),
        ("show a --nan --rank 0", "leave out --rank"),
        ("show a --ignore x", "goes with --nan"),
        ("doctor python3", "only options"),
    ],
)
def test_misuse_is_explained_and_touches_nothing(words, phrase, tmp_path):
    assert_trouble(run_firstdiff(*words.split(), cwd=tmp_path), phrase, "--help")
    assert not any(tmp_path.iterdir())
