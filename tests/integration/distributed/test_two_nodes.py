"""Two torchrun nodes, each in a network namespace of its own where we may make them, and else on loopback."""

import os
import shutil
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import node_job
import pytest

import firstdiff
from support import jobs


@dataclass
class Node:
    address: str = "127.0.0.1"
    interface: str = "lo"
    entry: tuple = ()


def ip(words):
    subprocess.run(["ip", *words.split()], check=True, capture_output=True)


@pytest.fixture(scope="module")
def nodes():
    names = [f"firstdiff-{os.getpid()}-{index}" for index in range(2)]
    made = []
    try:
        for name in names:
            ip(f"netns add {name}")
            made.append(name)
        ip(f"link add wire netns {names[0]} type veth peer name wire netns {names[1]}")
        for index, name in enumerate(names):
            ip(f"-n {name} address add 10.77.0.{index + 1}/24 dev wire")
            ip(f"-n {name} link set wire up")
            ip(f"-n {name} link set lo up")
        found = [
            Node(f"10.77.0.{index + 1}", "wire", ("ip", "netns", "exec", name)) for index, name in enumerate(names)
        ]
    except (OSError, subprocess.CalledProcessError) as error:
        warnings.warn(f"the nodes share one network, since namespaces need root and iproute2: {error}", stacklevel=1)
        found = [Node(), Node()]
    yield found
    for name in made:
        ip(f"netns delete {name}")


def launch(nodes, folders, *words, port=None, ranks=1):
    port = port or jobs.free_port()

    def start(index):
        node = nodes[index]
        torchrun = f"--nnodes 2 --node-rank {index} --nproc-per-node {ranks} --master-addr {nodes[0].address}"
        command = [sys.executable, "-m", "torch.distributed.run", *torchrun.split(), "--master-port", port]
        return jobs.run(
            *(*node.entry, "firstdiff", "record", "-o", folders[index], "--", *command, node_job.__file__, *words),
            env={"GLOO_SOCKET_IFNAME": node.interface},
        )

    with ThreadPoolExecutor() as pool:
        return list(pool.map(start, range(2)))


def record(nodes, folders, *words, **options):
    for done in launch(nodes, folders, *words, **options):
        assert done.returncode == 0, done.stderr


@pytest.fixture(scope="module")
def port():
    return jobs.free_port()


@pytest.fixture(scope="module")
def shared(nodes, port, tmp_path_factory):
    folder = tmp_path_factory.mktemp("shared") / "run"
    record(nodes, [folder, folder], port=port, ranks=2)
    return folder


@pytest.fixture(scope="module")
def disks(nodes, tmp_path_factory):
    folders = [tmp_path_factory.mktemp("disks") / "run" / name for name in ("first", "second")]
    record(nodes, folders, "scale", ranks=2)
    return folders


def test_a_shared_folder_is_one_run(shared):
    report = firstdiff.diff(shared, shared)
    assert (report.verdict, report.compared.ranks, report.warnings) == ("identical", 4, [])
    assert jobs.report("replicas", shared)["verdict"] == "identical"


@pytest.mark.parametrize("is_flat", [True, False])
def test_local_folders_that_are_copied_together_are_one_run(shared, disks, tmp_path, is_flat):
    for folder in disks:
        shutil.copytree(folder, tmp_path if is_flat else tmp_path / folder.name, dirs_exist_ok=True)
    report = firstdiff.diff(shared, tmp_path)
    (finding,) = report.findings
    assert (finding.cause, finding.step, finding.rank) == ("argument", node_job.FAULTY_STEP, 3)
    assert "1.5 if" in report.raw["findings"][0]["b"]["user_line"]["source"]
    assert report.raw["lacking"] == []


def test_one_nodes_folder_lacks_ranks(disks):
    report = firstdiff.diff(disks[0], disks[0])
    assert report.verdict == "inconclusive"
    assert any("no trace of rank 2, 3" in warning for warning in report.warnings)


def test_the_same_job_is_not_recorded_over_itself(nodes, port, shared):
    before = sorted(shared.rglob("*"))
    for done in launch(nodes, [shared, shared], port=port, ranks=2):
        assert (done.returncode, "nothing is overwritten" in done.stderr) == (2, True)
    assert sorted(shared.rglob("*")) == before


def test_the_guard_finds_its_peer_where_the_rendezvous_does(nodes):
    """By the store's address; where the store's host knows it as loopback; and by the interface that NCCL is given."""
    ports = [jobs.free_port() for _ in range(3)]

    def start(index):
        node, host = nodes[index], nodes[0].address
        meetings = [(host, ""), (host if index else "127.0.0.1", "^docker"), (host, f"absent,{node.interface[:2]}")]
        words = [f"{host} {port} {interfaces}" for port, (host, interfaces) in zip(ports, meetings, strict=True)]
        command = jobs.python(Path(__file__).with_name("guarded_node.py"), index, *words)
        return jobs.run(*node.entry, *command, env={"GLOO_SOCKET_IFNAME": None})

    with ThreadPoolExecutor() as pool:
        for done in pool.map(start, range(2)):
            found = [line for line in done.stdout.splitlines() if not line.startswith("[Gloo]")]
            assert (done.returncode, found) == (0, ["bias"] * 3), done.stderr
