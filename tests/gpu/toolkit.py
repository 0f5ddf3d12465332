"""Finds the parts of CUDA that this machine has: a toolkit's, or those of NVIDIA's wheels."""

import os
import shutil
import sys
from pathlib import Path

from support import ROOT

HOME = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
NVCC = shutil.which("nvcc") or shutil.which("nvcc", path=HOME / "bin")
C_COMPILER = [os.environ.get("CC", "cc"), "-std=c11", "-D_GNU_SOURCE", f"-I{ROOT}/src", f"-I{ROOT}/include"]


def find(pattern):
    """The first file of CUDA's that matches, such as "include/cuda.h"; or None."""
    toolkits = [Path(NVCC).resolve().parents[1], HOME] if NVCC else [HOME]
    wheels = [folder for entry in sys.path for folder in sorted(Path(entry).glob("nvidia/*"))]
    return next((path for home in toolkits + wheels for path in sorted(home.glob(pattern))), None)


def include_flags():
    headers = (find("include/cuda.h"), find("include/nvrtc.h"), find("include/nccl.h"))
    return [word for header in headers if header for word in ("-isystem", str(header.parent))]
