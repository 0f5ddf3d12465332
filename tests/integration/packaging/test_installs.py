"""Each way of installing gives a firstdiff that works away from the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile

import pytest

from support import ROOT

JOB = "import torch; torch.ones(8, requires_grad=True).square().sum().backward()"
# Four builds are enough work without optimising them.
QUICK_BUILD = "Debug"
# With ccache they share their objects, if each has its build folder directly under its sources.
SHARED_OBJECTS = {
    "CMAKE_C_COMPILER_LAUNCHER": "ccache",
    "CCACHE_BASEDIR": "/",
    "CCACHE_NOHASHDIR": "1",
    "CCACHE_SLOPPINESS": "include_file_ctime,include_file_mtime,locale",
    "CC": os.environ.get("CC", "cc"),
    "SKBUILD_BUILD_DIR": "build",
}


def call(*command, cwd=None, **variables):
    """Without PYTHONPATH, so that the build tree cannot stand in for what was installed."""
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    env["PATH"] = f"{sysconfig.get_path('scripts')}:{env['PATH']}"
    env.update(SHARED_OBJECTS if shutil.which("ccache") else {})
    env.update(variables, SKBUILD_CMAKE_BUILD_TYPE=QUICK_BUILD)
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """A repository of the working tree's files, committed or not."""
    folder = tmp_path_factory.mktemp("clone")
    sources = ["CMakeLists.txt", "pyproject.toml", "README.md", "LICENSE", ".gitignore"]
    for name in sources:
        shutil.copy(ROOT / name, folder)
    for name in ["cmake", "include", "src", "python", "examples"]:
        shutil.copytree(ROOT / name, folder / name)
    call("git", "init", cwd=folder)
    call("git", "add", ".", cwd=folder)
    author = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    call("git", *author, "commit", "--no-verify", "--message", "Snapshot", cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(clone, tmp_path_factory):
    """`build` makes the sdist, and then the wheel from that alone."""
    folder = tmp_path_factory.mktemp("dist")
    call(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, clone)
    (made,) = folder.glob("*.whl")
    return made


def install(requirement, folder):
    """Into an environment of its own, which has no torch."""
    venv.create(folder, symlinks=True)
    call(sys.executable, "-m", "pip", "--python", folder / "bin" / "python", "install", requirement)
    return folder / "bin"


def assert_records(command, folder):
    """The recorded Python is the tests' own, where this firstdiff is not installed."""
    call(command, "record", "-o", "run", "--", sys.executable, "-c", JOB, cwd=folder)
    assert call(command, "diff", "run", "run", cwd=folder).startswith("identical")


def test_the_wheel_suits_any_python_and_needs_nothing(wheel):
    assert "-py3-none-linux_" in wheel.name
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        (metadata,) = (archive.read(name).decode() for name in names if name.endswith("/METADATA"))
    assert "Requires-Dist" not in metadata
    for name in ["bin/firstdiff", "lib/libfirstdiff.so", "include/firstdiff/record.h", "py.typed", "demo/train.py"]:
        assert f"firstdiff/{name}" in names
    assert all(name.startswith("firstdiff") and "__pycache__" not in name for name in names)


def test_a_wheel(wheel, tmp_path):
    scripts = install(wheel, tmp_path / "with space")
    assert_records(scripts / "firstdiff", tmp_path)
    verdict = "import firstdiff; print(firstdiff.diff('run', 'run').verdict)"
    assert call(scripts / "python", "-c", verdict, cwd=tmp_path) == "identical\n"
    assert "Ready to record" in call(scripts / "firstdiff", "doctor", "--python", sys.executable, cwd=tmp_path)


@pytest.mark.parametrize("requirement", ["{}", "git+file://{}"])
@pytest.mark.stacks
def test_pip_builds_from_source(requirement, clone, tmp_path):
    scripts = install(requirement.format(clone), tmp_path / "env")
    shutil.rmtree(clone / "build", ignore_errors=True)
    assert_records(scripts / "firstdiff", tmp_path)


@pytest.fixture(scope="module")
def prefix(clone, tmp_path_factory):
    """Installed by CMake alone, and then moved, with the build folder gone."""
    folder = tmp_path_factory.mktemp("cmake")
    build = clone / "build"
    call("cmake", "-S", clone, "-B", build, "-DFIRSTDIFF_TESTS=OFF", f"-DCMAKE_BUILD_TYPE={QUICK_BUILD}")
    call("cmake", "--build", build, "--parallel", str(os.cpu_count()))
    call("cmake", "--install", build, "--prefix", folder / "first")
    shutil.rmtree(build)
    return (folder / "first").rename(folder / "moved")


def assert_example_works(program, folder, **variables):
    report = call(program, "good", "bad", cwd=folder, **variables)
    assert "cause[argument]" in report
    assert "step 2" in report


def test_the_command_from_plain_cmake(prefix, tmp_path):
    assert_records(prefix / "bin" / "firstdiff", tmp_path)


@pytest.mark.parametrize("target", ["firstdiff::firstdiff", "firstdiff::static"])
def test_the_example_with_find_package(target, prefix, tmp_path):
    (tmp_path / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.21)
        project(example C)
        find_package(firstdiff REQUIRED)
        add_executable(example "{ROOT}/examples/c_api.c")
        target_link_libraries(example {target})
    """)
    call("cmake", "-B", "build", f"-DCMAKE_PREFIX_PATH={prefix}", cwd=tmp_path)
    call("cmake", "--build", "build", cwd=tmp_path)
    assert_example_works(tmp_path / "build" / "example", tmp_path)


@pytest.mark.skipif(not shutil.which("pkg-config"), reason="pkg-config is not installed")
def test_the_example_with_pkg_config(prefix, tmp_path):
    (description,) = prefix.rglob("firstdiff.pc")
    flags = call("pkg-config", "--cflags", "--libs", "firstdiff", PKG_CONFIG_PATH=description.parent).split()
    strict = ["-std=c11", "-Wall", "-Wextra", "-Wpedantic", "-Werror"]
    call("cc", *strict, ROOT / "examples" / "c_api.c", *flags, "-o", "example", cwd=tmp_path)
    assert_example_works(tmp_path / "example", tmp_path, LD_LIBRARY_PATH=description.parent.parent)
