"""The columns and notes that the tables of claims, effects and the best design share."""

from collections.abc import Callable, Iterable, Sequence

from ablator.analysis.study_results import Row, StudyResults
from ablator.analysis.verdicts import Comparison, is_in_decibels
from ablator.report.formatted_table import FormattedCell, Panel
from ablator.schema.labels import format_count, get_metric

COMPARISON_HEADER = ["verdict", "difference", "interval", "pairs", "seeds", "diverged", "to settle"]
NOTE_CONDITIONS: dict[str, Callable[[Row], object]] = {  # a note is printed if its condition holds for any row
    "One seed: a difference without an interval, since it cannot be told from that seed's luck.": (
        lambda row: row["verdict"] == "one seed"
    ),
    "Seeds only: the interval holds for these very test images, because they are of one subject, or the runs have no "
    "scores by subject for this metric.": (lambda row: row["ci_low"] is not None and not row["test_subjects"]),
    "Seeds are added in rounds. A comparison uses those of the last round that all its cells finished, and its "
    "interval is widened so that it holds over all rounds.": lambda row: row["look"],
    "Some cells have seeds that the other side lacks. Those runs are left out here, so a difference can depart from "
    "that of the tables' means.": lambda row: row["unpaired_runs"],
    "To settle: put that seed range in [grid] and run it again; in parentheses is the chance of a verdict. Adding "
    "seeds by hand until there is a verdict gives false ones.": lambda row: row.get("seed_range"),
    "A verdict beside a seed range is marginal: the range's first look would not give it. Follow the advice for it "
    "too, or for no claim.": lambda row: row.get("seed_range") and row["verdict"] != "inconclusive",
    "Stopped: the seeds up to `max` are unlikely to give a verdict.": lambda row: row.get("stopped") == "futility",
    "Not judged: the study holds no such pair of distinct runs.": lambda row: row["verdict"] == "not judged",
    "Tie: both sides have the same score with every seed.": lambda row: row["verdict"] == "tie",
    "Same: pairs whose sides compute the same thing are left out, and a repeated pair counts once.": (
        lambda row: row["pairs_same"]
    ),
    "Unpaired: the two sides have no seed, or no test set, in common.": lambda row: row["pairs_unpaired"],
}
EXCLUSION_LABELS = {"missing": "missing", "one_seed": "of one seed", "same": "same", "unpaired": "unpaired"}
STOP_LABELS = {"futility": "stopped", "max": "max seeds reached"}


def format_difference(value: float, metric: str = "psnr_db") -> str:
    return f"{value:+z{get_metric(metric).format}}"


def format_with_unit(text: str, metric: str) -> str:
    return f"{text} dB" if is_in_decibels(metric) else text


def format_interval(row: Row) -> str:
    return " to ".join(format_difference(row[end], row["metric"]) for end in ("ci_low", "ci_high"))


def format_comparison(row: Row, comparison: Comparison) -> list[str | FormattedCell]:
    """Return one entry for each column of `COMPARISON_HEADER`. The difference has the ids of its runs."""
    interval = "" if row["ci_low"] is None else format_interval(row)
    qualifiers = (["90%"] if row.get("expect") == "equal" else []) + ([] if row["test_subjects"] else ["seeds only"])
    difference = "" if row["difference"] is None else format_difference(row["difference"], row["metric"])
    run_ids = " ".join(dict.fromkeys(comparison.run_ids))
    return [
        row["verdict"],
        FormattedCell(difference, run_ids=run_ids, metric=row["metric"], test=row.get("test") or None),
        f"{interval} ({', '.join(qualifiers)})" if interval and qualifiers else interval,
        _format_pairs(row, comparison),
        f"{row['seeds']:g}" if row["seeds"] else "",
        f"{row['diverged_this']} vs {row['diverged_that']}" if row["diverged_this"] or row["diverged_that"] else "",
        _format_advice(row),
    ]


def _format_pairs(row: Row, comparison: Comparison) -> str:
    """Count the pairs that agree with the mean difference."""
    exclusions = ", ".join(f"{row[f'pairs_{k}']} {label}" for k, label in EXCLUSION_LABELS.items() if row[f"pairs_{k}"])
    is_behind = sum(comparison.gains) < 0
    if row.get("method") in ("regression", "interaction"):
        text = f"fit to {row['cells']} cells"
    elif row["wins"] or row["losses"]:
        text = f"{'behind' if is_behind else 'ahead'} in {row['losses' if is_behind else 'wins']} of {row['pairs']}"
    else:
        text = f"equal in {row['pairs']} of {row['pairs']}" if row["pairs"] else "none"
    return f"{text} ({exclusions})" if exclusions else text


def _format_advice(row: Row) -> str:
    if row.get("seed_range"):
        return f"seed = {row['seed_range']} ({row['verdict_probability']:.0%})"
    if row["more_seeds"]:
        return f"next round: {format_count(row['look'] + row['more_seeds'], 'seed')}"
    return "more test images" if row["more_test_images"] else STOP_LABELS.get(row.get("stopped", ""), "")


def build_panel(
    header: list[str], entries: Sequence[Sequence[str | FormattedCell]], label_column_count: int, title: str = ""
) -> Panel:
    """Build a panel without the columns that are empty in every row."""
    rows = [[entry if isinstance(entry, FormattedCell) else FormattedCell(entry) for entry in row] for row in entries]
    columns = [column for column in range(len(header)) if any(row[column].text for row in rows)]
    label_column_count = sum(column < label_column_count for column in columns)
    return Panel(title, [[header[c] for c in columns]], [[row[c] for c in columns] for row in rows], label_column_count)


def select_notes(rows: list[Row]) -> list[str]:
    return [note for note, condition in NOTE_CONDITIONS.items() if any(map(condition, rows))]


def find_source_tables(results: StudyResults, run_ids: Iterable[str]) -> list[int]:
    """Return the numbers of the tables that contain any of the runs."""
    id_set = set(run_ids)
    return [t["number"] for t in results.study["tables"] if any(id_set.intersection(c["ids"]) for c in t["cells"])]
