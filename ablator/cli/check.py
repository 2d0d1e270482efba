"""Test this machine or, given SLURM options, a node. Takes about a minute.

Example: ablator check --partition gpu"""

from typing import Any

from typer import Exit

import ablator
from ablator.cli.options import DatabasePath, add_slurm_options, drop_unset_flags
from ablator.schema.records import CheckResult


@add_slurm_options(exclude=("max_jobs", "runs_per_job"))
def run_command(*, db: DatabasePath = None, **flags: Any) -> None:
    results = ablator.check(db=db, watch=_print_result, **drop_unset_flags(flags))
    if failure_count := sum(result.remedy is not None for result in results):
        print(f"{failure_count} failed")
        raise Exit(1)
    print("A study would run well there, and `ablator plan` now gives its hours")


def _print_result(result: CheckResult) -> None:
    line = f"{result.subject}: {result.detail}"
    print(f"FAILED  {line}\n        {result.remedy}" if result.remedy else f"ok      {line}", flush=True)
