"""The tables of a study's claims, effects and best runs."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator

from ablator.analysis.claims import (
    AUTHORS_TRAINING,
    ClaimComparison,
    build_claim_rows,
    compare_claims,
    find_claim_tables,
)
from ablator.analysis.effects import MAX_INTERACTION_COUNT, estimate_effects, find_best_runs
from ablator.analysis.reported_test import describe_test_set, get_reported_test
from ablator.analysis.study_results import Baseline, Row, StudyResults
from ablator.analysis.verdicts import Comparison
from ablator.report.captions import PUBLISHED_NOTICE
from ablator.report.comparison_format import (
    COMPARISON_HEADER,
    build_panel,
    find_source_tables,
    format_comparison,
    format_difference,
    format_with_unit,
    select_notes,
)
from ablator.report.formatted_table import FormattedCell, FormattedTable
from ablator.report.tables import format_baseline, list_footnotes
from ablator.schema.labels import format_count, get_metric
from core.config.keys import BUDGET_KEYS, KEYS, TRAINING

METHOD_NOTICE = (
    "Mean difference over pairs of cells that differ only in what is compared, seed by seed. Intervals are 95%, and "
    "cover the luck of the seeds and of the test subjects; equivalence is judged on the 90% interval."
)
OTHER_TRAINING_NOTICE = (
    "These networks were not trained as the paper's were, so a verdict holds for this training, and neither confirms "
    "nor refutes the paper."
)
RELATIONS = {"better": "better than", "worse": "worse than", "equal": "equal to"}


def _describe_comparison(row: Row) -> str:
    return f"{row['this']} {RELATIONS[row['expect']]} {row['that']}"


def _format_claim_row(row: Row, item: ClaimComparison) -> list[str | FormattedCell]:
    test = f", on {row['test']}" if "tests" in item.claim else ""
    entries = [_describe_comparison(row) + test, row.get("condition", ""), *format_comparison(row, item.comparison)]
    if row.get("published_db") is None:
        return [*entries, ""]
    pairs = "" if row["published_pairs"] == row["pairs"] else f" ({format_count(row['published_pairs'], 'pair')})"
    return [*entries, f"{row['published_db']:+z.2f}{pairs}"]


def _build_claim_title(rows: list[Row], item: ClaimComparison) -> str:
    """Return the claim's name and text, with its metric, test set and margin, and the keys that it averages over."""
    first, test_sets = rows[0], dict.fromkeys(row["test_set"] for row in rows if row["test_set"])
    details = [
        get_metric(first["metric"], item.names).short_label + (f" on {', '.join(test_sets)}" if test_sets else "")
    ]
    if first["margin"]:
        details.append("margin " + format_with_unit(f"{first['margin']:g}", first["metric"]))
    if keys := dict.fromkeys(row_key for row in rows for row_key in row["averaged_over"].split(", ") if row_key):
        details.append(f"averaged over {', '.join(keys)}")
    return f"{': '.join(filter(None, [first['claim'], first['text'].rstrip('.')]))}. {'; '.join(details)}"


def _describe_averaging(rows: list[Row], items: list[ClaimComparison], is_published: bool) -> Iterator[str]:
    """Yield a note for each change of sign, and for each claim that averages over a hyperparameter of training."""
    row_counts = Counter(row["claim"] for row in rows)
    tunable_keys: dict[str, dict[str, None]] = defaultdict(dict)
    for row, item in zip(rows, items, strict=True):
        test_name = item.test_name if "tests" in item.claim else None
        details = ", ".join(filter(None, [row["this"], row.get("condition"), test_name]))
        label = f"{row['claim']} ({details})" if row_counts[row["claim"]] > 1 else row["claim"]
        for key in item.list_sign_changing_keys():
            means = sorted(item.differences_by_key[key].items(), key=lambda entry: entry[1])
            low, high = (
                f"{format_difference(mean, row['metric'])} at {level}" for level, mean in (means[0], means[-1])
            )
            yield f"{label} changes sign with {key}: from {low} to {high}."
        tunable_keys[row["claim"]] |= dict.fromkeys(filter(_is_hyperparameter, item.differences_by_key))
    for name, keys in tunable_keys.items():
        if keys and not is_published:
            yield (
                f"{name} averages over {', '.join(keys)}, including values that suit neither side. To compare each "
                "design at its best value, list the values under [tune] instead."
            )


def _is_hyperparameter(key: str) -> bool:
    return KEYS[key].role is TRAINING and (KEYS[key].type in (int, float) or "." in key) and key not in BUDGET_KEYS


def _describe_robustness(rows: list[Row]) -> list[str]:
    """Return notes that group the comparisons judged under several conditions by whether their verdicts agree."""
    verdicts_by_comparison: dict[tuple[str, ...], set[str]] = defaultdict(set)
    for row in (row for row in rows if row.get("condition")):
        verdicts_by_comparison[row["claim"], row["this"], row.get("test", "")].add(row["verdict"])
    row_counts = Counter(name for name, *_ in verdicts_by_comparison)
    groups: dict[str, list[str]] = defaultdict(list)
    for (name, *details), verdicts in verdicts_by_comparison.items():
        label = f"{name} ({', '.join(filter(None, details))})" if row_counts[name] > 1 else name
        if verdicts >= {"supported", "contradicted"}:
            groups["Supported under one condition and contradicted under another"].append(label)
        elif conclusive := verdicts & {"supported", "contradicted"}:
            scope = "every condition" if verdicts == conclusive else "some conditions, and undecided under the others"
            groups[f"{min(conclusive).capitalize()} under {scope}"].append(label)
    return [f"{heading}: {', '.join(labels)}." for heading, labels in groups.items()]


def format_claims(results: StudyResults, compare: bool = False) -> FormattedTable:
    panels, items, caption = [], compare_claims(results), METHOD_NOTICE
    claim_rows = build_claim_rows(results, items, compare)
    for name, group in itertools.groupby(zip(claim_rows, items, strict=True), key=lambda pair: pair[0]["claim"]):
        pairs = list(group)
        rows = [row for row, _ in pairs]
        order = list(dict.fromkeys(row["this"] for row in rows))
        entries = [_format_claim_row(*pair) for pair in sorted(pairs, key=lambda pair: order.index(pair[0]["this"]))]
        header = ["claimed", "condition", *COMPARISON_HEADER, "published"]
        if compare and any(row["training"] != AUTHORS_TRAINING for row in rows):
            header[2], caption = "verdict for this training", f"{OTHER_TRAINING_NOTICE} {METHOD_NOTICE}"
        panels.append(panel := build_panel(header, entries, 3, _build_claim_title(rows, pairs[0][1])))
        variants = (claim for claim in results.study["claims"] if claim["name"] == name)
        panel.source_tables = sorted({number for claim in variants for number in find_claim_tables(results, claim)})
    notes = [*_describe_averaging(claim_rows, items, results.is_published), *select_notes(claim_rows)]
    if results.is_published:
        return FormattedTable("Claims (published)", "", f"{PUBLISHED_NOTICE} {METHOD_NOTICE}", panels, notes)
    if compare:
        from ablator.analysis.published import describe_table_departures  # slow to import

        numbers = {number for panel in panels for number in panel.source_tables}
        notes += ["Published: the same difference between the paper's counterparts of these cells."]
        notes += [describe_table_departures([table for table in results.study["tables"] if table["number"] in numbers])]
    return FormattedTable("Claims", "", caption, panels, _describe_robustness(claim_rows) + notes)


def format_effects(results: StudyResults, is_summary: bool = False) -> list[FormattedTable]:
    """Return the effects and the best runs. A summary omits the interactions, and the reason for having no effect."""
    effects = estimate_effects(results, includes_interactions=not is_summary)
    main_effects = [effect for effect in effects if effect[0]["method"] != "interaction"]
    interactions = [effect for effect in effects if effect[0]["method"] == "interaction"]
    tables = [_format_main_effects(results, main_effects) if main_effects or not is_summary else None]
    tables += [_format_interactions(results, interactions) if interactions else None, _format_best_runs(results)]
    return [table for table in tables if table]


def _build_effects_table(
    results: StudyResults, name: str, caption: str, effects: list[tuple[Row, Comparison]]
) -> FormattedTable:
    entries = []
    for row, comparison in effects:
        separator = ", minus that " if row["method"] == "interaction" else " vs "
        entries.append([row["key"], row["this"] + separator + row["that"], *format_comparison(row, comparison)])
    panels = [build_panel(["key", "comparison", *COMPARISON_HEADER], entries, 3)] if entries else []
    rows = [row for row, _ in effects]
    notes = [
        f"{key} is aliased with {keys}." for key, keys in {r["key"]: r["aliased_with"] for r in rows}.items() if keys
    ]
    suffix = " (published)" if results.is_published else ""
    return FormattedTable(name + suffix, "", caption, panels, notes + select_notes(rows))


def _format_main_effects(results: StudyResults, effects: list[tuple[Row, Comparison]]) -> FormattedTable:
    estimated = [effect for effect in effects if effect[0]["method"]]
    rows, methods = [row for row, _ in estimated], {row["method"] for row, _ in estimated}
    sources = {"pairs": "over pairs of cells that differ in that key alone", "regression": "by regression on all keys"}
    if rows:
        source = ", or else ".join(text for method, text in sources.items() if method in methods)
        caption = f"Change in PSNR (dB) on {rows[0]['test_set']}, {source}."
    else:
        caption = "No effect can be estimated." if effects else "No key is swept, so there is no effect to estimate."
    if count := sum(row["ci_low"] is not None for row in rows):
        caption += " The interval is 95%." if count == 1 else f" All {count} intervals hold together at 95%."
    table = _build_effects_table(results, "Which choices matter?", caption, estimated)
    if "regression" in methods:
        aliases = "" if any(row["aliased_with"] for row in rows) else " No effect is aliased with one of two keys."
        table.notes.insert(0, f"Regression assumes that interactions of three or more keys are small.{aliases}")
    confounded: dict[frozenset[str], list[str]] = defaultdict(list)
    for row in (row for row, _ in effects if not row["method"]):
        confounded[frozenset([row["key"], *row["aliased_with"].split(", ")]) - {""}].append(row["this"])
    for keys, labels in confounded.items():
        table.notes.append(f"No estimate for {', '.join(labels)}: {', '.join(sorted(keys))} change only together.")
    return table


def _format_interactions(results: StudyResults, effects: list[tuple[Row, Comparison]]) -> FormattedTable:
    caption = (
        f"How much the effect of one key on PSNR (dB), on {effects[0][0]['test_set']}, changes with another key. "
        f"Listed are up to {MAX_INTERACTION_COUNT} of the largest interactions that the seeds cannot explain, or with "
        "one seed, of all. Each comes from the largest balanced table in which both keys vary."
    )
    return _build_effects_table(results, "Interactions", caption, effects)


def _format_best_runs(results: StudyResults) -> FormattedTable | None:
    if results.is_published or not (best_runs := list(find_best_runs(results))):
        return None
    entries: list[list[str | FormattedCell]] = []
    baselines, test_name = [], get_reported_test(results)
    for run, problem, design, _ in best_runs:
        value = run.get("linear_psnr_db")
        baselines.append("" if value is None else format_baseline(Baseline(value, run["linear_kind"] == "adjoint")))
        scores = (
            FormattedCell(f"{run.get(metric):.2f}", run_ids=run["run_id"], metric=metric, test=test_name)
            for metric in ("val_psnr_db", "psnr_db")
        )
        entries.append([problem, design, run["run_id"][:8], *scores, baselines[-1]])
    panel = build_panel(["problem", "design", "run", "validation", "test", "linear"], entries, 3)
    test_set = describe_test_set(results, test_name, (run.cell for run in best_runs))
    caption = f"PSNR (dB) of the finished run that is best on validation, tested on {test_set}."
    notes = list_footnotes(baselines)
    if not all(find_source_tables(results, [run.task_row["run_id"]]) for run in best_runs):
        notes.append("Runs that only a figure shows are included, so the best run may be in no table.")
    return FormattedTable("Best run", "", caption, [panel], notes)
