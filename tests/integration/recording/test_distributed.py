"""Collectives, DDP, FSDP2 and tensor parallelism, on four real ranks."""

import pickle
from pathlib import Path

import pytest
import torch

from support import jobs
from support.audit import audit, content_of, unlinked
from support.trace_reader import PARTIAL, problems_of, read_run

TRAINING = ("ddp", "ddp_with_views_and_a_hook", "uneven_fsdp", "fsdp_and_tensor_parallel")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parallel")
    done = jobs.run(*jobs.python(Path(__file__).with_name("scripts") / "parallel.py", folder, ranks=4))
    assert done.returncode == 0, done.stderr
    return folder / "full"


def results_of(folder, rank):
    return pickle.loads((folder.parent / f"rank-{rank}.pickle").read_bytes())


def test_results_stay_the_same(folder):
    for rank in range(4):
        for name, (plain, full, light) in results_of(folder, rank).items():
            assert plain == full == light != {}, name
            assert problems_of(folder / name) == problems_of(folder.with_name("light") / name) == []


@pytest.mark.parametrize("name", [*TRAINING, "collectives"])
def test_the_trace_accounts_for_every_value(folder, name):
    ranks = read_run(folder / name)
    assert [(process.rank, process.fate) for process in ranks] == [(rank, "finished") for rank in range(4)]
    for process in ranks:
        # The meshes are older than the recording.
        assert set(audit(process)) <= {"aten::as_strided reads memory that no op made"}
        assert {op.thread for op in process.find(kind="launch")} == {0}
        waited = [op.link for op in process.find(kind="wait")]
        assert len(waited) == len(set(waited))


@pytest.mark.parametrize("name", TRAINING)
def test_backward_ops_name_their_forward_ops(folder, name):
    process = read_run(folder / name)[3]
    assert unlinked(process) == []
    op = process.one("aten::tanh_backward", step=2)
    assert (op.module, process.linked(op).name, process.linked(op).step) == ("1", "aten::tanh", 2)
    assert {process.linked(op).name for op in process.find("aten::mm", node="AddmmBackward0")} == {"aten::addmm"}


@pytest.mark.parametrize("name", ["uneven_fsdp", "fsdp_and_tensor_parallel"])
def test_shards_add_up_to_the_whole(folder, name):
    ranks = read_run(folder / name)
    for (role, key), whole in results_of(folder, 0)[name][1].items():
        fields, holders = ({"module": key}, ranks[:2]) if role == "module output" else ({"name": key}, ranks)
        shards = [process.one(role=role, step=2, **fields).reads[0] for process in holders]
        assert {shard.global_shape for shard in shards} == {whole.shape}
        distinct = {(shard.global_offset, shard.shape): shard.digest for shard in shards}
        assert len(distinct) > 1
        assert sum(distinct.values()) % 2**64 == whole.digest, (role, key)


def test_a_shard_that_awaits_a_reduction_says_so(folder):
    outputs = read_run(folder / "partial_output")[0].find(role="model output")
    assert [op.traits & PARTIAL for op in outputs] == [PARTIAL, 0]


def test_facts_say_who_shares_a_parameter(folder):
    facts = read_run(folder / "fsdp_and_tensor_parallel")[2].facts
    assert facts["sharding.Sequential.3.weight"] == "placements=S(0) mesh=dp:2@0,2 root_mesh=dp:2,tp:2@all"
    facts = read_run(folder / "ddp")[2].facts
    group = facts["sharding.Sequential.0.weight"].removeprefix("ddp_group=")
    assert facts[f"group.{group}"] == "0,1,2,3"


def test_ddp_reduces_out_of_sight(folder):
    process = read_run(folder / "ddp")[0]
    launch = process.one("c10d::allreduce_", kind="launch", step=2)
    assert (launch.phase, launch.collective.visible_wait) == ("backward", False)
    assert process.one(kind="wait", link=launch.serial).inferred


def test_a_result_is_fingerprinted_at_the_first_wait(folder):
    for process in read_run(folder / "collectives"):
        launch = process.find("c10d::allreduce_", kind="launch")[0]
        wait = process.one(kind="wait", link=launch.serial)
        assert launch.serial < process.one("aten::eye").serial < wait.serial
        assert launch.collective[2:] == (4, process.rank, -1, 0, 0, True)
        assert (launch.collective.pattern, launch.arguments["reduce_op"]) == ("elementwise", ["SUM"])
        assert launch.reads[0].digest == content_of(torch.full((8,), process.rank + 1.0))
        assert wait.writes[0].digest == content_of(torch.full((8,), 10.0))
        assert not wait.inferred and wait.stack[0].function == "collectives"


def test_each_launch_has_its_group_peer_and_wait(folder):
    ranks = read_run(folder / "collectives")
    for process in ranks:
        launches = {op.collective.pattern: op for op in process.find(kind="launch")}
        assert {op.link for op in process.find(kind="wait", inferred=False)} == {
            op.serial for op in process.find(kind="launch")
        }
        broadcast = launches["broadcast"]
        assert broadcast.collective.peer == 1
        assert [access.use for access in broadcast.accesses] == ["reads" if process.rank == 1 else "destination"]
        sent = ranks[(process.rank - 1) % 4].one("c10d::send", kind="launch")
        assert (sent.collective.peer, sent.collective.tag) == (process.rank, 5)
        assert process.one(kind="wait", link=launches["receive"].serial).writes[0].digest == sent.reads[0].digest
        functional = process.find(kind="launch")[-1]
        pair = "0,1" if process.rank < 2 else "2,3"
        assert (process.facts[f"group.{functional.collective.group}"], functional.arguments["reduce_op"]) == (
            pair,
            ["MAX"],
        )


@pytest.mark.parametrize("name", [*TRAINING, "collectives"])
def test_the_light_level_has_the_same_collectives_and_state(folder, name):
    def launches(process):
        return [
            (op.name, op.phase, op.collective[2:6], [a.content for a in op.reads]) for op in process.find(kind="launch")
        ]

    def results(process):
        return [[access.content for access in op.writes] for op in process.find(kind="wait", inferred=False)]

    for full, light in zip(read_run(folder / name), read_run(folder.with_name("light") / name), strict=True):
        assert {op.kind for op in light.ops} <= {"mark", "launch", "wait"}
        assert launches(light) == launches(full) != []
        assert results(light) == results(full)
        assert {access.evidence for op in light.find(inferred=True) for access in op.writes} <= {"not read"}
        for step in range(3 if name in TRAINING else 0):
            assert light.summaries[step]["digests"][1:4] == full.summaries[step]["digests"][1:4]
            waited = {op.link for op in light.find(kind="wait", step=step)}
            assert {op.serial for op in light.find(kind="launch", step=step, phase="backward")} <= waited
