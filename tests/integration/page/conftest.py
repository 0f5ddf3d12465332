"""Recorded runs and a browser, which the tests of the page and the timeline share."""

import itertools
import os
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

import firstdiff
from support import jobs

from .training import train

HERE = Path(__file__).parent


@pytest.fixture(scope="session")
def runs(tmp_path_factory):
    """A plain run and one with two faults, and the losses that each job saw."""
    folder = tmp_path_factory.mktemp("runs")
    losses = []
    for name, faults in (("good", ()), ("bad", ("rate", "scale"))):
        with firstdiff.record(folder / name):
            losses.append(train(faults))
    return SimpleNamespace(good=folder / "good", bad=folder / "bad", losses=losses)


@pytest.fixture(scope="session")
def two_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks") / "run"
    jobs.record(folder, jobs.python(HERE / "two_ranks.py", ranks=2))
    return folder


@pytest.fixture(scope="session")
def large_runs(tmp_path_factory):
    """Makes two runs of a given size through the C API. The second has a fault on its last rank."""
    folder = tmp_path_factory.mktemp("large")
    package = Path(firstdiff.__file__).parent
    library = [f"-I{package}/include", f"-L{package}/lib", f"-Wl,-rpath,{package}/lib", "-lfirstdiff"]
    subprocess.run(["cc", "-O1", HERE / "many_ranks.c", "-o", folder / "write", *library], check=True)

    def make(ranks, steps, ops):
        pair = [folder / f"{side}-{ranks}-{steps}-{ops}" for side in "ab"]
        for run, fault in zip(pair, ([], [ranks - 1]), strict=True):
            if not run.exists():
                subprocess.run([folder / "write", run, *map(str, [ranks, steps, ops, *fault])], check=True)
        return pair

    return make


@pytest.fixture
def write(tmp_path):
    """Runs a command with --html or --perfetto, and returns the file."""
    numbers = itertools.count()

    def run(option, *words):
        path = tmp_path / f"{next(numbers)}.{'html' if option == '--html' else 'json'}"
        done = jobs.run("firstdiff", *words, option, path)
        assert f"wrote {path}" in done.stderr, done.stderr
        return path

    return run


@pytest.fixture(scope="package")
def browser():
    from playwright.sync_api import sync_playwright

    program = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("google-chrome")
    if not program:
        pytest.skip("no browser: install chromium, or name one in $CHROMIUM")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def visit(browser):
    """Opens a page. The test fails if it writes to the console, opens a dialog or asks for anything."""
    complaints = []

    def open_page(path, **options):
        page = browser.new_page(**options)
        page.set_default_timeout(20_000)
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", lambda error: complaints.append(error.stack))
        page.on("dialog", lambda dialog: (complaints.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda request: request.url == path.as_uri() or complaints.append(request.url))
        page.goto(path.as_uri())
        return page

    yield open_page
    for context in browser.contexts:
        context.close()
    assert not complaints
