"""What the trace says about one op."""

import io
import struct

import numpy as np
import pytest
import torch

import firstdiff
from support.audit import audit, content_of
from support.trace_reader import COPIES, NONDETERMINISTIC, read_process


@pytest.fixture
def traced(recorded):
    return lambda job: read_process(recorded(job))


def test_an_input_is_read_before_the_op_and_its_output_after(traced):
    before, other = torch.randn(4, 5), torch.randn(5)
    changed = before.clone()
    op = traced(lambda: changed.add_(other, alpha=0.25)).one("aten::add_")
    assert (op.kind, op.overload, op.arguments) == ("compute", "Tensor", {"alpha": [0.25]})
    assert [(read.slot, read.content) for read in op.reads] == [
        ("self", content_of(before)),
        ("other", content_of(other)),
    ]
    (write,) = op.writes
    expected = firstdiff.fingerprint(changed)
    assert (write.storage, write.dtype, write.shape) == (op.reads[0].storage, "float32", (4, 5))
    assert (write.digest, write.sketch, write.norm) == (expected.digest, expected.sketch, expected.norm)
    assert write.largest == changed.abs().max().item()


def test_scalars_of_every_type(traced):
    def job():
        x = torch.ones(2, 3) * 0.1 + 7
        x.sum((0, -1), keepdim=True, dtype=torch.float64)
        torch.nn.functional.gelu(x, approximate="tanh")
        torch.full((1,), 1 - 2j)

    process = traced(job)
    assert process.one("aten::mul").arguments == {"other": [0.1]}
    assert process.one("aten::add").arguments == {"other": [7], "alpha": [1]}
    assert process.one("aten::sum").arguments == {"dim": [0, -1], "keepdim": [True], "dtype": ["float64"]}
    assert process.one("aten::gelu").arguments == {"approximate": ["tanh"]}
    assert process.one("aten::full").arguments["fill_value"] == [1.0, -2.0]


def test_views_share_a_storage_and_read_nothing(traced):
    process = traced(lambda: torch.zeros(4, 6)[1:, 2].fill_(3))
    storage = process.one("aten::zeros").writes[0].storage
    view = process.one("aten::select")
    assert [(a.use, a.storage, a.evidence) for a in view.accesses] == [
        ("base", storage, "not read"),
        ("view", storage, "not read"),
    ]
    (write,) = process.one("aten::fill_").accesses
    assert (write.storage, write.offset, write.shape, write.strides) == (storage, 32, (3,), (6,))
    assert write.values == struct.pack("3f", 3, 3, 3)


def test_a_reused_address_is_another_storage(traced):
    addresses = []
    process = traced(lambda: addresses.extend(torch.ones(64).data_ptr() for _ in range(3000)))
    assert len(set(addresses)) < 3000
    assert len({op.writes[0].storage for op in process.find("aten::ones")}) == 3000


def test_a_storage_keeps_its_number_while_others_come_and_go(traced):
    def job():
        kept = [(torch.ones(8), torch.zeros(8))[0] for _ in range(500)]
        for tensor in kept[::-1]:
            tensor.neg()

    process = traced(job)
    made = [op.writes[0].storage for op in process.find("aten::ones")]
    assert [op.reads[0].storage for op in process.find("aten::neg")] == made[::-1]


def test_an_access_names_the_step_that_last_wrote_its_storage(traced):
    def job():
        old = torch.ones(8)
        for _ in range(3):
            firstdiff.step()
        old.neg_()
        old.abs()

    process = traced(job)
    assert [(op.step, op.accesses[0].age) for op in process.ops] == [(0, 0), (3, 3), (3, 3)]


def test_draws_chain_for_each_generator(traced):
    def job():
        own = torch.Generator().manual_seed(5)
        for _ in range(2):
            torch.manual_seed(11)
            torch.rand(3)
            torch.randperm(9, generator=own)
            torch.nn.functional.dropout(torch.ones(700))

    process = traced(job)
    seed, first, own, dropout, seed_again, first_again, own_again, _ = (op for op in process.ops if op.draw)
    assert (seed.kind, seed.name, seed.draw.seed) == ("reseed", "torch.manual_seed", 11)
    assert seed.draw.after == first.draw.before != first.draw.after == dropout.draw.before
    assert (seed_again.draw, first_again.draw) == (seed.draw, first.draw)
    assert (first.draw.generator, own.draw.generator, own.draw.seed) == (0, 1, 5)
    assert own_again.draw.before == own.draw.after


def saved_and_loaded(tensor):
    file = io.BytesIO()
    torch.save(tensor, file)
    file.seek(0)
    return lambda: torch.load(file)


def filled_through_numpy():
    tensor = torch.empty(8)
    tensor.numpy()[:] = np.arange(8)
    return tensor


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.tensor([0.0, 1, 2, 3, 4, 5, 6, 7]),
        lambda: torch.from_numpy(np.arange(8, dtype=np.float32)),
        lambda: torch.frombuffer(bytearray(struct.pack("8f", *range(8))), dtype=torch.float32),
        saved_and_loaded(torch.arange(8.0)),
        filled_through_numpy,
    ],
    ids=["tensor", "from_numpy", "frombuffer", "load", "numpy"],
)
def test_data_from_outside_enters_before_it_is_read(traced, make):
    process = traced(lambda: make().neg())
    read = process.one("aten::neg").reads[0]
    entry = [op for op in process.ops if any(write.storage == read.storage for write in op.writes)][-1]
    assert entry.kind in ("entry", "first seen")
    assert entry.writes[0].digest == read.digest == content_of(torch.arange(8.0))


def test_values_that_leave_for_python(traced):
    def job():
        x = torch.full((6,), 1.5)
        return x.sum().item(), x.tolist(), x.numpy(), torch.equal(x, x)

    escapes = traced(job).find(kind="escape")
    assert [op.name for op in escapes] == ["aten::_local_scalar_dense", *["tolist or numpy"] * 2, "aten::equal"]
    assert escapes[0].arguments == {"result": [9.0]}
    assert escapes[1].reads[0].norm == pytest.approx(1.5 * 6**0.5)


def test_destinations_are_not_inputs(traced):
    def job():
        x = torch.empty(3, 3).uniform_()
        torch.empty(3, 3).copy_(x)
        torch.mm(x, x, out=torch.empty(0))
        torch._foreach_add_([x], 1.0)
        torch.baddbmm(torch.empty(1, 3, 3), x[None], x[None], beta=0)
        torch.empty(3, 3).addmm_(x, x, beta=0.0)
        x.addmm(x, x, beta=0.5)

    process = traced(job)
    assert audit(process) == []
    assert [read.slot for read in process.one("aten::addmm").reads] == ["self", "mat1", "mat2"]
    assert process.one("aten::copy_").traits & COPIES


@pytest.mark.parametrize("training", [True, False])
def test_batch_norm_writes_its_statistics_only_in_training(traced, training):
    norm = torch.nn.BatchNorm1d(5).train(training)
    op = traced(lambda: norm(torch.randn(4, 5))).one("aten::native_batch_norm")
    written = {write.slot: write.content for write in op.writes if write.slot != "result"}
    statistics = {name: content_of(getattr(norm, name)) for name in ("running_mean", "running_var")}
    assert written == (statistics if training else {})


def test_nan_and_infinity_are_flagged(traced):
    process = traced(lambda: (1 / torch.zeros(8)).sin())
    assert [process.one(f"aten::{name}").writes[0].flags for name in ("zeros", "reciprocal", "sin")] == [0, 2, 1]


def test_an_op_that_throws_leaves_the_recording_going(traced):
    def job():
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            torch.ones(2, 3).mm(torch.ones(2, 3))
        torch.ones(4).index_put_((torch.tensor([1]),), torch.ones(1))

    process = traced(job)
    assert [op.name for op in process.ops if op.threw] == ["aten::mm"]
    assert process.ops[-1].traits & NONDETERMINISTIC


def test_autocast_shows_its_casts(traced):
    x = torch.ones(4, 4)
    process = traced(torch.autocast("cpu", torch.bfloat16)(lambda: x @ x))
    op = process.one("aten::mm")
    assert (op.autocast, op.reads[0].dtype) in (("bfloat16", "bfloat16"), ("unknown", "bfloat16"))
    assert {read.storage for read in op.reads} == {cast.writes[0].storage for cast in process.find("aten::_to_copy")}


def test_a_custom_op_is_one_op(traced):
    @torch.library.custom_op("recording_tests::scale_", mutates_args=["x"])
    def scale_(x: torch.Tensor, factor: float) -> None:
        x.numpy()[:] *= factor

    x = torch.ones(8)
    scale_(x, 1.0)
    op = traced(lambda: scale_(x, 3.0)).one(kind="compute")
    assert (op.name, op.arguments) == ("recording_tests::scale_", {"factor": [3.0]})
    assert (op.reads[0].digest, op.writes[0].digest) == (content_of(torch.ones(8)), content_of(x))


def test_large_tensors_have_the_same_digest_on_the_jobs_threads(traced):
    large = torch.randn(1500, 3000)

    def job():
        firstdiff.step()
        torch.set_num_threads(2)
        large.t().neg()

    op = traced(job).one("aten::neg")
    assert (op.reads[0].digest, op.writes[0].digest) == (content_of(large.t()), content_of(-large.t()))
