"""torch.compile makes the same graphs, as often, and they give the same results."""

import pickle
from pathlib import Path

import pytest

from support import jobs
from support.trace_reader import read_process

SCRIPT = Path(__file__).with_name("scripts") / "compiled.py"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compiled")
    done = jobs.run(*jobs.python(SCRIPT, folder / "plain", folder / "block", folder / "light"))
    assert done.returncode == 0, done.stderr
    jobs.record(folder / "command", jobs.python(SCRIPT, folder / "whole"))
    return folder


def test_graphs_and_results_stay_the_same_with_no_more_breaks(folder):
    plain, *in_blocks = pickle.loads((folder / "plain").read_bytes())
    (in_the_command,) = pickle.loads((folder / "whole").read_bytes())
    for recorded in (*in_blocks, in_the_command):
        for way, (graphs, breaks, weights) in plain.items():
            assert recorded[way][::2] == (graphs, weights), way
            assert recorded[way][1] <= breaks, way


@pytest.mark.parametrize("run", ["block", "command"])
def test_steps_and_compiled_regions_are_recorded(folder, run):
    process = read_process(folder / run)
    assert [summary["ending"] for summary in process.summaries.values()].count(1) == 12
    for step in range(12):
        assert {"forward", "backward"} <= {op.phase for op in process.find(kind="region", step=step)}
        assert {"0.weight"} <= {op.name for op in process.find(role="parameter", step=step)}
        assert process.summaries[step]["unreadable"] == 0


def test_the_light_level_marks_the_same_state(folder):
    full, light = read_process(folder / "block"), read_process(folder / "light")
    assert {op.kind for op in light.ops} == {"mark"}
    for step in range(12):
        assert light.summaries[step]["digests"][1:3] == full.summaries[step]["digests"][1:3] != [0, 0]


@pytest.mark.parametrize("run", ["block", "command"])
def test_the_ops_of_the_compiler_are_left_out(folder, run):
    ops = [op for op in read_process(folder / run).ops if op.kind != "reseed"]
    assert [op.name for op in ops if any(frame.file.endswith("convert_frame.py") for frame in op.stack)] == []
