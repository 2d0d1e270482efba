import re
import shlex

import pytest
from helpers import REPOSITORY

SMALL_SETTINGS = [f"--set={setting}" for setting in ("size=8", "channels=2", "updates=10", "patches=100")]


@pytest.mark.slow
def test_readme_cluster_commands_and_query(slurm, study):
    section = (REPOSITORY / "README.md").read_text().partition("## A study")[2].partition("\n## ")[0]
    check, *commands = [shlex.split(line, comments=True) for line in re.findall(r"^    ablator (.*)", section, re.M)]
    assert check[0] == "check"  # covered by test_submit.py
    assert [command[0] for command in commands] == ["init", "plan", "submit", "status", "report"]
    for command in commands:
        output = study(*command, *{"plan": SMALL_SETTINGS, "submit": ["--device", "cpu"]}.get(command[0], []))
    namespace = {}
    exec(re.search(r"```python\n(.*?)```", section, re.S)[1], namespace)
    assert len(results := namespace["results"]) == 12
    assert all(f"{psnr:.2f}" in output for psnr in results.groupby(["rate", "algorithm"]).psnr_db.mean())
