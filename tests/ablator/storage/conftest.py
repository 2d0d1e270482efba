import shutil

import pytest
from helpers import REPOSITORY


@pytest.fixture
def stored_study(request, study):
    """Return a copy of a study with two finished runs. Parametrize it indirectly for a fixture other than format-1."""
    source = REPOSITORY / "tests/fixtures" / getattr(request, "param", "format-1")
    shutil.copytree(source, study.directory, dirs_exist_ok=True)
    (study.directory / "stored.db").rename(study.workspace.db)
    return study
