"""The kernel and the driver's declarations, against NVIDIA's compilers and headers. None of it needs a GPU."""

import re

import pytest
import toolkit
from toolkit import C_COMPILER

from support import ROOT, jobs

NVRTC = toolkit.find("lib*/libnvrtc.so.1?")


@pytest.mark.skipif(not toolkit.NVCC, reason="needs nvcc")
@pytest.mark.parametrize("target", ["sm_80", "sm_90", "sm_100"])
def test_nvcc_compiles_the_kernel_into_registers(target, tmp_path):
    if target not in jobs.run(toolkit.NVCC, "--list-gpu-code").stdout.split():
        pytest.skip(f"this nvcc is older than {target}")
    flags = f"-cubin -arch={target} -Werror all-warnings --resource-usage".split()
    done = jobs.run(toolkit.NVCC, *flags, "-o", tmp_path / "kernel", ROOT / "src/gpu/kernel.cu")
    assert done.returncode == 0, done.stderr
    # A run's arrays would take hundreds of bytes there, and a large stack makes a launch wait for the GPU.
    assert int(re.search(r"(\d+) bytes stack frame", done.stderr)[1]) <= 64


@pytest.fixture(scope="module")
def compiler(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compiler")
    parts = {"kernel": "kernel.cu", "job": "job.h", "numbers": "numbers.cuh"}
    with (folder / "embedded.c").open("w") as embedded:
        for name, file in parts.items():
            numbers = ",".join(map(str, (ROOT / "src/gpu" / file).read_bytes()))
            print(f"const unsigned char fd_gpu_{name}_source[] = {{{numbers},0}};", file=embedded)
    names = "tests/gpu/compiler src/gpu/compile src/gpu/driver"
    # Without what reads through zlib, whose headers a machine with a GPU may lack.
    base = [path for path in (ROOT / "src" / "base").glob("*.c") if path.stem not in ("input_stream", "json_reader")]
    sources = [*(ROOT / f"{name}.c" for name in names.split()), *base]
    done = jobs.run(*C_COMPILER, *sources, folder / "embedded.c", "-ldl", "-lm", "-o", folder / "compiler")
    assert done.returncode == 0, done.stderr
    return folder / "compiler"


@pytest.mark.skipif(not NVRTC, reason="needs NVRTC, which the package nvidia-cuda-nvrtc has")
def test_nvrtc_compiles_the_kernel_for_known_and_future_gpus(compiler):
    done = jobs.run(compiler, 80, 90, 100, 990, 35, env={"FIRSTDIFF_NVRTC": str(NVRTC)})
    first, second, third, future, ancient = done.stdout.splitlines()[:5]
    assert (first, second, future) == ("machine code", "machine code", "PTX"), done.stdout
    assert third == "machine code" or (third == "PTX" and NVRTC.suffix == ".12")
    assert "compute capability 7.0" in ancient


@pytest.mark.skipif(not toolkit.find("include/cuda.h"), reason="needs CUDA's headers")
def test_the_declarations_agree_with_the_headers():
    done = jobs.run(*C_COMPILER, *toolkit.include_flags(), "-fsyntax-only", ROOT / "tests/gpu/prototypes.c")
    assert done.returncode == 0, done.stderr
