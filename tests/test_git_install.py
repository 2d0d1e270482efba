import os
import subprocess
import sys

import pytest
from helpers import REPOSITORY


@pytest.mark.slow
@pytest.mark.skipif(not (REPOSITORY / ".git").exists(), reason="this checkout has no history")
def test_git_url_installs_outside_the_checkout_and_runs_the_quickstart(study, tmp_path):
    """pip clones the last commit, so this fails if a file that the package needs is ignored or was never added."""
    pip = sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-index", "--no-build-isolation"
    subprocess.run([*pip, "--no-compile", "--target", tmp_path / "site", f"git+{REPOSITORY.as_uri()}"], check=True)
    env = os.environ | {"PYTHONPATH": f"{tmp_path / 'site'}{os.pathsep}{REPOSITORY / 'tests/fork_proxy'}"}
    program = "import ablator.cli, core; print(ablator.__file__, core.__file__); ablator.cli.main()"
    command = [sys.executable, "-c", program, "run", "quickstart", "--set", "patches=50", "--set", "updates=2"]
    assert subprocess.check_output(command, env=env, text=True).partition("\n")[0].count(str(tmp_path / "site")) == 2
    assert {row["state"] for row in study.query_rows()} == {"done"}
