"""Kernels as ops, with numpy standing in for compiled code. tests/integration/frameworks has the real compilers."""

import sys
from functools import partial
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

import firstdiff
from firstdiff._adapters import inductor
from firstdiff._record import sessions
from firstdiff._record.kernels import Kernel, Use, run_as_op
from support import jobs
from support.audit import audit
from support.trace_reader import read_process

SOURCE = """
cpp_fused_mul_0 = async_compile.cpp_pybinding(['const float*', 'float*', 'const int64_t'], r'''
extern "C"  void  kernel(const float* in_ptr0,
                       float* out_ptr0,
                       const int64_t ks0)
{ auto tmp1 = static_cast<float>(2.5); out_ptr0[x0] = tmp0 * tmp1 + static_cast<float>(1e-05); }
''')
triton_poi_fused_neg_1 = async_compile.triton('triton_poi_fused_neg_1', '''
@triton_heuristics.pointwise(inductor_meta={'kernel_num_gb': 0.25})
@triton.jit
def triton_poi_fused_neg_1(in_out_ptr0, xnumel, XBLOCK : tl.constexpr): pass
''', device_str='cuda')
def call(args):
    x, = args
    args.clear()
    buf0 = empty_strided_cpu((6,), (1,))
    cpp_fused_mul_0(x, buf0, 6)
    triton_poi_fused_neg_1.run(buf0, 6, stream=0)
    return (buf0, x.view(2, 3))
"""


def memory_of(tensor):
    """Its elements, by a way that is no op."""
    return np.ctypeslib.as_array(
        (np.ctypeslib.as_ctypes_type(np.float32) * tensor.numel()).from_address(tensor.data_ptr())
    )


@pytest.fixture
def run_graph(tmp_path, monkeypatch):
    """Runs SOURCE as Inductor would, through the wrapper of its graphs."""
    module = ModuleType("generated")
    compilers = SimpleNamespace(
        cpp_pybinding=lambda *_: lambda x, out, _: np.multiply(memory_of(x), 2.5, out=memory_of(out)),
        triton=lambda *_, **__: SimpleNamespace(
            triton_meta={"signature": {"in_out_ptr0": "*fp32", "xnumel": "i32", "XBLOCK": "constexpr"}},
            run=lambda x, _, stream: np.negative(memory_of(x), out=memory_of(x)),
        ),
    )
    allocate = lambda *layout: torch._C._dynamo.guards._empty_strided_cpu(*layout, torch.float32)  # noqa: E731
    vars(module).update(key=str(tmp_path), __file__="generated.py", async_compile=compilers, empty_strided_cpu=allocate)
    exec(compile(SOURCE, "generated.py", "exec"), vars(module))
    cache = SimpleNamespace(PyCodeCache=SimpleNamespace(modules=[module]))
    monkeypatch.setitem(sys.modules, "torch._inductor.codecache", cache)

    def run(x, **fields):
        graph = {"cache_key": module.key, "source_code": SOURCE, "cache_linemap": [], "cudagraph_info": None}
        graph |= {"fx_kwargs": {}, "mutated_input_idxs": (), "disabled_cudagraphs_reason": None}
        running = inductor._watch_graph(lambda _, inputs: module.call(inputs))
        return running(SimpleNamespace(**graph | fields), [x])

    return run


def test_each_generated_kernel_is_an_op_with_its_constants(recorded, run_graph):
    process = read_process(recorded(lambda: run_graph(torch.arange(6.0))[0].sum()))
    product, negation = process.one("inductor::cpp_fused_mul"), process.one("inductor::triton_poi_fused_neg")
    assert [access.slot for access in product.reads + product.writes] == ["in_ptr0", "out_ptr0"]
    assert (product.arguments["constants"], product.arguments["ks0"]) == ([2.5, 1e-5], [6])
    assert "constants" not in negation.arguments
    assert negation.writes[0].content == firstdiff.fingerprint(torch.arange(6.0) * -2.5).digest
    assert audit(process) == []


@pytest.mark.parametrize(
    "fields", [{"cudagraph_info": object()}, {"source_code": SOURCE.replace("cpp_pybinding", "halide")}]
)
def test_a_graph_whose_kernels_cannot_be_followed_is_one_op(recorded, run_graph, fields):
    process = read_process(recorded(lambda: run_graph(torch.arange(6.0), **fields)[0].sum()))
    graph = process.one("inductor::graph")
    assert [(access.slot, access.shape) for access in graph.accesses] == [("inputs", (6,)), ("result", (6,))]
    assert audit(process) == []


def test_a_stack_from_the_cache_follows_its_line_or_is_dropped():
    def frames(line, text, file=__file__):
        stack = f'  File "{file}", line {line}, in forward\n    {text}\n'
        return dict(inductor.origins(SOURCE, inductor.definitions(SOURCE), [(16, stack)]))[17]

    here = [(__file__, "forward", 3)]
    assert frames(3, "import sys") == frames(60, "import sys") == here
    assert frames(3, "a line that was deleted") == frames(3, "import sys", "/no/such/file.py") == []


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), max_size=6, unique=True))
def test_any_constant_is_read_from_a_kernel(numbers):
    body = "".join(
        f"auto tmp1e{i} = in_ptr0[16L] * static_cast<float>({number!r});" for i, number in enumerate(numbers)
    )
    assert inductor._kernel("cpp_fused_0", body).constants == tuple(numbers)


def training(kernel=Kernel("test::scale"), slip_at=None, spoil_at=None, factor=2.0):  # noqa: B008
    torch.manual_seed(0)
    model = torch.nn.Linear(8, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(3):
        x, y = torch.randn(8), torch.empty(8)

        def scale(x=x, y=y, slip=step == slip_at):
            memory_of(y)[:] = memory_of(x) * factor + slip

        run_as_op(kernel, [("x", Use.UPDATES, x), ("y", Use.UPDATES, y)], scale)
        memory_of(y)[0] += step == spoil_at
        model(y).square().sum().backward()
        optimizer.step()


@pytest.mark.parametrize(
    ("change", "cause", "step", "says"),
    [
        ({"slip_at": 1}, "operator", 1, "The kernel test::scale gives another result"),
        ({"spoil_at": 2}, "unseen_write", 2, "since test::scale wrote it"),
        ({"kernel": Kernel("test::scale", "b", (3.0,)), "factor": 3.0}, "argument", 0, "the constant 2 against 3"),
        ({"kernel": Kernel("test::scale", "b", (2.0,)), "factor": -2.0}, "code_path", 0, "has other code"),
    ],
)
def test_a_difference_at_a_kernel_gets_its_cause(recorded, change, cause, step, says):
    same = {"kernel": Kernel("test::scale", "a", (2.0,))}
    report = firstdiff.diff(recorded(training, **same), recorded(training, **same | change))
    assert [(finding.cause, finding.step) for finding in report.findings] == [(cause, step)], str(report)
    assert says in report.findings[0].summary
    assert report.raw["coverage"]["has_kernels"]


def test_a_kernel_that_raises_leaves_the_recording_whole(recorded):
    def job():
        with pytest.raises(ZeroDivisionError):
            run_as_op(Kernel("test::fails"), [("x", Use.UPDATES, [torch.ones(8), 1 << 70, None])], lambda: 1 / 0)
        torch.ones(8).sin()

    process = read_process(recorded(job))
    assert process.fate == "finished"
    assert process.one("test::fails").serial < process.one("aten::sin").serial


def test_what_changes_behind_unseen_code_gets_no_confident_cause(recorded):
    def job(spoil_at):
        sessions.current.hook.region(sessions.current.trace.id_of("CUDA graph"), False)
        training(spoil_at=spoil_at)

    report = firstdiff.diff(recorded(job, None), recorded(job, 0))
    assert [(finding.cause, finding.confidence) for finding in report.findings] == [("upstream", "low")]


def test_a_kernel_that_only_reads_a_buffer_is_in_no_race(recorded, tmp_path):
    def job(change):
        buffer, gathered = torch.ones(8), [torch.empty(8)]
        work = dist.all_gather(gathered, buffer, async_op=True)
        run_as_op(Kernel("test::touch"), [("x", Use.UPDATES, buffer)], lambda: memory_of(buffer).__iadd__(change))
        work.wait()
        gathered[0].requires_grad_().sum().backward()

    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        verdicts = [jobs.report("races", recorded(job, change))["verdict"] for change in (0, 1)]
    finally:
        dist.destroy_process_group()
    assert verdicts == ["identical", "diverged"]


def test_kernels_of_one_name_that_take_their_tensors_in_another_order_are_other_code(recorded):
    def job(form, order, rounding):
        x, y, out = torch.arange(8.0), torch.ones(8), torch.empty(8)
        arguments = [*zip(("in_ptr0", "in_ptr1"), [Use.READS] * 2, (x, y)[::order], strict=True)]
        add = partial(np.add, memory_of(x) * rounding, memory_of(y), out=memory_of(out))
        run_as_op(Kernel("inductor::add", form, (), form), [*arguments, ("out_ptr0", Use.FILLS, out)], add)
        out.requires_grad_().square().sum().backward()

    (finding,) = firstdiff.diff(recorded(job, "a", 1, 1), recorded(job, "b", -1, 1 + 2e-7)).findings
    assert (finding.cause, finding.summary) == ("code_path", "The kernel inductor::add has other code in each run.")
    assert finding.relative_error < 1e-5
