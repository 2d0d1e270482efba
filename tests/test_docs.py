"""The manual documents every command, key and column, and its examples run."""

import os
import re
import shlex
import subprocess
import sys
import tomllib

import nbclient
import nbformat
import pytest
import typer.main
from helpers import REPOSITORY, write_images

import ablator
from ablator.cli import app
from ablator.planning.sections import ClaimSection, FigureSection, FileSection, TableSection
from ablator.schema.slurm_options import SlurmOptions
from core.config.keys import KEYS

DOCS = REPOSITORY / "docs"
PAGES = {
    path: path.read_text() for path in [REPOSITORY / "README.md", REPOSITORY / "CHANGELOG.md", *DOCS.rglob("*.md")]
}
COMMANDS = typer.main.get_command(app).commands


def read_pages(*names):
    return "\n".join(PAGES[DOCS / name] for name in names)


def find_code_blocks(name, language):
    return re.findall(rf"```{language}\n(.*?)```", read_pages(name), re.S)


def find_headings(text):
    return re.findall(r"^#+ (.*)", re.sub(r"```.*?```", "", text, flags=re.S), re.M)


def find_commands(name):
    return [shlex.split(line, comments=True) for line in re.findall(r"^    ablator (.*)", read_pages(name), re.M)]


def format_overrides(**keys):
    return [f"--set={key}={value}" for key, value in keys.items()]


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_is_documented_and_has_an_example(study, name):
    assert any(f"ablator {name}" in text for text in PAGES.values())
    assert f"Example: ablator {name}" in study(name, "--help")


def test_every_key_and_column_is_documented(study):
    assert not [key for key in KEYS if f"`{key}`" not in read_pages("reference/keys.md")]
    grid_page = read_pages("how-to/grids.md")
    for section in (FileSection, TableSection, FigureSection, ClaimSection):
        assert not [key for key in section.model_fields if not re.search(rf"(`|^|\[){key}(`| =|\])", grid_page, re.M)]
    assert not [key for key in SlurmOptions.model_fields if f"`{key}`" not in read_pages("how-to/slurm.md")]
    study("plan", study.write_grid())
    reference = read_pages("reference/database.md", "reference/keys.md")
    assert not [column for column in study.query_rows()[0] if f"`{column}`" not in reference]


def test_links_and_anchors_exist():
    for page, text in PAGES.items():
        for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text):
            target = (page.parent / path).resolve() if path else page
            assert target.exists(), (page, path)
            if anchor:
                slugs = [
                    re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
                    for heading in find_headings(PAGES[target])
                ]
                assert anchor in slugs, (page, path, anchor)


@pytest.mark.parametrize("term", ["checkpoint", "learning rate", "data leakage", "batch size", "loss function"])
def test_standard_terms_appear_in_a_heading_and_in_the_index(term):
    assert any(term in heading.lower() for text in PAGES.values() for heading in find_headings(text))
    assert term in PAGES[REPOSITORY / "README.md"].partition("## Manual")[2].lower()


def test_the_first_tutorial_shows_the_starter_grid(study):
    study("init")
    (documented,) = find_code_blocks("tutorial/first-study.md", "toml")
    assert tomllib.loads(documented) == tomllib.loads((study.directory / "grid.toml").read_text())


@pytest.mark.slow
def test_the_data_tutorial_runs(study):
    (study.directory / "scans.toml").write_text(find_code_blocks("tutorial/your-data.md", "toml")[0])
    write_images(study.directory / "scans")
    (write_images(study.directory / "new", 1, first_seed=20) / "020.png").rename("new-scan.png")
    plan, run, report, reconstruct = find_commands("tutorial/your-data.md")
    study(*plan, *format_overrides(size=8, updates=2, channels=2, algorithm="pgd"))
    assert (study.directory / "jobs/_studies/scans.png").exists()
    study(*run)
    (run_id,) = study.get_run_ids()
    assert run_id[:8] in study(*report)
    output = study(*(run_id if word == "RUN" else word for word in reconstruct))
    assert len(re.findall(r"^step \d: [\d.]+ dB", output, re.M)) == 5


def test_the_grids_in_the_manual_plan(study):
    *sections, extending = find_code_blocks("how-to/grids.md", "toml")
    for text, size in (("\n".join(sections), "168 runs, 48 cells, 2 tables and 1 figure"), (extending, "72 runs")):
        (study.directory / "grid.toml").write_text(text)
        assert f"Study grid: {size}" in study("plan", "grid.toml", "--dry-run")


def test_the_fair_comparison_plans_its_least_and_most_runs(study):
    (study.directory / "fair.toml").write_text(find_code_blocks("how-to/fair-comparisons.md", "toml")[0])
    assert "10 to 44 runs in all" in study("plan", "fair.toml", "--dry-run")


@pytest.mark.slow
def test_core_works_alone_in_ten_lines():
    (program,) = find_code_blocks("reference/method.md", "python")
    assert len(program.splitlines()) <= 10
    exec(program, names := {})
    by_step = names["score"](names["network"], names["problem"].test).psnr_db.mean(1)
    assert by_step.tolist() == pytest.approx([18.0, 20.9, 22.2], abs=0.3)
    assert names["problem"].baseline_psnr_db == pytest.approx(23.57, abs=0.05)


@pytest.mark.slow
def test_the_python_page_runs_as_a_notebook(study):
    notebook = nbformat.v4.new_notebook(
        cells=list(map(nbformat.v4.new_code_cell, find_code_blocks("reference/python.md", "python")))
    )
    notebook.cells.append(nbformat.v4.new_code_cell("print(*study.results().psnr_db)"))
    nbclient.execute(notebook, cwd=study.directory, timeout=300)
    displayed = [output.get("data", {}) for cell in notebook.cells for output in cell.outputs]
    pages = [data["text/html"] for data in displayed if "text/html" in data]
    measured = [float(value) for value in notebook.cells[-1].outputs[0].text.split()]
    assert len(measured) == 4
    assert any('<progress value="4" max="4">' in page for page in pages)
    assert any('class="best"' in page and all(f"{value:.2f}" in page for value in measured) for page in pages)
    assert any('class="dataframe"' in page and all(f"{value:.6f}" in page for value in measured) for page in pages)
    assert sum("image/png" in data for data in displayed) == 1
    assert not [output for cell in notebook.cells for output in cell.outputs if output.get("name") == "stderr"]


def test_every_python_name_is_documented():
    names = [*ablator.__all__, *(name for name in dir(ablator.Study) if not name.startswith("_"))]
    assert not [name for name in names if not re.search(rf"[.`]{name}\b", read_pages("reference/python.md"))]


@pytest.mark.slow
def test_the_wheel_works_outside_the_checkout(study, tmp_path):
    pip = sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-index", "--no-build-isolation"
    subprocess.run([*pip, "--target", tmp_path / "site", REPOSITORY], check=True)
    env = os.environ | {"PYTHONPATH": f"{tmp_path / 'site'}{os.pathsep}{REPOSITORY / 'tests/fork_proxy'}"}

    def run_python(*arguments):
        return subprocess.run(
            [sys.executable, *arguments], env=env, check=True, stdout=subprocess.PIPE, text=True
        ).stdout

    assert str(tmp_path / "site") in run_python(
        "-c", "import ablator.planning.grid_file as f; print(f.SHIPPED_GRID_DIRECTORY)"
    )
    assert "696 runs" in run_python("-m", "ablator", "plan", "paper", "--dry-run")
    run_python("-m", "ablator", "init")
    output = run_python(
        "-m", "ablator", "run", "quickstart", "--set", "updates=2", "--set", "patches=50", "--set", "rate=0.4"
    )
    assert [f"{row['psnr_db']:.2f}" in output for row in study.query_rows()] == [True] * 6
    run_python("-m", "ablator", "report", "--all", "--compare")
    assert "32.52" in (study.directory / "report/index.html").read_text()


@pytest.mark.slow
def test_the_evaluation_example_gives_its_table_and_figures(study):
    (study.directory / "grid.toml").write_text(find_code_blocks("how-to/evaluation.md", "toml")[0])
    write_images(study.directory / "photos", shape=(33, 33))
    write_images(directory := study.directory / "set11", 2, (40, 50), first_seed=20)
    (directory / "020.png").rename(directory / "Monarch.png")
    overrides = format_overrides(updates=2, layers=0, channels=2, steps=2)
    for command in find_commands("how-to/evaluation.md"):
        study(*command, *(overrides if command[0] == "run" else []))
    latex = (study.directory / "set11.tex").read_text()
    assert all(f"{{{text}}}" in latex for text in ("Monarch", "SSIM", "TV", "FLOP a patch"))
    assert "missing" not in latex
    assert len(list(study.directory.glob("report/figure-0[12].pdf"))) == 2


@pytest.mark.slow
@pytest.mark.parametrize("name", ["champion", "mri"])
def test_the_shipped_grids_train_on_the_sample_photos(study, name):
    overrides = {
        "updates": 1,
        "denoising": 1,
        "steps": 2,
        "layers": 1,
        "channels": 2,
        "patches": 60,
        "seed": 0,
        "rate": 0.25,
    }
    (planned := ablator.Study.plan(name, overrides | {"size": 12})).run()
    assert planned.cells().value.notna().all()
