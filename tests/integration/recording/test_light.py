"""The light level holds a full trace's marks, and no op."""

import copy
import functools

import pytest
import torch
from workloads import checkpointed, convolution, mlp, train

import firstdiff
from support.trace_reader import ROLES, read_process


def both_levels(folder, job):
    for level in ("full", "light"):
        with firstdiff.record(folder / level, level=level):
            job()
    return read_process(folder / "full"), read_process(folder / "light")


def marks_of(process):
    """But for optimizer state, which a light trace has only now and then."""
    return [
        (op.step, op.role, op.name, op.phase, op.module, op.arguments, [(a.content, a.norm) for a in op.accesses])
        for op in process.find(kind="mark")
        if op.role != "optimizer state"
    ]


@pytest.mark.parametrize("workload", [mlp, convolution, functools.partial(checkpointed, use_reentrant=True)])
def test_it_holds_the_marks_of_a_full_trace_and_nothing_else(tmp_path, workload):
    full, light = both_levels(tmp_path, lambda: train(workload, steps=3))
    assert (light.facts["record.level"], full.facts.get("record.level")) == ("light", None)
    assert {op.kind for op in light.ops} == {"mark"}
    trained = [[mark for mark in marks_of(process) if mark[0] < 3] for process in (full, light)]
    assert trained[0] == trained[1]
    assert light.summaries[0]["digests"][1:] == full.summaries[0]["digests"][1:]


def test_optimizer_state_is_marked_now_and_then(tmp_path):
    full, light = both_levels(tmp_path, lambda: train(steps=34))
    assert {op.step for op in light.find(role="optimizer state")} == {0, 32}
    role = ROLES.index("optimizer state")
    assert light.summaries[32]["digests"][role] == full.summaries[32]["digests"][role] != 0


def test_gradients_are_marked_where_no_optimizer_steps(tmp_path):
    def job():
        torch.manual_seed(0)
        _, loss = mlp()
        for _ in range(2):
            loss().backward()
            firstdiff.step()

    full, light = both_levels(tmp_path, job)
    role = ROLES.index("leaf gradient")
    assert light.summaries[1]["digests"][role] == full.summaries[1]["digests"][role] != 0


def test_an_average_of_the_weights_is_marked_and_a_leftover_is_not(tmp_path):
    model, loss = mlp()
    optimizer = torch.optim.SGD(model.parameters())
    average, leftover = torch.nn.ModuleDict({"average": copy.deepcopy(model)}), torch.nn.ModuleDict({"old": mlp()[0]})
    with firstdiff.record(tmp_path, level="light"):
        for _ in range(3):
            loss().backward()
            optimizer.step()
            with torch.no_grad():
                torch._foreach_lerp_(list(average.parameters()), list(model.parameters()), 0.1)
    names = {op.name for op in read_process(tmp_path).find(role="parameter", step=2)}
    assert names >= set(average.state_dict()) and not names & set(leftover.state_dict())


def test_it_keeps_to_the_steps_asked_for(tmp_path):
    with firstdiff.record(tmp_path, level="light", steps="1:"):
        train(steps=3)
    assert {op.step for op in read_process(tmp_path).find(role="gradient")} == {1, 2}


@pytest.mark.parametrize(
    ("option", "problem"),
    [({"level": "heavy"}, "not a level"), *(({"last": last}, "not a number of steps") for last in (0, -1, 2.5, "3"))],
)
def test_bad_options_are_refused(tmp_path, option, problem):
    with pytest.raises(firstdiff.Error, match=problem), firstdiff.record(tmp_path / "run", **option):
        pass
    assert not (tmp_path / "run").exists()
