"""Build a study's results from TOML, with scores from a function instead of training."""

import tomllib
from pathlib import Path

from ablator.analysis.study_results import StudyResults
from ablator.analysis.table_cells import prepare_layouts
from ablator.planning.display_names import check_display_names
from ablator.planning.expansion import build_default_table, expand_declarations
from ablator.planning.grid_file import parse_grid
from ablator.planning.references import attach_references
from ablator.schema.hashing import compute_digest
from core.config.settings import Settings


def build_results(text, get_psnr=lambda settings, seed: 20.0 + settings["steps"] + seed / 10, overridden=()):
    """Expand the grid in `text` without reading any data. Every run is done, with `get_psnr(settings, seed)` dB."""
    grid = parse_grid(tomllib.loads(text), "demo", "demo.toml", Path())
    declarations = list(grid.tables.values()) or [build_default_table(grid)]
    tables = expand_declarations(grid, declarations, lambda values: Settings(**values).resolve_values())
    check_display_names(grid.labels, tables, [], warn_unused=True)
    rows = {}
    for table in tables:
        attach_references(table, grid.references, [], overridden)
        for cell in table["cells"]:
            cell["n_test"] = 40
            for seed in cell["seeds"]:
                cell["ids"].append(run_id := compute_digest([cell["settings"], seed]))
                psnr = get_psnr(cell["settings"], seed)
                rows[run_id] = {
                    "run_id": run_id, "state": "done", "psnr_db": psnr, "ssim": psnr / 100, "val_psnr_db": psnr + 1,
                    "linear_psnr_db": 15.0, "linear_kind": "mmse", "flop": 1e6 * cell["settings"]["steps"],
                    "n_test": 40, "device": "a GPU", "seed": seed,
                }  # fmt: skip
    study = {"name": grid.name, "tables": tables, "figures": [], "claims": grid.list_claims(), "labels": grid.labels}
    return StudyResults(prepare_layouts(study), rows)
