"""The table of what `[tune]` chose."""

from ablator.analysis.study_results import StudyResults
from ablator.analysis.tuning import Trial, Tuning, list_tunings
from ablator.report.formatted_table import FormattedCell, FormattedTable, Panel
from ablator.schema.labels import DisplayNames, describe_settings, find_varying_keys, strip_directories
from ablator.schema.studies import Layout, get_design_settings

CAPTION = "Validation PSNR (dB) of each candidate, with one seed. Each design and problem gets its best candidate."
SHORT_TRIAL_NOTE = "In parentheses: the score of a shortened trial. A candidate that trails there gets no full trial."
EDGE_NOTE = "At the edge: the best value may lie beyond the list. Extend the list in [tune]; finished trials are kept."


def format_tuning(results: StudyResults, layouts: list[Layout]) -> list[FormattedTable]:
    """Return one table with a row for each tuned design and problem in `layouts`, or none if nothing is tuned."""
    if not (tunings := list_tunings(results, layouts)):
        return []
    designs = [strip_directories(get_design_settings(tuning.cell)) for tuning in tunings]
    keys, names = find_varying_keys(designs) or ["algorithm"], results.study.get("labels")
    labels = list(
        dict.fromkeys(describe_settings(trial.values, names) for tuning in tunings for trial in tuning.trials)
    )
    rows = []
    for design, tuning in zip(designs, tunings, strict=True):
        scores = {describe_settings(trial.values, names): _format_trial(trial) for trial in tuning.trials}
        name = describe_settings({key: design[key] for key in keys if key not in tuning.cell["tuned"]}, names)
        texts = map(FormattedCell, (name, _describe_choice(tuning, names)))
        rows.append([*texts, *(scores.get(label, FormattedCell("")) for label in labels)])
    notes = [SHORT_TRIAL_NOTE] if any(trial.is_short for tuning in tunings for trial in tuning.trials) else []
    notes += [EDGE_NOTE] if any(tuning.edge_keys for tuning in tunings) else []
    panel = Panel("", [["design", "chosen", *labels]], rows, label_column_count=2)
    return [FormattedTable("Tuning", "", CAPTION, [panel], notes)]


def _describe_choice(tuning: Tuning, names: DisplayNames | None) -> str:
    chosen = next((describe_settings(trial.values, names) for trial in tuning.trials if trial.is_chosen), "not yet")
    return f"{chosen} ({', '.join(tuning.edge_keys)} at the edge)" if tuning.edge_keys else chosen


def _format_trial(trial: Trial) -> FormattedCell:
    text = trial.state if trial.val_psnr_db is None else f"{trial.val_psnr_db:.2f}"
    return FormattedCell(f"({text})" if trial.is_short else text, trial.is_chosen, trial.run_id, "val_psnr_db")
