"""Every code path against the numpy version of the specification, with torch decoding the dtypes."""

import os
import platform
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import fingerprint_spec as spec
import numpy as np
import pytest
import torch

from support import ROOT

KERNELS = ROOT / "src/fingerprint"
AVX512 = ["-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
X86_FILES = {
    "avx2.c": ["-mavx2", "-mfma", "-mf16c"],
    "avx512.c": AVX512,
    "avx512_dot.c": [*AVX512, "-mavx512vnni", "-mavx512bf16"],
}
ARM_FILES = {"neon.c": []}
HAS_NAN, HAS_INF = 1, 2
# In the order of their numbers, which traces store.
DTYPES = [
    *("float32", "float64", "float16", "bfloat16"),
    *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"),
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("complex32", "complex64", "complex128"),
]
PARTS = {"complex32": "float16", "complex64": "float32", "complex128": "float64"}


@dataclass
class Driver:
    command: list[str]

    def run(self, *arguments, data=b"", ceiling=""):
        environment = {**os.environ, "FIRSTDIFF_SIMD": ceiling}
        command = [*self.command, *map(str, arguments)]
        return subprocess.run(command, input=data, env=environment, stdout=subprocess.PIPE, check=True).stdout.decode()


def build(folder, compiler, machine, link_flags=()):
    own_files, defines = {
        "x86_64": (X86_FILES, ["-DFD_X86_KERNELS", "-DFD_AVX512_DOT_KERNELS"]),
        "aarch64": (ARM_FILES, ["-DFD_NEON_KERNELS"]),
    }.get(machine, ({}, []))
    command = [compiler, "-std=c11", "-O2", "-D_GNU_SOURCE", f"-I{ROOT}/src", f"-I{ROOT}/include", *defines]
    for name, flags in own_files.items():
        subprocess.run([*command, *flags, "-c", KERNELS / name], cwd=folder, check=True)
    sources = [path for path in KERNELS.glob("*.c") if path.name not in X86_FILES | ARM_FILES]
    sources += [ROOT / "src/base/error.c", Path(__file__).with_name("driver.c"), *folder.glob("*.o")]
    subprocess.run([*command, *sources, *link_flags, "-pthread", "-lm", "-o", "driver"], cwd=folder, check=True)
    return str(folder / "driver")


@pytest.fixture(scope="module")
def native(tmp_path_factory):
    return Driver([build(tmp_path_factory.mktemp("native"), "cc", platform.machine())])


@pytest.fixture(scope="module")
def emulated_arm(tmp_path_factory):
    missing = [tool for tool in ("aarch64-linux-gnu-gcc", "qemu-aarch64") if shutil.which(tool) is None]
    if missing:
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up(f"testing NEON needs {' and '.join(missing)}: install gcc-aarch64-linux-gnu and qemu-user")
    return Driver(
        ["qemu-aarch64", build(tmp_path_factory.mktemp("arm"), "aarch64-linux-gnu-gcc", "aarch64", ["-static"])]
    )


@pytest.fixture(params=["native", "emulated_arm"])
def driver(request):
    return request.getfixturevalue(request.param)


def size_of(dtype):
    return getattr(torch, dtype).itemsize


def decode(data: bytes, dtype):
    """The numbers in `data`, as doubles."""
    if dtype == "bool":  # torch leaves bytes above 1 undefined
        return (np.frombuffer(data, np.uint8) != 0).astype(np.float64)
    if not data:
        return np.zeros(0)
    return torch.frombuffer(bytearray(data), dtype=getattr(torch, PARTS.get(dtype, dtype))).double().numpy()


def random_storage(rng, dtype, count, any_bits):
    part = getattr(torch, PARTS.get(dtype, dtype))
    if any_bits or not part.is_floating_point:
        return rng.bytes(count * size_of(dtype))
    values = torch.from_numpy(rng.standard_normal(count * size_of(dtype) // part.itemsize))
    return values.float().to(part).view(torch.uint8).numpy().tobytes()


@dataclass
class View:
    """The strides are in elements, and the storage is given for each use."""

    shape: tuple
    strides: tuple
    global_shape: tuple | None = None
    global_offset: tuple | None = None

    def __post_init__(self):
        self.global_shape = self.global_shape or self.shape
        self.global_offset = self.global_offset or (0,) * len(self.shape)
        offsets = np.zeros(1, np.int64)
        for size, stride in zip(self.shape, self.strides, strict=True):
            offsets = (offsets[:, None] + np.arange(size) * stride).ravel()
        self.first = -offsets.min(initial=0)
        self.places = offsets + self.first

    def encode(self, dtype, storage):
        header = [DTYPES.index(dtype) + 1, len(self.shape), len(storage), self.first * size_of(dtype)]
        dims = [*self.shape, *self.strides, *self.global_shape, *self.global_offset]
        return np.array(header + dims, "<i8").tobytes() + storage

    def numbers(self, dtype, storage):
        """Their bytes in row-major order, and their logical indices."""
        data = np.frombuffer(storage, np.uint8).reshape(-1, size_of(dtype))[self.places].tobytes()
        indices = spec.logical_indices(self.shape, self.global_shape, self.global_offset)
        return data, (indices[:, None] * 2 + [0, 1]).ravel() if dtype in PARTS else indices


VIEWS = [
    View((), ()),
    View((3, 0), (1, 1)),
    *(View((length,), (1,)) for length in (3, 16, 47, 1024, 20_011)),
    View((700,), (-3,)),
    View((70, 133), (1, 70)),
    View((140, 144), (1, 140)),
    View((2, 4, 9, 8), (288, 8, 32, 1)),
    View((2, 3, 9, 64), (1728, 64, 192, 1)),
    View((2, 32, 5, 5), (800, 1, 160, 32)),
    View((40, 50), (1, 0)),
    View((40, 50), (3, 1)),
    View((9, 37), (37, 1), (20, 100), (11, 21)),
    View((30, 1), (1, 1), (30, 8), (0, 5)),
    View((128, 128), (1, 128), (256, 2064), (128, 1008)),
    View((5, 300), (300, 1), (2**30, 2**20), (2**30 - 5, 1000)),
]


def check_line(line, dtype, data, indices):
    _, bare_digest, digest, flags, *floats = line.split()
    norm, max_abs, *sketch = map(float.fromhex, floats)
    values = decode(data, dtype)
    expected_norm, expected_max = spec.norm_and_max(values)
    assert int(bare_digest) == int(digest) == spec.digest(data, size_of(PARTS.get(dtype, dtype)), indices)
    assert bool(int(flags) & HAS_NAN) == np.isnan(values).any()
    assert bool(int(flags) & HAS_INF) == np.isinf(values).any()
    assert max_abs == expected_max
    assert norm == pytest.approx(expected_norm, rel=1e-5, abs=1e-44)
    tolerance = 5e-7 * float(expected_norm) + 1e-37
    assert sketch == pytest.approx(spec.sketch(values, indices).tolist(), abs=tolerance, nan_ok=True)


@pytest.mark.parametrize("any_bits", [False, True], ids=["ordinary", "any_bits"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_path_follows_the_specification(driver, dtype, any_bits):
    rng = np.random.default_rng(DTYPES.index(dtype))
    cases = [(view, random_storage(rng, dtype, view.places.max(initial=0) + 1, any_bits)) for view in VIEWS]
    output = driver.run("tensors", data=b"".join(view.encode(dtype, storage) for view, storage in cases))
    for (view, storage), lines in zip(cases, output.strip().split("\n\n"), strict=True):
        for line in lines.splitlines():
            check_line(line, dtype, *view.numbers(dtype, storage))


def test_published_vectors_follow_the_specification():
    page = (ROOT / "docs/internals/fingerprint.md").read_text()
    rows = re.findall(r"^\| (\w+) \| (\d+) \| `(0x\w+)` \|$", page, re.MULTILINE)
    assert len(rows) >= 5
    for dtype, count, digest in rows:
        storage = bytes(i % 251 for i in range(int(count) * size_of(dtype)))
        data, indices = View((int(count),), (1,)).numbers(dtype, storage)
        assert spec.digest(data, size_of(PARTS.get(dtype, dtype)), indices) == int(digest, 16)
    indices = np.arange(3000)
    assert " ".join(str(int(lane)) for lane in spec.sketch(indices % 251.0, indices)) in page


def test_the_environment_sets_a_ceiling(driver):
    one_byte = View((), ()).encode("uint8", b"\1")
    paths = [line.split()[0] for line in driver.run("tensors", data=one_byte).strip().splitlines()]
    for ceiling in ("", "portable", "avx2", "avx512", "neon", "nonsense"):
        assert driver.run("path", ceiling=ceiling).strip() == (ceiling if ceiling in paths else paths[-1])


def test_arm_uses_neon(emulated_arm):
    assert emulated_arm.run("path").strip() == "neon"


def test_dtypes_are_described_as_torch_describes_them(native):
    rows = [line.split() for line in native.run("dtypes").splitlines()]
    assert [(int(row[0]), row[1]) for row in rows] == list(enumerate(DTYPES, 1))
    for _, name, size, is_float, epsilon in rows:
        part = getattr(torch, PARTS.get(name, name))
        assert (int(size), int(is_float)) == (size_of(name), part.is_floating_point)
        expected = 0
        if part.is_floating_point:  # not torch.finfo, whose figure for float8_e5m2fnuz is half the gap
            one = int.from_bytes(torch.ones(1).to(part).view(torch.uint8).numpy().tobytes(), "little")
            expected = decode((one + 1).to_bytes(part.itemsize, "little"), name)[0] - 1
        assert float.fromhex(epsilon) == expected


@pytest.mark.parametrize("dtype", DTYPES)
def test_values_are_decoded_as_torch_decodes_them(native, dtype):
    size = size_of(dtype)
    every_code = size <= 2
    data = np.arange(256**size, dtype=f"<u{size}").tobytes() if every_code else np.random.default_rng(0).bytes(2**16)
    found = [float.fromhex(line) for line in native.run("values", DTYPES.index(dtype) + 1, data=data).split()]
    np.testing.assert_array_equal(found, decode(data, dtype)[:: 2 if dtype in PARTS else 1])
