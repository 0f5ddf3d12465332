"""The timeline, as Perfetto's trace processor reads it."""

import json

import pytest

from support import jobs

from .trace_processor import TraceProcessor, serving_engine
from .training import RATE_STEP, SCALE_STEP, STEPS

SLICES = "slice join thread_track on track_id = thread_track.id join thread using (utid) join process using (upid)"


@pytest.fixture
def load(browser):
    """Fails if the processor drops or doubts any event."""
    with serving_engine() as address, browser.new_page() as page:

        def load_trace(path):
            page.goto(address)
            trace = TraceProcessor(page, path)
            assert trace.rows("name, value", "stats where value > 0 and severity != 'info'") == []
            return trace

        yield load_trace


def events(path):
    return json.loads(path.read_text())["traceEvents"]


def test_two_runs(load, write, runs):
    path = write("--perfetto", "diff", runs.good, runs.bad)
    trace = load(path)
    assert trace.rows("count", "(select count(*) as count from slice)") == [
        [sum(event["ph"] in "Xi" for event in events(path))]
    ]
    lanes = ["rank 0, run A", "rank 0, run B"]
    steps = trace.rows("process.name, slice.name", f"{SLICES} where depth = 0 and thread.name = 'ops'")
    assert sorted(steps) == [[lane, f"step {step}"] for lane in lanes for step in range(STEPS)]

    [tanh], *_ = trace.rows("id", "slice where name = 'aten::tanh'")
    enclosing = trace.rows("depth, name", f"ancestor_slice({tanh})")
    assert [name for _, name in sorted(enclosing)] == ["step 0", "forward", "mlp", "mlp.1"]

    ends = "flow join slice a on a.id = slice_out join slice b on b.id = slice_in"
    flows = trace.rows("a.category, a.name = b.name and a.ts = b.ts and a.track_id != b.track_id", ends)
    assert flows == [["op", 1]] * (len(trace.rows("id", "slice where category = 'op'")) // 2)

    at_markers = (
        "slice m join slice op on op.ts = m.ts and op.category = 'op' join slice step on step.category = 'step'"
    )
    marked = trace.rows(
        "m.name, op.name, step.name",
        f"{at_markers} and m.ts - step.ts between 0 and step.dur where m.category = 'origin'",
    )
    assert set(map(tuple, marked)) == {
        ("origin 1: argument", "aten::add_", f"step {RATE_STEP}"),
        ("origin 2: argument", "aten::mul", f"step {SCALE_STEP}"),
    }

    [[largest]] = trace.rows(
        "error", "(select max(extract_arg(arg_set_id, 'args.relative_error')) as error from slice)"
    )
    assert largest > 1

    statuses = trace.rows("name, ts", "slice where category = 'status'")
    assert {name for name, _ in statuses} == {"equal values", "within rounding", "different"}
    first_marker = min(trace.rows("ts", "slice where category = 'origin'"))[0]
    assert 0 <= first_marker - min(ts for name, ts in statuses if name != "equal values") < 100_000


def test_one_run_with_a_race_in_a_compressed_file(load, two_ranks, tmp_path):
    path = tmp_path / "timeline.json.gz"
    jobs.run("firstdiff", "races", two_ranks, "--perfetto", path)
    assert path.read_bytes().startswith(b"\x1f\x8b")
    trace = load(path)
    assert {name for [name] in trace.rows("process.name", f"{SLICES} where slice.name = 'racing'")} == {
        "rank 0",
        "rank 1",
    }
    assert trace.rows("name", "slice where category = 'origin'") == [["origin 1: race"]]


def test_replicas_are_paired_across_ranks(load, write, two_ranks):
    trace = load(write("--perfetto", "replicas", two_ranks))
    assert sorted(trace.rows("process.name", f"{SLICES} where slice.name = 'origin 1: missing_sync'")) == [
        ["rank 0"],
        ["rank 1"],
    ]
    assert len(trace.rows("flow.id", "flow join slice on slice.id = slice_in where name = 'aten::addmm'")) == 4


def test_evidence_with_no_trace_has_its_findings(write, runs, tmp_path):
    jobs.run("firstdiff", "diff", runs.good, runs.bad, "--evidence", tmp_path / "packet.txt")
    findings = jobs.report("explain", tmp_path / "packet.txt")["findings"]
    found = events(write("--perfetto", "explain", tmp_path / "packet.txt"))
    assert findings
    assert {event["args"]["summary"] for event in found if event["ph"] == "i"} == {each["summary"] for each in findings}


def test_a_large_run_keeps_every_rank_and_its_origin(write, large_runs):
    path = write("--perfetto", "diff", *large_runs(ranks=64, steps=8, ops=2000))
    assert path.stat().st_size < 100_000_000
    with path.open() as lines:
        wanted = (line for line in lines if '"process_name"' in line or '"ph": "i"' in line)
        found = [json.loads(line.lstrip(",")) for line in wanted]
    lanes = {event["pid"]: event["args"]["name"] for event in found if event["ph"] == "M"}
    assert len(lanes) == 128
    assert [lanes[event["pid"]] for event in found if event["name"].startswith("origin 1:")] == [
        "rank 63, run A",
        "rank 63, run B",
    ]
