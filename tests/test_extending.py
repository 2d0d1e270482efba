"""A key, an algorithm and a metric are added to a copy of the source, as docs/architecture.md says."""

import csv
import os
import re
import shutil
import subprocess
import sys
from operator import methodcaller

import pytest
from helpers import REPOSITORY

from ablator.storage.database.connection import list_revisions

FIXTURE = REPOSITORY / "tests/fixtures/format-1"
WALK_THROUGH = (REPOSITORY / "docs/architecture.md").read_text()
ALGORITHM = """

class Damped(PGD):
    def forward(self, x, data, projections):
        for mu, project in zip(self.mu, projections):
            x = project(x + mu / 2 * data.gradient(x))
            yield x
"""
ALGORITHM_ENTRY = 'AlgorithmMetadata("damped", "Damped PGD", "core.models.algorithms:Damped")'

pytestmark = pytest.mark.slow


@pytest.fixture
def run_extended(study, tmp_path):
    """Return a function that runs a command on the extended copy of the source."""
    for package in ("ablator", "core", "jobs"):
        shutil.copytree(REPOSITORY / package, tmp_path / "copy" / package)

    def edit(name, change):
        text = (path := tmp_path / "copy" / name).read_text()
        assert change(text) != text
        path.write_text(change(text))

    declaration, usage, migration, metric, metric_entry = re.findall(r"```python\n(.*?)```", WALK_THROUGH, re.S)
    edit("core/config/keys.py", lambda text: text.replace("    precision: str", f"    {declaration}    precision: str"))
    edit("core/training/recipes.py", lambda text: re.sub(r"nn\.utils\.clip_grad_norm_.*\n", usage, text))
    edit("core/evaluation/metrics.py", lambda text: f"{text}\n\n{metric}")
    for first_entry, entry in (('MetricMetadata("mse"', metric_entry), ('AlgorithmMetadata("pgd"', ALGORITHM_ENTRY)):
        edit("core/config/registry.py", methodcaller("replace", first_entry, f"{entry}, {first_entry}"))
    edit("core/models/algorithms.py", lambda text: text + ALGORITHM)
    metric_migration = (
        '    op.execute("ALTER TABLE runs ADD COLUMN mae FLOAT")\n'
        '    op.execute("ALTER TABLE steps ADD COLUMN mae FLOAT")\n'
    )
    head = f'from alembic import op\nrevision, down_revision = "9000", "{list_revisions()[-1]}"\n'
    (tmp_path / "copy/ablator/storage/database/migrations/versions/9000_clip.py").write_text(
        head + migration + metric_migration
    )

    def run(*arguments):
        command, env = (
            [sys.executable, "-m", "ablator", *arguments],
            os.environ | {"PYTHONPATH": f"{tmp_path / 'copy'}{os.pathsep}{REPOSITORY / 'tests/fork_proxy'}"},
        )
        return subprocess.run(command, env=env, check=True, stdout=subprocess.PIPE, text=True).stdout

    return run


def test_additions_leave_old_ids_reports_and_exports_alone(study, run_extended):
    shutil.copytree(FIXTURE, study.directory, dirs_exist_ok=True)
    shutil.copy("stored.db", "results.db")
    study("plan", study.write_grid(name="mine.toml", seed=[0, 1]), "--db", "today/results.db")
    text, csv_text = study("report", "--compare"), study("report", "--format", "csv", "--compare")
    study("export", "before.jsonl")
    shutil.copy("stored.db", "results.db")

    assert run_extended("report", "--compare") == text
    assert run_extended("report", "--format", "csv", "--compare") == csv_text
    run_extended("export", "again.jsonl")
    assert (study.directory / "again.jsonl").read_text() == (study.directory / "before.jsonl").read_text()
    assert "no run added or dropped" in run_extended("plan", "mine.toml", "--db", "today/results.db")
    assert [row["clip"] for row in study.query_rows()] == [1, 1]


def test_additions_train_and_report(study, run_extended):
    table = "[[table]]\nnumber = 1\nmetric = 'mae'\nrows = 'clip'\ncolumns = 'algorithm'"
    output = run_extended("run", study.write_grid(table, clip=[1, 1e-9], algorithm=["pgd", "damped"]))
    cells = list(csv.DictReader(run_extended("report", "--format", "csv").splitlines()))
    assert [(cell["clip"], cell["column"]) for cell in cells] == [
        (clip, label) for clip in ("1.0", "1e-09") for label in ("PGD", "Damped PGD")
    ]
    values = [float(cell["value"]) for cell in cells]
    assert len(set(values)) == 4
    assert all(f"{value:.4f}" in output for value in values)
    assert "Test MAE" in output
    run_extended("export", "new.jsonl")
    run_extended("import", "new.jsonl", "--db", "other/results.db")
    assert run_extended("report", "--table", "1", "--db", "other/results.db") == output
