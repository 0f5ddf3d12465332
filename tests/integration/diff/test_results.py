"""The results besides training state: final models, and what is saved, read out or watched."""

import copy
import gc
import io
import itertools
import signal
import weakref

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from scenario import STEPS, adam, batches, learn, mlp, scenario
from torch import nn
from torch.nn import functional as F

import firstdiff
from firstdiff._record import results

clock = itertools.count(1)


def trained(model=None, steps=STEPS, after_step=lambda model: None):
    model, (inputs, labels) = model or mlp(), batches(steps)
    optimizer = adam(model)
    for x, y in zip(inputs, labels, strict=True):
        learn(optimizer, model(x), y)
        after_step(model)
    return model


@torch.no_grad()
def score(model, batch=0):
    inputs, labels = batches()
    return F.cross_entropy(model(inputs[batch]), labels[batch])


# Final models.


@scenario("training state agrees, but the final 2.bias of Sequential does not; the runs first differ")
def test_a_local_model_is_changed_after_training(bad):
    model = trained()
    model[2].bias.data.clamp_(max=0.0 if bad else 0.1)  # finds: argument at step 5


@scenario("the final weight")
def test_a_model_with_a_finalizer_of_its_own(bad):
    freed = []

    class Closing:
        def __del__(self):
            freed.append(True)

    class Layer(Closing, nn.Linear):
        pass

    model = trained(Layer(8, 4))
    model.weight.data.mul_(0.5 if bad else 0.25)  # finds: argument at step 5
    del model
    assert freed == [True]


@scenario("the final 0.weight")
def test_an_untouched_copy_does_not_hide_the_change(bad):
    model = trained()
    if bad:
        spare = copy.deepcopy(model)
        model[0].weight.data.round_()  # finds: code_path at step 5
        del spare


@scenario("the final")
def test_a_model_that_the_collector_takes_in_other_steps(bad):
    gc.disable()
    try:
        teacher = nn.Linear(8, 4)
        teacher.weight.data.mul_(3 if bad else 2)  # finds: argument at step 0
        teacher.cycle = [teacher]
        del teacher
        steps = itertools.count()
        trained(after_step=lambda _: next(steps) == (3 if bad else 1) and gc.collect(1))
    finally:
        gc.enable()


@scenario()
def test_copies_and_views_of_a_model_on_other_schedules(bad):
    steps, views = itertools.count(1), []

    def evaluate(model):
        step = next(steps)
        if step % (4 if bad else 2) == 1:
            score(copy.deepcopy(model))
        views.append(copy.copy(model[0]))
        if step == (3 if bad else 2):
            views.clear()

    trained(after_step=evaluate)


@scenario()
def test_a_module_that_was_never_initialised(bad):
    torch.full((64, 64), float(bad))
    nn.utils.skip_init(nn.Linear, 64, 64)
    trained()


def test_a_model_from_before_the_recording_counts_only_if_it_is_used(recorded):
    leftover = nn.Linear(3, 3)
    first = recorded(trained)
    leftover.weight.data.add_(1)
    assert firstdiff.diff(first, recorded(trained)).verdict == "identical"
    runs = [recorded(lambda: (trained(), leftover.weight.data.add_(1))) for _ in range(2)]
    assert firstdiff.diff(*runs).verdict == "diverged"


def test_a_model_is_freed_on_time_and_its_other_bases_are_finalized(recorded):
    closed = []

    class Resource:
        def __del__(self):
            closed.append(True)

    class Model(nn.Linear, Resource):
        pass

    def job():
        model = Model(2, 2)
        weight = weakref.ref(model.weight)
        del model
        assert (weight(), closed) == (None, [True])

    recorded(job)


def test_an_interruption_while_a_model_is_freed_reaches_the_job(recorded, monkeypatch):
    def job():
        model, spare = mlp(), nn.Linear(2, 2)
        with monkeypatch.context() as patch:
            patch.setattr(results, "_own_tensors", lambda _: signal.raise_signal(signal.SIGUSR1))
            del spare
        with pytest.raises(KeyboardInterrupt):
            model(torch.ones(8))

    earlier = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        recorded(job)
    finally:
        signal.signal(signal.SIGUSR1, earlier)


# What is saved.

SAVERS = {
    "torch": lambda state, folder: torch.save(state, io.BytesIO()),
    "legacy": lambda state, folder: torch.save(state, io.BytesIO(), _use_new_zipfile_serialization=False),
    "safetensors": lambda state, folder: safetensors.torch.save_file(state, folder / "model.safetensors"),
    "distributed": lambda state, folder: dcp.save(state, checkpoint_id=folder / str(next(clock))),
}


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("saver", SAVERS)
def test_what_is_saved_counts_however_it_is_saved(recorded, tmp_path, saver):
    def job(save, scale):
        save({"head": trained(steps=1)[2].weight.detach() * scale}, tmp_path)

    plain = recorded(job, SAVERS["torch"], 2)
    assert firstdiff.diff(plain, recorded(job, SAVERS[saver], 2)).verdict == "identical"
    report = firstdiff.diff(plain, recorded(job, SAVERS[saver], 3))
    assert [finding.cause for finding in report.findings] == ["argument"]
    assert report.raw["differing_result"].startswith("the tensor head that is saved at test_results.py")


@scenario("the tensor history.norms.1. that is saved")
def test_a_tensor_deep_in_a_saved_object(bad):
    history, model = History(), trained()
    history.norms = [model[0].weight.norm(), model[0].bias.norm(1 if bad else 2)]  # finds: argument at step 5
    history.itself = history
    torch.save({"history": history}, io.BytesIO())


class History:
    pass


@scenario()
def test_more_checkpoints_and_a_list_in_another_order(bad):
    model = trained(after_step=lambda model: bad and torch.save(model.state_dict(), io.BytesIO()))
    weights = [weight.detach() for weight in model.parameters()]
    for each in ([[2 * weight for weight in weights]] if bad else []) + [weights[:: -1 if bad else 1]]:
        torch.save(each, io.BytesIO())


# What is read out.


@pytest.mark.parametrize("read", [torch.Tensor.tolist, torch.Tensor.numpy, str, lambda x: float(x[0, 0])])
def test_what_is_read_out_counts_however_it_is_read(recorded, read):
    def job(temperature):
        model = trained(steps=1).requires_grad_(False)
        read((model(batches()[0][0]) / temperature).softmax(-1))

    report = firstdiff.diff(recorded(job, 1.5), recorded(job, 2.5))
    assert [finding.cause for finding in report.findings] == ["argument"]
    assert "training state agrees, but the value that is read out at test_results.py" in " ".join(str(report).split())


def test_an_edited_line_is_the_same_place_and_another_figure_is_not(recorded):
    def old():
        score(trained(), 0).item()

    def edited():
        score(trained(), batch=1).item()

    def other():
        trained()[0].weight.norm().item()

    assert firstdiff.diff(recorded(old), recorded(edited)).verdict == "diverged"
    assert firstdiff.diff(recorded(old), recorded(other)).verdict == "identical"


@scenario()
def test_more_logging_through_the_same_line(bad):
    def log(model):
        for batch in (2, 0, 1) if bad else (0, 1):
            score(model, batch).item()

    trained(after_step=log)


@scenario()
def test_figures_that_no_weight_has_touched(bad):
    trained(after_step=lambda _: (batches()[1].sum() / next(clock)).item())


@scenario()
def test_clock_readings_that_are_packed_beside_results(bad):
    total, table = torch.zeros(2), torch.zeros(3, 2)

    def log(model):
        total.add_(torch.stack([score(model), torch.tensor(float(next(clock)))]))
        table[:, 0] = score(model)
        table[:, 1] = next(clock)
        (table.double() / 2).tolist()
        table[0, 1].item()

    trained(after_step=log)
    (total / STEPS).tolist()


@scenario()
def test_a_clock_reading_does_not_hide_what_lies_beside_it(bad):
    loss = score(trained()) * (3 if bad else 2)  # finds: argument at step 5
    torch.stack([loss, torch.tensor(float(next(clock)))]).tolist()


@scenario()
def test_a_number_that_replaces_part_of_a_result(bad):
    weight = trained()[2].bias.detach().clone()
    weight[0] = -2.0 if bad else -1.0  # finds: input at step 5
    weight.tolist()


# What is watched.


@scenario("training state agrees, but the watched mask does not")
def test_a_watched_tensor_need_not_come_from_weights(bad):
    mask = torch.ones(4, 4).tril(1 if bad else 0)  # finds: argument at step 0
    firstdiff.watch("mask", mask)
    trained()


def test_a_tensor_that_one_run_watches_is_not_passed(recorded):
    runs = recorded(trained), recorded(trained, after_step=lambda model: firstdiff.watch("score", score(model)))
    report = firstdiff.diff(*runs)
    assert report.verdict == "inconclusive" and "Only run B watches score in step 1" in report.warnings[0]
    assert firstdiff.diff(*runs, ignore=["score"]).verdict == "identical"


def test_watch_takes_only_tensors_and_breaks_no_graph(recorded):
    with pytest.raises(firstdiff.Error, match="given 'loss' and a float"):
        firstdiff.watch("loss", 0.5)

    @torch.compile(backend="eager", fullgraph=True)
    def double(x):
        firstdiff.watch("x", x)
        return 2 * x

    recorded(double, torch.ones(2))


def test_a_result_without_a_fingerprint_is_not_passed(recorded):
    def job():
        trained(steps=1)
        firstdiff.watch("packed", torch.empty(4, dtype=torch.uint8).view(torch.bits8))

    report = firstdiff.diff(recorded(job), recorded(job))
    assert report.verdict == "inconclusive" and "the watched packed" in report.warnings[0]
    assert "saw 100%" not in str(report)


# Tensors outside modules.


def descend(order, rate=0.1, gain=1.0):
    tensors = {name: torch.randn(8, 8, generator=torch.Generator().manual_seed(ord(name))) for name in "abc"}
    optimizer = torch.optim.Adam([tensors[name].requires_grad_() for name in order], rate)
    for x, y in zip(*batches(), strict=True):
        learn(optimizer, (x * gain @ tensors["a"]).tanh() @ tensors["b"] @ tensors["c"], y)


def test_tensors_of_one_shape_pair_by_value_in_any_order(recorded):
    plain = recorded(descend, "abc")
    assert firstdiff.diff(plain, recorded(descend, "cab")).verdict == "identical"
    (finding,) = firstdiff.diff(plain, recorded(descend, "cab", gain=1.5)).findings
    assert (finding.cause, finding.a.op) == ("argument", "aten::mul")


def test_a_tensor_that_one_optimizer_lacks(recorded):
    runs = recorded(descend, "abc"), recorded(descend, "ac")
    for report in (firstdiff.diff(*runs), firstdiff.diff(*runs[::-1])):
        assert [(finding.cause, finding.step) for finding in report.findings] == [("code_path", 0)]


def test_a_trained_parameter_without_a_counterpart_is_not_passed(recorded):
    def job(has_probe):
        model, probe = mlp(), nn.Linear(8, 2)
        optimizer = adam(nn.ModuleList([model, probe]) if has_probe else model)
        for x, y in zip(*batches(), strict=True):
            if has_probe:
                probe(x).sum().backward()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
            optimizer.zero_grad()

    assert firstdiff.diff(recorded(job, False), recorded(job, True)).verdict != "identical"


# Other levels.


def exported(scale, kind):
    def export(model):
        weight = model[0].weight.detach() * scale
        if kind == "saved":
            torch.save(weight, io.BytesIO())
        elif kind == "watched":
            firstdiff.watch("weight", weight)

    model = trained(after_step=export)
    if kind == "final":
        model[0].weight.data.mul_(scale)


@pytest.mark.parametrize("kind", ["final", "saved", "watched"])
@pytest.mark.parametrize("options", [{"level": "light"}, {"last": 2}], ids=str)
def test_results_count_in_light_runs_and_flight_recorders(tmp_path, options, kind):
    for name, scale in (("a", 2), ("again", 2), ("b", 3)):
        with firstdiff.record(tmp_path / name, **options):
            exported(scale, kind)
    assert firstdiff.diff(tmp_path / "a", tmp_path / "again").verdict == "identical"
    assert firstdiff.diff(tmp_path / "a", tmp_path / "b").verdict == "diverged"


def test_a_light_run_says_that_it_sees_nothing_that_is_read_out(tmp_path):
    for name, batch in (("a", 0), ("b", 1)):
        with firstdiff.record(tmp_path / name, level="light"):
            score(trained(), batch).item()
    assert "nothing that is read out" in " ".join(str(firstdiff.diff(tmp_path / "a", tmp_path / "b")).split())


def test_a_checkpoint_that_differs_in_a_dropped_step_is_not_passed(tmp_path):
    for name, scale in (("a", 2), ("b", 3)):
        with firstdiff.record(tmp_path / name, last=2):
            torch.save(torch.ones(2) * scale, io.BytesIO())
            trained()
    report = firstdiff.diff(tmp_path / "a", tmp_path / "b")
    assert report.verdict == "inconclusive" and "do not save the same tensors" in report.warnings[0]


def test_at_boundaries_only_a_number_leaves_these_results_out(recorded):
    saved, watched = ([recorded(exported, scale, kind) for scale in (2, 3)] for kind in ("saved", "watched"))
    assert "what is saved or read out were not compared" in str(firstdiff.diff(*saved, boundaries=True, tolerance=1e-4))
    assert firstdiff.diff(*watched, boundaries=True, tolerance=1e-4).verdict == "inconclusive"
    assert [firstdiff.diff(*runs, boundaries=True).verdict for runs in (saved, watched)] == ["diverged"] * 2


def test_renamed_tensors_that_one_line_saves_for_two_callers_are_compared(recorded):
    def export(prefix, scale, dtype=torch.float16):
        model, (inputs, labels) = mlp(), batches()
        learn(adam(model), model(inputs[0]), labels[0])
        torch.save(
            {prefix + name: (weight * scale).to(dtype) for name, weight in model.state_dict().items()}, io.BytesIO()
        )

    plain = recorded(lambda: export("", 2))
    assert firstdiff.diff(plain, recorded(lambda: export("module.", 2))).verdict == "identical"
    assert firstdiff.diff(plain, recorded(lambda: export("module.", 3))).verdict == "diverged"
    assert firstdiff.diff(plain, recorded(lambda: export("module.", 2, torch.bfloat16))).verdict == "diverged"


def test_a_model_that_is_trained_by_hand_is_not_paired_with_a_spare_one(recorded):
    def job(is_wrapped):
        spares, (inputs, labels) = [mlp(seed=1) for _ in range(1 + is_wrapped)], batches()
        model = nn.Sequential(mlp()) if is_wrapped else mlp()
        F.cross_entropy(model(inputs[0]), labels[0]).backward()
        for weight in model.parameters():
            weight.data.sub_(weight.grad)
        return spares

    report = firstdiff.diff(recorded(job, False), recorded(job, True))
    assert report.verdict == "identical", str(report)


@scenario()
def test_the_final_model_is_not_the_one_from_before_a_restart(bad):
    (inputs, labels), models = batches(), [mlp()]
    for step in range(3):
        if bad and step == 1:
            models.append(copy.deepcopy(models[0]))
        learn(torch.optim.SGD(models[-1].parameters(), lr=0.1), models[-1](inputs[step]), labels[step])
    if bad:
        models[-1][0].weight.data.mul_(0.5)  # finds: code_path at step 3


def test_saves_after_other_numbers_of_passes_are_not_paired_where_no_step_ends(recorded):
    def job(is_early):
        model, (inputs, labels) = mlp(), batches()
        for step in range(3):
            F.cross_entropy(model(inputs[step]), labels[step]).backward()
            model[0].weight.data.sub_(model[0].weight.grad)
            if is_early and step == 0:
                torch.save(model.state_dict(), io.BytesIO())
            if not is_early and step == 1:
                torch.save(dict(model.state_dict()), io.BytesIO())

    assert firstdiff.diff(recorded(job, False), recorded(job, True)).verdict == "identical"


@scenario("the state of the default generator, and it differs: run B made 1 draw")
def test_a_checkpoint_with_another_state_of_the_generator(bad):
    model = trained()
    if bad:
        torch.rand(2)
    torch.save([model.state_dict(), torch.get_rng_state()], io.BytesIO())  # finds: random at step 5


@scenario("the state of a generator.* confidence: low")
def test_a_checkpoint_with_another_state_of_a_generator_of_its_own(bad):
    trained()
    torch.save(torch.Generator().manual_seed(int(bad)).get_state(), io.BytesIO())  # finds: random at step 5
