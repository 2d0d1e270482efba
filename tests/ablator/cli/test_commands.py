"""Command lookup, argument validation, and the output of the commands that only read."""

import subprocess
import sys

import pytest

from ablator.cli.program import COMMAND_SUMMARIES


def test_help_lists_every_command_in_order(study):
    lines = study("--help").partition("Commands:\n")[2].partition("\n\n")[0].splitlines()
    assert [line.split()[0] for line in lines] == list(COMMAND_SUMMARIES)


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("stauts", "stauts"),
        ("options", "options"),  # a module of ablator.cli, but not a command
        ("run --set steps=2", "--set steps=2"),
        ("run quickstart --study other", "--study other"),
        ("report --compare --published", "--published"),
        ("report --all --table 1", "--all"),
    ],
)
def test_invalid_arguments_are_named(study, command, expected):
    assert expected in study(*command.split(), exit_code=2)


@pytest.mark.slow
def test_help_and_report_import_no_other_command(study):
    program = (
        "import sys, ablator.cli\n"
        "ablator.cli.app(['--help'], standalone_mode=False)\n"
        "ablator.cli.app(['report', '--published', '--table', '7'], standalone_mode=False)\n"
        "print(*sys.modules)"
    )
    modules = set(subprocess.check_output([sys.executable, "-c", program], text=True).splitlines()[-1].split())
    assert {name for name in COMMAND_SUMMARIES if f"ablator.cli.{name}" in modules} == {"report"}
    assert not modules & {"torch", "pandas", "matplotlib"}


@pytest.mark.slow
def test_logs_shows_the_requested_lines(study):
    study("plan", study.write_grid())
    assert study("logs") == "No run has a log yet\n"
    study.store_results(lambda settings: 20.0)
    (run_id,) = study.get_run_ids()
    lines = [f"line {number}" for number in range(15)]
    study.workspace.get_run(run_id).log_file.write_text("\n".join(lines))
    assert study("logs").splitlines()[2:] == lines[-10:]
    assert study("logs", run_id[:4]).splitlines()[2:] == lines
    assert study("logs", "--lines", 3).splitlines()[2:] == lines[-3:]
    assert "table=1" in study("logs", run_id, "--table", 1, exit_code=2)
