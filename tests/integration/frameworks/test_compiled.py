"""Inductor, Triton and a C++ extension: recording changes nothing, clean runs agree, and a fault is placed."""

import functools
import importlib.util
from pathlib import Path

import pytest

from support import jobs
from support.audit import audit
from support.trace_reader import read_process

pytestmark = pytest.mark.stacks
SCRIPT = Path(__file__).with_name("compiled_jobs.py")
NEEDS = {"inductor": "torch", "triton": "triton", "extension": "setuptools"}
KERNELS = {"triton": "triton::scale_kernel", "extension": "scaling::scale"}


@pytest.fixture(scope="module")
def runs_of(tmp_path_factory):
    @functools.cache
    def record(kind):
        if not importlib.util.find_spec(NEEDS[kind]):
            pytest.skip(f"needs {NEEDS[kind]}")
        folder = tmp_path_factory.mktemp(kind)
        done = jobs.run(*jobs.python(SCRIPT, kind, folder), env={"TRITON_INTERPRET": "1"} if kind == "triton" else {})
        assert done.returncode == 0, done.stderr
        assert "firstdiff: warning" not in done.stderr
        return folder

    return record


def only_finding(runs, good, bad, *options):
    report = jobs.report("diff", runs / good, runs / bad, *options)
    assert len(report["findings"]) == 1, report
    return report["findings"][0]


@pytest.mark.parametrize("kind", NEEDS)
def test_recording_leaves_the_weights_the_graphs_and_their_breaks_as_they_were(runs_of, kind):
    plain = (runs_of(kind) / "plain.txt").read_text()
    assert "final weights" in plain
    assert (runs_of(kind) / "good.txt").read_text() == plain


@pytest.mark.parametrize(
    ("kind", "a", "b"),
    [
        *((kind, "good", "again") for kind in NEEDS),
        ("inductor", "awkward", "awkward_again"),
        ("inductor", "boxed", "good"),
    ],
)
def test_clean_runs_are_identical_and_every_value_has_its_writer(runs_of, kind, a, b):
    runs = runs_of(kind)
    report = jobs.report("diff", runs / a, runs / b)
    assert (report["verdict"], report["warnings"]) == ("identical", [])
    assert (report["coverage"]["share"], report["coverage"]["has_kernels"]) == (1, True)
    assert jobs.report("races", runs / a)["verdict"] == "identical"
    process = read_process(runs / a)
    assert audit(process) == []
    assert not [op for op in process.find(kind="compute") if any("compile_fx" in frame.file for frame in op.stack)]


@pytest.mark.parametrize(
    ("run", "cause", "step", "phase", "op", "line"),
    [
        ("forward", "operator", 2, "forward", "inductor::cpp_fused_gelu", "hidden = F.gelu"),
        ("backward", "operator", 1, "backward", "inductor::cpp_fused_gelu_gelu_backward", "hidden = F.gelu"),
        ("bug", "argument", 0, "forward", "inductor::cpp_fused_native_layer_norm", "normal = self.norm"),
    ],
)
def test_a_fault_in_a_fused_kernel_is_placed_there(runs_of, run, cause, step, phase, op, line):
    finding = only_finding(runs_of("inductor"), "good", run)
    assert [finding[key] for key in ("cause", "step", "rank", "phase", "module")] == [cause, step, 0, phase, "1"]
    assert finding["b"]["op"].startswith(op)
    assert finding["b"]["user_line"]["source"].startswith(line)


def test_a_fault_in_a_graph_with_a_wrapper_in_cpp_is_placed_at_the_graph(runs_of):
    finding = only_finding(runs_of("inductor"), "boxed", "boxed_bug")
    assert (finding["cause"], finding["module"], finding["b"]["op"]) == ("argument", "1", "inductor::graph")


def test_a_difference_from_outside_is_followed_through_kernels_that_share_memory(runs_of):
    finding = only_finding(runs_of("inductor"), "awkward", "awkward_input")
    assert (finding["cause"], finding["step"], finding["b"]["op"]) == ("input", 1, "aten::lift_fresh")


def test_eager_agrees_with_compiled_within_a_tolerance_unless_there_is_a_fault(runs_of):
    runs = runs_of("inductor")
    assert jobs.report("diff", runs / "eager", runs / "good", "--tolerance", "1e-4")["verdict"] == "identical"
    for run, step in (("bug", 0), ("forward", 2)):
        finding = only_finding(runs, "eager", run, "--tolerance", "1e-4")
        assert (finding["step"], finding["phase"], finding["module"]) == (step, "forward", "1")


@pytest.mark.parametrize("kind", KERNELS)
def test_a_fault_in_a_kernel_that_is_launched_directly_is_placed_there(runs_of, kind):
    slip, factor = (only_finding(runs_of(kind), "good", run) for run in ("slip", "factor"))
    assert (slip["cause"], slip["step"], slip["b"]["op"]) == ("operator", 1, KERNELS[kind])
    assert (factor["cause"], factor["step"]) == ("argument", 0)
    assert factor["summary"] == f"{KERNELS[kind]} is given factor = 2 against 3."


USES_OF_AN_EXTENSION = """
import pickle, sys, torch
from torch._dynamo.utils import counters
sys.path.append(sys.argv[1])
from scaling import scale

class Holder:
    held = pickle.loads(pickle.dumps(scale))

x = torch.ones(8)
compiled = torch.compile(lambda x: Holder().held(x.sin(), x.cos(), 2).tanh(), backend="eager")
print(compiled(x), compiled(x), counters["stats"])
x.requires_grad_().sum().backward()
"""


def test_a_job_can_do_with_an_extension_what_it_could_unrecorded(runs_of, tmp_path):
    command = jobs.python("-c", USES_OF_AN_EXTENSION, runs_of("extension"))
    assert jobs.record(tmp_path / "run", command).stdout == jobs.run(*command).stdout
    calls = read_process(tmp_path / "run").find(KERNELS["extension"])
    assert [[access.slot for access in call.writes] for call in calls] == [["x", "copy", "result"]] * 2
