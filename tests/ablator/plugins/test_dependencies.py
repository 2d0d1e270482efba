"""A change to a plugin's code, data files or packages gives new run ids, and no other change does."""

from pathlib import Path

import h5py
import numpy as np
import pytest
import torch

import ablator
from ablator.plugins.freezing import PluginFreezer
from ablator.plugins.subprocess_rpc import SubprocessClient
from core.utils.errors import InputError

NETS_SOURCE = """
import os
from pathlib import Path
import h5py, numpy as np, torch

class Net(torch.nn.Conv2d):
    def __init__(self, value):
        super().__init__(1, 1, 3, padding=1)
        self.value = int(value)

def Literal(layers, channels):
    return Net(np.load("literal.npy"))

def Computed(layers, channels):
    return Net(np.load(f"computed{layers}.npy"))

def Absolute(layers, channels):
    return Net(h5py.File(Path(__file__).resolve().with_name(f"absolute{layers}.h5"))["x"][()])

def Compiled(layers, channels):
    os.path.exists(f"unread{layers}.h5")
    return Net(h5py.File(h5py.h5f.open(b"compiled%d.h5" % layers, h5py.h5f.ACC_RDONLY))["x"][()])

class Lazy(Net):
    def __init__(self, layers, channels):
        super().__init__(0)
    def forward(self, x):
        self.value = int(np.load("lazy%d.npy" % 1))
        return super().forward(x)
"""
FILE_BY_PROJECTOR = {
    "nets:Literal": "literal.npy",
    "nets:Absolute": "absolute1.h5",
    "nets:Compiled": "compiled1.h5",
    "nets:Lazy": "lazy1.npy",
}


def write_value(path, value):
    if path.endswith(".npy"):
        np.save(path, value)
    else:
        with h5py.File(path, "w") as file:
            file["x"] = value


def write_sources(directory, sources):
    for name, text in sources.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


def freeze_statically(study, plugin):
    """Freeze a projector as a new plan would, with a stub for the subprocess that traces its data files."""
    freezer = PluginFreezer([study.directory], study.workspace, lambda *_: ([], []), dry_run=False)
    return freezer.freeze_plugin("projector", {"projector": plugin})


def test_only_imported_local_modules_count(study):
    sources = {"mine.py": "from nets.deep import Net", "nets/deep.py": "from . import width\nclass Net: n = width.N"}
    write_sources(study.directory, sources | {"nets/width.py": "N = 1\n", "unused.py": ""})
    original_name = freeze_statically(study, "mine:Net").name
    Path("unused.py").write_text("N = 2")
    Path("nets/width.py").write_bytes(b"\xef\xbb\xbfN = 1\r\n")
    assert freeze_statically(study, "mine:Net").name == original_name
    Path("nets/width.py").write_text("N = 2")
    assert freeze_statically(study, "mine:Net").name != original_name
    with pytest.raises(InputError, match=r'"Nett".*"Net"'):
        freeze_statically(study, "mine:Nett")


@pytest.fixture(params=["site-packages", "checkout"])
def package_directory(request, study, tmp_path, monkeypatch):
    """Write a plugin that uses `blocks`, which uses `deeper`. Both are installed, or both are editable."""
    monkeypatch.setenv("PYTHONPATH", str(directory := tmp_path / request.param))
    sources = {
        "blocks/__init__.py": "def gain():\n    from .inner import GAIN\n    return GAIN",
        "blocks/inner.py": "from deeper import GAIN",
        "deeper.py": "GAIN = 2",
        "unused.py": "GAIN = 2",
    }
    write_sources(directory, sources)
    Path("gain.txt").write_text("2")
    Path("nets.py").write_text("import blocks, unused\ndef Net(*_):\n    return blocks.gain(), open('gain.txt')")
    return directory


def test_hashes_match_those_of_earlier_releases(study, package_directory):
    expected = {"site-packages": "84d2ca83869c0a8f", "checkout": "85b31a1e9485a5d8"}
    assert freeze_statically(study, "nets:Net").name == expected[package_directory.name]


def test_only_imported_packages_count(study, package_directory):
    hashes = freeze_statically(study, "nets:Net").dependency_hashes
    (package_directory / "unused.py").write_text("GAIN = 3")
    (package_directory / "deeper.py").write_text("GAIN = 2" + " # a comment" * (package_directory.name == "checkout"))
    assert freeze_statically(study, "nets:Net").dependency_hashes == hashes
    for path, package in (
        (package_directory / "blocks/inner.py", "blocks"),
        (package_directory / "deeper.py", "deeper"),
    ):
        path.write_text(path.read_text() + "\nGAIN += 1")
        previous, hashes = hashes, freeze_statically(study, "nets:Net").dependency_hashes
        assert [name for name in hashes if hashes[name] != previous[name]] == [f"the package {package} behind nets:Net"]


@pytest.mark.slow
def test_a_changed_package_or_a_file_that_it_opens_in_c_gives_new_runs(study, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(directory := tmp_path / "packages"))
    source = "import h5py\ndef gain(n):\n    return h5py.File(f'gain{n}.h5')['x'][()]\n"
    write_sources(directory, {"zoo.py": source})
    Path("nets.py").write_text("import torch, zoo\ndef Net(*_):\n    zoo.gain(1)\n    return torch.nn.Conv2d(1, 1, 1)")
    write_value("gain1.h5", 7)
    study("plan", study.write_grid(projector="nets:Net"))
    write_value("gain1.h5", 8)
    write_sources(directory, {"zoo.py": source + "VERSION = 2"})
    output = study("plan", "grid.toml")
    assert "1 run added, 1 dropped" in output
    assert "gain1.h5" in output
    assert "the package zoo behind nets:Net" in output


@pytest.mark.slow
@pytest.mark.usefixtures("shared_subprocess")
def test_data_files_count_and_trained_runs_read_the_frozen_copies(study):
    Path("nets.py").write_text(NETS_SOURCE)
    for name in (*FILE_BY_PROJECTOR.values(), "unread1.h5"):
        write_value(name, 7)
    study("run", study.write_grid(projector=list(FILE_BY_PROJECTOR), updates=2))
    run_ids = study.get_run_ids()
    write_value("unread1.h5", 8)
    assert "no run added" in study("plan", "grid.toml")
    for name in FILE_BY_PROJECTOR.values():
        write_value(name, 8)
    output = study("plan", "grid.toml")
    assert "4 runs added, 4 dropped" in output
    assert all(name in output for name in FILE_BY_PROJECTOR.values())
    for network in map(ablator.load, run_ids):
        network(torch.ones(1, 32))
        assert network.projectors[0].value == 7
        assert Path.cwd() == study.directory


@pytest.mark.slow
@pytest.mark.usefixtures("shared_subprocess")
def test_a_plugin_is_traced_again_only_after_a_change_such_as_a_missing_file_appearing(study, monkeypatch):
    Path("nets.py").write_text(NETS_SOURCE)
    Path("plain.py").write_text("import torch\ndef Net(layers, channels):\n    return torch.nn.Conv2d(1, 1, 1)")
    study("plan", study.write_grid(projector=["nets:Computed", "plain:Net"]))
    write_value("computed1.npy", 7)
    assert "1 run added, 1 dropped" in study("plan", "grid.toml")
    monkeypatch.setattr(SubprocessClient, "__call__", lambda *_: pytest.fail("plan called the subprocess"))
    assert "no run added" in study("plan", "grid.toml")
