import os
import signal

import fork_server
import pytest
import torch
from helpers import StudyDriver, plan_throttled_grid, write_images
from hypothesis import settings

settings.register_profile("quick", derandomize=True, max_examples=25, deadline=None, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)
os.environ.pop("ABLATOR_DB", None)
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs inherit it as ignored


@pytest.fixture(scope="session", autouse=True)
def _fork_server():
    with pytest.MonkeyPatch.context() as monkeypatch:
        if not torch.cuda.is_available():
            fork_server.install(monkeypatch)
        yield


@pytest.fixture(scope="session")
def image_directory(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("photos"))


@pytest.fixture
def study(tmp_path, image_directory, monkeypatch):
    """Return a driver for an empty study directory, which is also made the working directory."""
    directory = tmp_path / "study"
    directory.mkdir()
    monkeypatch.chdir(directory)
    return StudyDriver(directory, image_directory)


@pytest.fixture(scope="session")
def uninterrupted_results(tmp_path_factory, image_directory):
    """Return the deterministic results of `plan_throttled_grid` when training is never interrupted."""
    study = StudyDriver(tmp_path_factory.mktemp("uninterrupted") / "study", image_directory)
    study.directory.mkdir()
    with pytest.MonkeyPatch.context() as monkeypatch:
        plan_throttled_grid(study, monkeypatch).unlink()
        study("run")
    return study.get_deterministic_results()
