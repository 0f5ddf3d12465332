"""What `dump` saves, as the safetensors library reads it."""

import os

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from torch import nn

import firstdiff

DTYPES = [
    *(torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.complex32, torch.complex64, torch.complex128),
    *(torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz, torch.float8_e8m0fnu),
    *(torch.bool, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.uint8, torch.uint16, torch.uint32, torch.uint64),
]


def saved_in(run):
    """Each file's metadata and tensors, in the order of their ops."""
    files = []
    for path in run.glob("tensors/*.safetensors"):
        with safe_open(path, "pt") as file:
            files.append((file.metadata(), {name: file.get_tensor(name) for name in file.keys()}))  # noqa: SIM118
    return sorted(files, key=lambda file: int(file[0]["serial"]))


def bytes_of(tensor):
    return tensor.clone(memory_format=torch.contiguous_format).flatten().view(torch.uint8).tolist()


def random_bits(dtype, count):
    return torch.randint(2 if dtype == torch.bool else 256, (count * dtype.itemsize,), dtype=torch.uint8).view(dtype)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_every_dtype_is_saved_bit_for_bit(tmp_path):
    sources = [random_bits(dtype, 15).view(3, 5).t() for dtype in DTYPES]
    with firstdiff.record(tmp_path, dump="clone"):
        for source in sources:
            source.clone()
    for source, (labels, tensors) in zip(sources, saved_in(tmp_path), strict=True):
        for name in ("input.self", "output.result"):
            tensor = tensors[name]
            if source.dtype in (torch.complex32, torch.complex128):
                assert f"torch.{labels[f'dtype.{name}']}" == str(source.dtype)
                tensor = torch.view_as_complex(tensor)
            assert (tensor.dtype, tensor.shape, bytes_of(tensor)) == (source.dtype, (5, 3), bytes_of(source))


@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(st.lists(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 7)), max_size=4), min_size=1, max_size=20))
def test_any_view_is_saved_in_row_major_order(tmp_path_factory, geometries):
    memory, run = torch.arange(100.0), tmp_path_factory.mktemp("views")
    views = [memory.as_strided([size for size, _ in dims], [step for _, step in dims], 3) for dims in geometries]
    with firstdiff.record(run, dump="aten::neg"):
        for view in views:
            view.neg()
    for view, (_, tensors) in zip(views, saved_in(run), strict=True):
        assert torch.equal(tensors["input.self"], view)
        assert torch.equal(tensors["output.result"], -view)


def test_a_list_that_is_changed_in_place_is_saved_before_and_after(tmp_path):
    parts = [torch.zeros(3, dtype=torch.float16), torch.zeros(2, dtype=torch.float64)]
    with firstdiff.record(tmp_path, dump="_foreach_*"):
        torch._foreach_add_(parts, 1)
    ((labels, tensors),) = saved_in(tmp_path)
    assert (labels["op"], labels["overload"]) == ("aten::_foreach_add_", "Scalar")
    assert {name: tensor.tolist() for name, tensor in tensors.items()} == {
        "input.self": [0, 0, 0],
        "input.self.1": [0, 0],
        "output.self": [1, 1, 1],
        "output.self.1": [1, 1],
    }


def train():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Sequential(nn.Linear(4, 4), nn.Tanh()), nn.Linear(4, 1))
    for _ in range(3):
        model(torch.ones(2, 4)).sum().backward()
        firstdiff.step()


def test_a_module_brings_its_parts_its_backward_ops_and_its_state(tmp_path):
    with firstdiff.record(tmp_path, steps="1:2", dump="0"):
        train()
    labels = [labels for labels, _ in saved_in(tmp_path)]
    assert {label["step"] for label in labels} == {"1"}
    found = {(label["op"], label["module"]) for label in labels}
    assert {("aten::addmm", "0.0"), ("aten::tanh_backward", "0.1"), ("0.0.weight", "")} <= found
    assert not {module for _, module in found} & {"1"}


def test_reaching_the_limit_stops_the_saving_and_not_the_recording(tmp_path, recorded, capsys):
    with firstdiff.record(tmp_path / "limited", dump="*", dump_limit=3000):
        train()
    assert "the limit of 3000 bytes was reached" in capsys.readouterr().err
    assert 0 < sum(path.stat().st_size for path in tmp_path.rglob("*.safetensors")) <= 3000
    plain = recorded(train)
    assert firstdiff.diff(plain, tmp_path / "limited").verdict == "identical"
    assert not (plain / "tensors").exists()
    assert "FIRSTDIFF_DUMP" not in os.environ


@pytest.mark.parametrize("options", [{"dump": ""}, {"dump": ["a\nb"]}, {"dump": "mm", "dump_limit": 0}])
def test_a_bad_request_is_refused_before_anything_is_made(tmp_path, options):
    with pytest.raises(firstdiff.Error, match="dump"), firstdiff.record(tmp_path / "run", **options):
        pass
    assert not list(tmp_path.iterdir())
