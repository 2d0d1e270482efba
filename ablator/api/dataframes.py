"""DataFrames of the database views and of report tables."""

import json

import pandas as pd
from sqlalchemy import Float, text

from ablator.analysis.cells import get_row_levels
from ablator.analysis.study_results import StudyResults, group_cells, have_same_problem
from ablator.api.database import open_for_reading
from ablator.report.captions import build_caption, build_settings_notes
from ablator.schema.labels import flatten_label, get_baseline_label
from ablator.schema.studies import Layout
from ablator.storage.database.tables import SCORE_TYPES, SETTING_TYPES
from ablator.storage.workspace import Workspace
from core.config.keys import KEYS

_SORT_COLUMNS = {"curves": "step", "history": "epoch", "evaluations": "test"}
# pandas would read an all-NULL column as objects, and SQLite has no boolean type.
_DTYPES = {name: float for name, sql_type in (SETTING_TYPES | SCORE_TYPES).items() if sql_type is Float}
_DTYPES |= {name: bool for name, key in KEYS.items() if key.annotation is bool}


def read_view(view: str, workspace: Workspace, study: str | None, all_studies: bool = False) -> pd.DataFrame:
    """Read the "results" view, or a view of `_SORT_COLUMNS` joined with each run's settings.

    With `all_studies`, a shared run appears once, and its `study` column lists every study that uses it.
    """
    where = "" if all_studies else "WHERE run_id IN (SELECT run_id FROM members WHERE study = :study)"
    query = f"SELECT * FROM results {where} ORDER BY run_id"
    if view != "results":
        settings = [name for name in SETTING_TYPES if (view, name) != ("history", "updates")]  # history has its own
        query = f"SELECT {view}.*, {', '.join(settings)}, arguments FROM {view} JOIN results USING (run_id) {where}"
        query += f" ORDER BY run_id, {_SORT_COLUMNS[view]}"
    with open_for_reading(workspace) as store:
        parameters = {} if all_studies else {"study": store.get_study(study)["name"]}
        frame = pd.read_sql(text(query), store.connection, params=parameters)
        if all_studies:
            frame["study"] = frame.run_id.map({id_: ", ".join(v) for id_, v in store.get_studies_by_task().items()})
    # Expand the JSON column into one column per constructor argument, such as "projector.depth".
    if len(arguments := frame.arguments.dropna().unique()):
        frame = frame.join(pd.DataFrame(map(json.loads, arguments), arguments).sort_index(axis=1), on="arguments")
    return frame.drop(columns="arguments").astype({name: dtype for name, dtype in _DTYPES.items() if name in frame})


def build_table_dataframe(results: StudyResults, table: Layout) -> pd.DataFrame:
    """Return each cell's mean over seeds, or NaN. Panels, if there are several, form the first index level."""
    panels = group_cells(table["cells"], "panel")
    rows = [row for cells in panels.values() for row in group_cells(cells, "row").values()]
    levels = get_row_levels([row[0] for row in rows])
    if len(panels) > 1:
        levels.insert(0, ("panel", [flatten_label(row[0]["panel"]) for row in rows]))
    index = pd.MultiIndex.from_arrays([values for _, values in levels], names=[name or None for name, _ in levels])
    metric = table["metric"]
    means = [{flatten_label(cell["column"]): results.get_cell_value(cell, metric).mean for cell in row} for row in rows]
    frame = pd.DataFrame(means, index if len(levels) > 1 else index.get_level_values(0), dtype=float)
    if all(map(have_same_problem, rows)):
        baselines = pd.DataFrame([{k: v.value for k, v in results.get_baselines(row, metric).items()} for row in rows])
        for name, values in baselines.astype(float).items():
            frame.insert(
                len(frame.columns),
                get_baseline_label(name, results.study.get("labels")),
                values.to_numpy(),
                allow_duplicates=True,
            )
    caption = " ".join([build_caption(results, table), *build_settings_notes(results, table)])
    frame.attrs = {"title": table["title"], "caption": caption}
    return frame
