"""The figure of a learned operator's rows, each drawn as a patch."""

from collections.abc import Iterator

import numpy as np
from matplotlib.figure import Figure

from ablator.analysis.study_results import StudyResults, list_trained_cells
from ablator.schema.labels import describe_settings, find_varying_keys, strip_directories
from ablator.schema.records import State
from ablator.schema.studies import Cell, Layout
from ablator.storage.atomic_files import is_intact
from ablator.storage.workspace import Workspace

KIND = "matrix"
MAX_PANEL_COUNT, COLUMN_COUNT = 4, 16
WIDTH_INCHES, TITLE_INCHES = 6.5, 0.3


def build_matrix_figure(results: StudyResults, number: int) -> Layout | None:
    """Return a figure with a panel for each of the first finished designs that learn their operator, or None."""
    cells = [cell for cell in list_trained_cells(results.study["tables"]) if cell["settings"].get("learn_matrix")]
    cells = ([cell for cell in cells if results.get_state(cell["ids"][0]) == State.DONE] or cells)[:MAX_PANEL_COUNT]
    keys = find_varying_keys([cell["settings"] for cell in cells])
    for cell in cells:
        title = describe_settings(strip_directories({key: cell["settings"][key] for key in keys}))
        cell |= {"panel": [title], "row": [], "column": []}
    layout = Layout(kind=KIND, number=number, title="Learned matrix", metric="psnr_db", declared=False, cells=cells)
    return layout if cells else None


def load_matrix_rows(results: StudyResults, layout: Layout, workspace: Workspace) -> None:
    for run_id in (cell["ids"][0] for cell in layout["cells"]):
        if results.get_state(run_id) == State.DONE and is_intact(path := workspace.get_run(run_id).scores_file):
            with np.load(path) as arrays:
                results.images[run_id] = arrays["matrix_rows"], None


def _iter_panels(results: StudyResults, layout: Layout) -> Iterator[tuple[Cell, np.ndarray]]:
    return ((cell, results.images[cell["ids"][0]][0]) for cell in layout["cells"] if cell["ids"][0] in results.images)


def has_matrix_rows(results: StudyResults, layout: Layout) -> bool:
    return any(_iter_panels(results, layout))


def describe_matrix_rows(results: StudyResults, layout: Layout) -> str:
    cells = [cell for cell, _ in _iter_panels(results, layout)]
    runs = ", ".join(cell["ids"][0][:8] for cell in cells)
    return (
        f"The first rows of the learned matrix, in reading order, of run{'s' * (len(cells) > 1)} {runs}. "
        "Each row is scaled by its largest magnitude, and grey is 0."
    )


def _tile_rows(rows: np.ndarray) -> np.ndarray:
    """Arrange (rows, height, width[, 3]) as one RGB image, with white gaps."""
    tiles = np.broadcast_to(rows.reshape(*rows.shape[:3], -1), (*rows.shape[:3], 3))
    tiles = 0.5 + 0.5 * tiles / np.abs(tiles).max((1, 2, 3), keepdims=True).clip(1e-30)
    gap = max(1, rows.shape[2] // 16)
    tiles = np.pad(tiles, [(0, -len(tiles) % COLUMN_COUNT), (0, gap), (0, gap), (0, 0)], constant_values=1)
    return np.vstack([np.hstack(list(line)) for line in tiles.reshape(-1, COLUMN_COUNT, *tiles.shape[1:])])


def plot_matrix_rows(results: StudyResults, layout: Layout) -> Figure:
    panels = [(cell["panel"][0], _tile_rows(rows)) for cell, rows in _iter_panels(results, layout)]
    heights = [WIDTH_INCHES * len(image) / image.shape[1] for _, image in panels]
    figure = Figure(figsize=(WIDTH_INCHES, sum(heights) + TITLE_INCHES * len(panels)), layout="constrained")
    all_axes = figure.subplots(len(panels), squeeze=False, height_ratios=heights)[:, 0]
    for axes, (title, image) in zip(all_axes, panels, strict=True):
        axes.imshow(image, interpolation="nearest")
        axes.set_title(title, wrap=True)
        axes.set_axis_off()
    return figure
