"""The library writes what docs/internals/trace-format.md says, and the sample of format 1 holds all of it."""

from collections import Counter

import pytest
import torch
from workloads import convolution, train

import firstdiff
from support import DATA, jobs, trace_reader
from support.trace_reader import DTYPES, KINDS, ROLES, Process, hash_bytes, mix, read_process, read_run

SAMPLE = DATA / "format-1"


def test_the_sample_holds_every_kind_of_record():
    (process,) = read_run(SAMPLE)
    accesses = [access for op in process.ops for access in op.accesses]
    assert {op.kind for op in process.ops} == set(KINDS)
    assert {op.role for op in process.ops} == set(ROLES[:13])
    assert {op.phase for op in process.ops} == set(trace_reader.PHASES)
    assert {op.collective.pattern for op in process.find(kind="launch")} == set(trace_reader.PATTERNS)
    assert {access.use for access in accesses} == set(trace_reader.USES)
    assert {access.evidence for access in accesses} == set(trace_reader.EVIDENCE)
    op = process.one("sample::scale", kind="compute")
    assert op.arguments == {"factor": [0.5], "dims": [0, -1], "keep": [True], "mode": ["tanh"]}
    assert op.writes[0].digest == firstdiff.fingerprint(torch.arange(1, 7) / 2).digest
    assert op.stack == (("/sample/train.py", "main", 2), ("/sample/train.py", "<module>", 3))
    (launch,) = map(Process, SAMPLE.glob("launch-*"))
    assert (launch.facts["launch.host"], launch.facts["launch.directory"]) == ("sample-host", "/sample")


def test_the_sample_of_streams_holds_their_order():
    """It has the pattern of test_stream_races.c's `run_deepspeed`, and then a record_stream."""
    sample = SAMPLE.with_name("format-1-streams")
    (process,) = read_run(sample)
    launch, (*_, fill), hold = process.find(kind="launch")[0], process.find("fill"), process.one("record_stream")
    copy = process.ops[launch.serial - 2]
    assert (copy.stream, copy.after, launch.stream, launch.after) == (1, {}, 2, {1: copy.time})
    assert copy.writes[0].memory == launch.reads[0].memory and 0 < copy.writes[0].memory.born < copy.time
    assert hold.accesses[0].memory == fill.writes[0].memory._replace(is_held=True)
    assert (process.summaries[0]["streams"], process.facts["stream.2"]) == (0b110, "side, cuda:0")
    assert [finding["cause"] for finding in jobs.report("races", sample)["findings"]] == ["race"]


def test_the_sample_of_format_2_holds_its_last_steps():
    (process,) = read_run(SAMPLE.with_name("format-2"))
    assert (process.version, list(process.summaries), process.facts["record.last"]) == (2, [0, 1, 2, 3], "2")
    assert [(op.step, op.serial) for op in process.find("sample::update")] == [(2, 5), (3, 7)]


def test_the_sample_of_format_3_holds_each_kind_of_result():
    sample = SAMPLE.with_name("format-3")
    (process,) = read_run(sample)
    results = process.find(step=1)
    assert (process.version, [op.role for op in results]) == (3, ["saved", "read out", "watched", "final"])
    assert [op.traits for op in results] == [0, 0, 0, 128]
    assert process.summaries[1]["digests"][ROLES.index("read out")] == term_of(results[1], results[1].reads[0])
    assert firstdiff.diff(sample, sample).verdict == "identical"


def test_every_level_writes_format_3(tmp_path):
    for name, options in (("full", {}), ("light", {"level": "light"}), ("last", {"last": 2})):
        with firstdiff.record(tmp_path / name, **options):
            train(steps=4)
    full, light, last = (read_process(tmp_path / name) for name in ("full", "light", "last"))
    assert (full.version, light.version, last.version) == (3, 3, 3)
    assert [op.name for op in last.find(step=3)] == [op.name for op in full.find(step=3)] and not last.find(step=1)


def digest_of(access):
    if access.values is None:
        return access.digest
    return firstdiff.fingerprint(torch.tensor(list(access.values)).byte().view(getattr(torch, access.dtype))).digest


def term_of(op, access):
    key = mix(0, DTYPES.index(access.dtype))
    for dim, size in enumerate(access.shape):
        key = mix(key, size)
        if access.global_shape:
            key = mix(mix(key, access.global_shape[dim]), access.global_offset[dim])
    return mix(mix(hash_bytes(op.name.encode()), key), digest_of(access) if 0 not in access.shape else 0)


@pytest.mark.parametrize("source", ["sample", "recording"])
def test_summaries_follow_from_the_ops(recorded, source):
    process = read_run(SAMPLE)[0] if source == "sample" else read_process(recorded(train, convolution))
    assert set(process.summaries) == {op.step for op in process.ops}
    for step, summary in process.summaries.items():
        ops, digests = process.find(step=step), Counter()
        for op in ops:
            for access in op.reads if op.role else op.writes:
                digests[op.role] += 0 if access.content is None else term_of(op, access)
        assert summary["digests"] == [
            digests[role] % 2**64 for role in ROLES if process.version > 2 or role in ROLES[:13]
        ]
        assert summary["kinds"] == sum({1 << KINDS.index(op.kind) for op in ops})
        assert summary["roles"] == sum({1 << ROLES.index(op.role) for op in ops if op.role})
        assert summary["computed"] == sum(op.kind not in ("view", "allocate", "mark") for op in ops)
        assert summary["unreadable"] == sum(access.evidence == "unreadable" for op in ops for access in op.accesses)
        assert summary["launches"] == sum(op.collective.visible_wait for op in ops if op.collective)
