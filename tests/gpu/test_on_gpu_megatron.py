"""Megatron-Core with no shim, on one rank of NCCL: its streams, its tracker's generators and its offload."""

import importlib.util
import json

import pytest
from devices import IS_DOUBLE, computes, needs_gpu

import firstdiff
from support import ROOT, jobs
from support.trace_reader import read_process

pytestmark = [needs_gpu, pytest.mark.skipif(not importlib.util.find_spec("megatron"), reason="needs megatron-core")]
RUN_VARIANTS = ROOT / "tests" / "integration" / "frameworks" / "run_variants.py"
JOBS = ("masters", "loss_scaling", "overlapped", "precision_aware", "offloaded")


def one_rank():
    rendezvous = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": jobs.free_port(), "NCCL_SOCKET_IFNAME": "lo"}
    # On the doubles the norm of the gradients is whatever the memory held.
    return {
        "DEVICE": "cuda",
        "CLIP_GRAD": int(not IS_DOUBLE),
        "RANK": 0,
        "LOCAL_RANK": 0,
        "WORLD_SIZE": 1,
        **rendezvous,
    }


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("megatron")
    done = jobs.run(*jobs.python(RUN_VARIANTS, "megatron_gpt", folder, *JOBS), env=one_rank())
    assert done.returncode == 0 and "firstdiff: warning" not in done.stderr, done.stderr
    return folder


@pytest.mark.parametrize("job", JOBS)
def test_each_update_is_one_step_under_the_models_names(runs, job):
    process = read_process(runs / job / "clean")
    assert not any(summary["unreadable"] for summary in process.summaries.values())
    assert sorted({op.step for op in process.find(role="parameter", phase="optimizer")}) == [0, 1, 2, 3]
    parameters, gradients = ({op.name for op in process.find(role=role, step=1)} for role in ("parameter", "gradient"))
    assert "embedding.word_embeddings.weight" in parameters and gradients == parameters


@pytest.mark.parametrize("job", JOBS)
def test_its_streams_have_no_race(runs, job):
    assert jobs.report("races", runs / job / "clean")["findings"] == []


def test_dropout_draws_from_two_streams_of_the_tracker(runs):
    """Each draw goes on from the last of its own stream, though the other was swapped in between."""
    draws = [op for op in read_process(runs / "masters" / "clean").find("aten::native_dropout") if op.draw]
    streams = [
        [op.draw for op in draws if op.module.endswith("attention_dropout") == is_own] for is_own in (True, False)
    ]
    for stream in streams:
        assert len(stream) > 1 and [draw.before for draw in stream[1:]] == [draw.after for draw in stream[:-1]]
    assert streams[0][0].before != streams[1][0].before


@computes
@pytest.mark.parametrize("job", JOBS)
def test_it_is_unchanged_repeats_itself_and_has_its_fault_placed(runs, job):
    weights = json.loads((runs / "weights-0.json").read_text())[job]
    assert weights["unrecorded"] == weights["clean"] != weights["forward"]
    assert firstdiff.diff(runs / job / "clean", runs / job / "again").verdict == "identical"
    first = firstdiff.diff(runs / job / "clean", runs / job / "forward").findings[0]
    assert (first.cause, first.step, first.module) == ("argument", 2, "decoder.layers.1.mlp.linear_fc1")
