"""The answer: the design to build, with its score, margin and cost, and the evidence against it."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from statistics import fmean

from ablator.analysis.best_design import TOLERANCE_DB, BestDesign, Design, conflicts_with, select_best_design
from ablator.analysis.claims import build_claim_rows, compare_claims
from ablator.analysis.study_results import StudyResults
from ablator.report.comparison_format import (
    COMPARISON_HEADER,
    build_panel,
    find_source_tables,
    format_comparison,
    format_difference,
    format_interval,
    format_with_unit,
    select_notes,
)
from ablator.report.formatted_table import FormattedCell, FormattedTable, Panel
from ablator.schema.labels import (
    describe_settings,
    find_varying_keys,
    format_count,
    format_duration,
    get_metric,
    strip_directories,
)
from ablator.schema.records import FINISHED
from ablator.schema.studies import Cell, get_design_settings, list_run_ids

SCORE_COLUMNS = {"psnr_db": "PSNR (dB)", "parameters": "parameters", "flop": "FLOP", "train_seconds": "training (s)"}


class _CaptionNumbers(list[FormattedCell]):
    """The numbers of the caption in their order, each with the runs that it is computed from."""

    def cite(self, text: str, run_ids: Iterable[str], metric: str, test_name: str | None = None) -> str:
        self.append(FormattedCell(text, run_ids=" ".join(dict.fromkeys(run_ids)), metric=metric, test=test_name))
        return text


def _list_run_ids(*designs: Design) -> list[str]:
    return [run_id for design in designs for cell in design.cells for run_id in cell["ids"]]


def format_best_design(results: StudyResults) -> FormattedTable | None:
    if results.is_published or not (best := select_best_design(results)):
        return None
    numbers = _CaptionNumbers()
    sentences = [f"Build {best.design.label}.", _describe_margin(best, numbers), *_describe_evidence(best, numbers)]
    sentences += [*_describe_cost(best, numbers), *_describe_claims(results, best, numbers)]
    rows = zip(best.comparison_rows, best.comparisons, strict=True)
    entries = [[row["that"], *format_comparison(row, comparison)] for row, comparison in rows]
    leads = build_panel(["against", *COMPARISON_HEADER], entries, 2, "Its lead in PSNR (dB)")
    leads.source_tables = find_source_tables(results, (i for c in best.comparisons for i in c.run_ids))
    notes = [*_list_notes(results, best), *select_notes(best.comparison_rows)]
    caption, panels = " ".join(sentences), [_format_scores(best), leads]
    return FormattedTable("The answer", "", caption, panels, notes, is_best_design=True, caption_numbers=numbers)


def _describe_margin(best: BestDesign, numbers: _CaptionNumbers) -> str:
    mean = fmean(best.results.get_cell_value(cell).mean or 0 for cell in best.design.cells)
    score = numbers.cite(f"{mean:.2f} dB", _list_run_ids(best.design), "psnr_db", best.test_name)
    average = f", averaged over {len(best.problems)} problems" if len(best.problems) > 1 else ""
    rank = "best on validation" + (" among the designs with several seeds" if best.unreplicated_leader else "")
    text, row = f"It is {rank}, and scores {score} on {best.test_set}{average}", best.comparison_rows[0]
    if row["verdict"] == "tie":
        return f"{text}: a tie with {row['that']}."
    if row["difference"] is None:
        return f"{text}."
    interval = "" if row["ci_low"] is None else f" ({format_interval(row)})"
    margin = f"{format_difference(row['difference'])} dB"
    numbers.cite(margin, best.comparisons[0].run_ids, "psnr_db", best.test_name)
    return f"{text}: {margin}{interval} against the runner-up, {row['that']}."


def _describe_evidence(best: BestDesign, numbers: _CaptionNumbers) -> Iterator[str]:
    rows = best.comparison_rows
    if all(row["ci_low"] is None for row in rows):
        yield "Without several seeds on both sides, no lead can be told from luck."
    elif len(rows) == 1:
        yield f"That difference is {'' if rows[0]['verdict'] in ('better', 'worse') else 'not '}significant."
    else:
        counts = Counter(row["verdict"] for row in rows)
        total = ("its nearest " if len(best.competitors) > len(rows) else "") + format_count(len(rows), "alternative")
        behind = f", and behind {counts['worse']}" if counts["worse"] else ""
        yield f"It is significantly ahead of {counts['better'] or 'none'} of {total}{behind}."
    if leader := best.unreplicated_leader:
        lead = leader.validation_db - best.design.validation_db
        lead_text = numbers.cite(f"{lead:.2f} dB", _list_run_ids(leader, best.design), "val_psnr_db")
        yield f"{leader.label} is {lead_text} higher on validation, but with one seed, whose luck could explain that."
    problems = [
        problem
        for problem, cell in zip(best.problems, best.design.cells, strict=True)
        if (linear_db := best.results.get_linear_baseline([cell]).value) is not None
        and linear_db > (best.results.get_cell_value(cell).mean or 0)
    ]
    if problems:
        yield "The linear baseline still beats it" + (f" at {'; '.join(problems)}." if any(problems) else ".")


def _describe_claims(results: StudyResults, best: BestDesign, numbers: _CaptionNumbers) -> Iterator[str]:
    items = compare_claims(results)
    rows = build_claim_rows(results, items)
    for item, row in zip(items, rows, strict=True):
        if conflicts_with(best.design, item):
            difference = format_with_unit(format_difference(row["difference"], row["metric"]), row["metric"])
            numbers.cite(difference, item.comparison.run_ids, row["metric"], item.test_name)
            metric = "" if row["metric"] == "psnr_db" else f" in {get_metric(row['metric'], item.names).short_label}"
            test_set = "" if row["test_set"] == best.test_set else f" on {row['test_set']}"
            average = f", averaged over {row['averaged_over']}" if row["averaged_over"] else ""
            yield (
                f"This conflicts with {row['claim']} ({row['verdict']}): {row['this']} against {row['that']} gives "
                f"{difference}{metric}{test_set}{average}."
            )
    if verdicts := Counter(row["verdict"] for row in rows):
        yield f"Claims: {', '.join(f'{count} {verdict}' for verdict, count in verdicts.most_common())}."


def _describe_cost(best: BestDesign, numbers: _CaptionNumbers) -> Iterator[str]:
    parameter_count, seconds = (
        fmean(best.results.get_cell_value(cell, metric).mean or math.nan for cell in best.design.cells)
        for metric in ("parameters", "train_seconds")
    )
    if not math.isnan(parameter_count + seconds):
        run_ids = _list_run_ids(best.design)
        size = numbers.cite(format_count(round(parameter_count), "parameter"), run_ids, "parameters")
        yield f"It has {size} and trains in {numbers.cite(format_duration(seconds), run_ids, 'train_seconds')}."
    if (cheapest := best.cheapest) and cheapest.flop_ratio < 1:
        run_ids = _list_run_ids(cheapest.design, best.design)
        drop = numbers.cite(f"{cheapest.psnr_drop_db:.2f} dB", run_ids, "val_psnr_db")
        ratio = numbers.cite(f"{cheapest.flop_ratio:.0%}", run_ids, "flop")
        yield (
            f"The cheapest design within {TOLERANCE_DB} dB of it is {cheapest.design.label}: "
            f"{drop} lower on validation, for {ratio} of the FLOP."
        )
    elif cheapest:
        yield f"It is also the cheapest design within {TOLERANCE_DB} dB of its score."


def _format_score(best: BestDesign, cell: Cell, metric: str) -> FormattedCell:
    mean = best.results.get_cell_value(cell, metric).mean
    text = "" if mean is None else f"{mean:{get_metric(metric).format}}"
    return FormattedCell(text, run_ids=" ".join(cell["ids"]), metric=metric, test=best.test_name)


def _format_scores(best: BestDesign) -> Panel:
    """Return the design's score and costs on each problem, with the values that `[tune]` chose."""
    entries: list[list[str | FormattedCell]] = []
    names = best.results.study.get("labels")
    for problem, cell in zip(best.problems, best.design.cells, strict=True):
        chosen = describe_settings({key: cell["settings"][key] for key in cell.get("tuned", ())}, names)
        seed_count = str(len(best.results.get_cell_value(cell).by_seed))
        entries.append([problem, chosen, seed_count, *(_format_score(best, cell, metric) for metric in SCORE_COLUMNS)])
    header = ["problem", "tuned", "seeds", *SCORE_COLUMNS.values()]
    panel = build_panel(header, entries, 2, f"{best.design.label} on {best.test_set}")
    panel.source_tables = find_source_tables(best.results, _list_run_ids(best.design))
    return panel


def _list_notes(results: StudyResults, best: BestDesign) -> Iterator[str]:
    all_settings = [get_design_settings(design.cells[0]) for design in (best.design, *best.competitors)]
    values = strip_directories({key: all_settings[0][key] for key in find_varying_keys(all_settings)})
    if (settings := describe_settings(values, results.study.get("labels"))) != best.design.label:
        yield f"Of the keys that the designs differ in, it has: {settings}."
    if any(row["ci_low"] is not None for row in best.comparison_rows):
        advice = " A [[claim]] about two of them has a narrower interval." if len(all_settings) > 2 else ""
        yield f"The intervals hold together at 95%, whichever of the {len(all_settings)} designs is selected.{advice}"
    if best.omitted_problem_count:
        yield f"Left out: {format_count(best.omitted_problem_count, 'problem')} on which fewer designs were tried."
    if best.omitted_design_count:
        yield f"Left out: {format_count(best.omitted_design_count, 'design')} that no table shows."
    if unfinished_count := sum(best.results.get_state(i) not in FINISHED for i in list_run_ids(results.study)):
        yield f"This may change, with {format_count(unfinished_count, 'run')} yet to finish."
