import pytest

from ablator.plugins.subprocess_rpc import SubprocessClient


@pytest.fixture(scope="session")
def _session_client(_fork_server):
    with SubprocessClient() as client:
        yield client


@pytest.fixture
def shared_subprocess(_session_client, monkeypatch):
    """Send every plan's calls to one subprocess. Unsuitable for tests that edit a package, which stays imported."""
    call = SubprocessClient.__call__
    monkeypatch.setattr(SubprocessClient, "__call__", lambda _, *arguments: call(_session_client, *arguments))
