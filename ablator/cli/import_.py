"""Merge an export into the database. Conflicting results are reported, never overwritten.

Example: ablator import results.jsonl"""

import shlex
from pathlib import Path

from typer import Exit

import ablator
from ablator.cli.options import DatabasePath
from ablator.schema.labels import format_count


def run_command(path: Path, db: DatabasePath = None) -> None:
    summary = ablator.import_results(path, db=db)
    conflicts = format_count(len(summary.conflicts), "conflict")
    print(f"Imported {format_count(summary.added, 'result')}; {summary.known:,} already here, {conflicts}")
    for old_name, new_name in summary.renamed.items():
        print(f"Study {old_name} asks for other runs here; the file's is study {new_name}")
    for name in summary.new_studies:
        print(f"To see it: ablator report --study {shlex.quote(name)}")
    for run_id, *psnrs in summary.conflicts:
        local, imported = ("diverged" if psnr_db is None else f"{psnr_db:.4f} dB" for psnr_db in psnrs)
        print(f"Conflict: run {run_id} is {local} here and {imported} in the file; kept the one here")
    raise Exit(1 if summary.conflicts else 0)
