"""Tables show every setting in which their cells differ: hidden by a label, tuned, or in the seeds."""

import csv

import pytest
from hypothesis import given
from hypothesis import strategies as st
from synthetic_results import build_results

from ablator.analysis.published import load_published_results
from ablator.report.default_figures import build_cost_figure
from ablator.report.figures import render_figure
from ablator.report.formats import render_tables
from ablator.report.report import Report
from ablator.report.tables import format_table
from ablator.schema.labels import format_setting
from ablator.schema.studies import PENDING_ID_PREFIX

HIDDEN_GRID = """
[[table]]
number = 1
rows = { rate = [0.1, 0.2] }
columns = [{ algorithm = "pgd", updates = 120, lr = 0.008, label = "theirs" }, { updates = 30, label = "ours" }]
"""
CHOICES = {"steps": [2, 3], "channels": [4, 8], "updates": [30, 120], "lr": [0.001, 0.008], "sigma": [0.0, 0.25]}


def format_first_table(results):
    return format_table(results, results.study["tables"][0])


def list_texts(table):
    return [[cell.text for cell in row] for panel in table.panels for row in panel.rows]


@pytest.mark.parametrize("format_name", ["text", "markdown", "latex", "csv"])
@pytest.mark.parametrize("bare", [False, True])
def test_amount_of_training_is_in_the_body_in_every_format(format_name, bare):
    text = render_tables([format_first_table(build_results(HIDDEN_GRID))], format_name, "demo", bare=bare)
    words = " ".join(text.translate(str.maketrans("|&{},\\", "      ")).split())
    assert "updates 120 30 lr 0.008 0.002" in words.replace("lr", " lr").replace("  ", " ")
    assert bare or format_name == "csv" or "theirs: PGD; ours: DeMUN" in words


def test_caption_is_one_sentence_and_notes_hold_the_fixed_settings():
    table = format_first_table(build_results(HIDDEN_GRID))
    assert table.caption == "Test PSNR (dB), mean over 40 patches; one seed."
    assert table.notes[-1].startswith("Settings: residual, 15 steps, L=5")
    assert "updates" not in table.notes[-1]


@pytest.mark.slow
@given(
    axis=st.sampled_from(["panels", "rows", "columns"]),
    entries=st.lists(
        st.fixed_dictionaries({key: st.sampled_from(values) for key, values in CHOICES.items()}),
        min_size=2, max_size=4, unique_by=lambda entry: frozenset(entry.items()),
    ),
)  # fmt: skip
def test_every_cells_settings_can_be_read_from_the_table(axis, entries):
    items = (", ".join(f"{key} = {value}" for key, value in entry.items()) for entry in entries)
    labeled = ", ".join(f'{{ {item}, label = "item{index}" }}' for index, item in enumerate(items))
    table = format_first_table(build_results(f"[[table]]\nnumber = 1\n{axis} = [{labeled}]"))
    by_label, fixed = {}, table.notes[-1].removeprefix("Settings: ").split(", ")
    for note in (note for note in table.notes if note.startswith("Settings by")):
        by_label |= dict(part.split(": ") for part in note.partition(" – ")[2].removesuffix(".").split("; "))
    for index, entry in enumerate(entries):
        stated = [*by_label.get(f"item{index}", "").split(", "), *by_label.get("unless stated", "").split(", "), *fixed]
        panel = table.panels[index if axis == "panels" else 0]
        rows = [[cell.text for cell in row] for row in panel.rows]
        body = {row[0]: row[panel.label_column_count + index * (axis == "columns")] for row in rows}
        if axis == "rows":
            body |= dict(zip(panel.header[-1], next(row for row in rows if row[0] == f"item{index}"), strict=True))
        for key, value in entry.items():
            candidates = [format_setting(key, other) for other in CHOICES[key]]
            first_statement = (
                f"{key}={body[key]}" if key in body else next(text for text in stated if text in candidates)
            )
            assert first_statement == format_setting(key, value)


def test_tuned_cells_show_their_choice_and_pending_ones_claim_none():
    results = build_results('[grid]\nalgorithm = ["demun", "pgd"]\nrate = [0.1, 0.2]')
    table_layout = results.study["tables"][0]
    for cell, lr in zip(table_layout["cells"], (0.002, 0.008, 0.003, 0.001), strict=True):
        candidates = [
            {"values": {"lr": value}, "fields": {"ids": cell["ids"] if value == lr else ["other"]}}
            for value in (0.001, 0.002, 0.003, 0.008)
        ]
        cell |= {"tuned": ["lr"], "candidates": candidates, "settings": cell["settings"] | {"lr": lr}}
    table_layout["cells"][-1]["ids"] = [f"{PENDING_ID_PREFIX}0"]
    table = format_first_table(results)
    assert list_texts(table) == [
        ["0.1", "", "35.00", "35.00", "15.00"], ["", "lr (tuned)", "0.002", "0.008§", ""],
        ["0.2", "", "35.00", "tuning", "15.00"], ["", "lr (tuned)", "0.003", "tuning", ""],
    ]  # fmt: skip
    assert table.caption.endswith("; lr tuned on validation.")
    assert table.notes[0] == "Still being tuned: 1 of 4 cells."
    assert "lr=" not in " ".join(table.notes)
    rows = list(csv.DictReader(Report(results, [table_layout]).render("csv").splitlines()))
    assert [row["lr"] for row in rows] == ["0.002", "0.008", "0.003", ""]
    assert [row["run_ids"] for row in rows] == [*(cell["ids"][0] for cell in table_layout["cells"][:3]), ""]


def test_unequal_seed_counts_are_shown_in_every_cell():
    results = build_results("[grid]\nsteps = [1, 2]\nseed = [0, 1, 2, 3, 4]")
    cell = results.study["tables"][0]["cells"][0]
    cell |= {"seeds": cell["seeds"][:3], "ids": cell["ids"][:3]}
    table = format_first_table(results)
    assert list_texts(table) == [["0.1", "21.10 ± 0.25 (n=3)", "22.20 ± 0.20 (n=5)", "15.00"]]
    assert "over 3 to 5 seeds" in table.caption


def test_fractional_design_has_a_narrow_column_for_each_key():
    keys = """steps = [2, 4]\nlayers = [1, 2]\nchannels = [4, 8]\nresidual = [false, true]\nshared = [false, true]
    pass_features = [false, true]\nalgorithm = ["pgd", "demun"]\nstart = ["zero", "linear"]"""
    table = format_first_table(build_results(f'[grid]\n{keys}\n[[table]]\nnumber = 1\nsweep = "fractional"'))
    (panel,) = table.panels
    names = {"steps", "L", "channels", "residual", "shared", "pass_features", "algorithm", "start"}
    assert (set(panel.header[0][:8]), panel.header[0][8:]) == (names, ["PSNR (dB)"])
    assert {row[panel.header[0].index("shared")] for row in list_texts(table)[:16]} == {"yes", "no"}
    assert list_texts(table)[16:] == [["linear", *[""] * 7, "15.00"]]
    assert {row[-1].text for row in panel.rows if row[-1].is_best} == {"24.00"}
    assert max(map(len, render_tables([table], "text", "demo", bare=True).splitlines())) <= 90


def test_published_table_does_not_call_two_values_one_run():
    results = load_published_results()
    notes = format_table(results, results.study["tables"][6]).notes
    assert "skip=5 and last compute the same thing here, but the paper gives each its own value." in notes


def test_rate_of_a_matrix_file_is_shown_as_its_authors_name_it():
    assert [format_setting("rate", rate) for rate in (109 / 1089, 272 / 1089, 0.1001)] == [
        "rate=0.1",
        "rate=0.25",
        "rate=0.1001",
    ]


@pytest.mark.slow
def test_cost_figure_uses_the_grids_labels_and_counts_the_drawn_seeds():
    results = build_results("""
        [[table]]
        number = 1
        set = { seed = [0, 1, 2] }
        rows = { steps = [2, 3] }
        columns = [{ algorithm = "pgd", layers = 1, label = "theirs" }, { label = "ours" }]
    """)
    layout = build_cost_figure(results, 1)
    assert [cell["row"] for cell in layout["cells"]] == [
        [f"{name}, {n} steps"] for n in (2, 3) for name in ("theirs", "ours")
    ]
    results.task_rows[layout["cells"][0]["ids"][0]]["state"] = "diverged"
    figure = render_figure(results, layout, compare=False, suffixes=())
    assert figure.caption == "Test PSNR (dB), mean over 40 patches; mean and 95% interval over 2 or 3 seeds."


def test_updates_that_a_flop_budget_buys_are_shown():
    results = build_results("[grid]\nsteps = [2, 4]")
    for cell in results.study["tables"][0]["cells"]:
        cell["settings"] |= {"flop_budget": 1e12, "updates": 800 // cell["settings"]["steps"]}
    table = format_first_table(results)
    assert list_texts(table)[-1] == ["updates", "400", "200", ""]
    assert "flop_budget=1e+12" in table.notes[-1]


@pytest.mark.parametrize("lower_is_better", [None, True, False])
def test_plugin_metric_has_its_functions_name_and_a_best_value_only_with_a_direction(lower_is_better):
    results = build_results('[[table]]\nnumber = 1\ncolumns = { steps = [1, 2] }\nmetric = ["psnr_db", "mine:mae"]')
    results.study["metrics"] = {"mine:mae": {"lower_is_better": lower_is_better}}
    for row in results.task_rows.values():
        row["mine:mae"] = 1 / row["psnr_db"]
    table = format_first_table(results)
    assert table.caption.startswith("Test PSNR (dB) and mae, mean")
    assert [(cell.text, cell.is_best) for cell in table.panels[0].rows[1][:3]] == [
        ("mae", False),
        ("0.04762", lower_is_better is False),
        ("0.04545", lower_is_better is True),
    ]
