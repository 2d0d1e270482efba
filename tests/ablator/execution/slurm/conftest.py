"""A real SLURM cluster for each test process."""

import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
from helpers import StudyDriver, require_program

CLUSTER_SCRIPT = Path(__file__).with_name("cluster.sh")


class Cluster:
    def __init__(self, directory):
        self.directory, self.config_file = directory, directory / "slurm.conf"

    def __call__(self, *command):
        """Run a SLURM command against this cluster, and return its output."""
        env = os.environ | {"SLURM_CONF": str(self.config_file)}
        return subprocess.run(command, env=env, check=True, capture_output=True, text=True).stdout.strip()

    def add_config(self, line):
        with self.config_file.open("a") as file:
            file.write(f"{line}\n")
        self("scontrol", "reconfigure")

    def read_daemon_pid(self, name):
        return int((self.directory / f"run/{name}.pid").read_text().split()[0])


@contextmanager
def start_cluster(*options):
    directory = Path(tempfile.mkdtemp(prefix="slurm-", dir="/tmp"))
    try:
        process = subprocess.run([CLUSTER_SCRIPT, "up", directory, *options], capture_output=True, text=True)
        require_program(process.returncode == 0, f"a SLURM test cluster: {process.stderr.strip()[-300:]}")
        yield Cluster(directory)
    finally:
        subprocess.run([CLUSTER_SCRIPT, "down", directory], capture_output=True)
        shutil.rmtree(directory)


@pytest.fixture(autouse=True)
def _single_worker(monkeypatch):
    """Make each job train one run at a time, whatever CPU count MaxMemPerCPU gives it."""
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")


@pytest.fixture(scope="session")
def _shared_cluster():
    with start_cluster() as cluster:
        yield cluster


@pytest.fixture
def slurm(_shared_cluster, monkeypatch):
    """Return the shared cluster. It has no accounting, so `sacct` fails."""
    monkeypatch.setenv("SLURM_CONF", str(_shared_cluster.config_file))
    yield _shared_cluster
    _shared_cluster("scancel", "--me")


@pytest.fixture
def private_slurm(request, monkeypatch):
    """Return a cluster that the test may stop or reconfigure. The indirect parameter holds options of cluster.sh."""
    with start_cluster(*getattr(request, "param", ())) as cluster:
        monkeypatch.setenv("SLURM_CONF", str(cluster.config_file))
        yield cluster


@pytest.fixture(scope="session")
def planned_study(tmp_path_factory, image_directory):
    """Return a shared study of four long runs, for tests whose `submit` is a dry run or is rejected."""
    study = StudyDriver(tmp_path_factory.mktemp("planned"), image_directory)
    study("plan", study.write_grid(seed=[0, 1, 2, 3], channels=4096, updates=10**6))
    return study
