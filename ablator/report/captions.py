"""The one-sentence caption of a table or a figure, and the notes on its settings and its completeness."""

from collections import Counter
from collections.abc import Collection, Iterator

from ablator.analysis.hidden_settings import (
    TRAINING_AMOUNT_KEYS,
    HiddenSettings,
    collect_candidate_values,
    find_hidden_keys,
    get_fixed_settings,
    group_hidden_settings,
)
from ablator.analysis.study_results import StudyResults
from ablator.analysis.table_cells import list_base_cells
from ablator.schema.labels import (
    DisplayNames,
    describe_settings,
    find_varying_keys,
    flatten_label,
    format_count,
    format_value,
    get_baseline_label,
    get_metric,
    strip_directories,
)
from ablator.schema.records import FINISHED, Kind, State, Values
from ablator.schema.studies import (
    Cell,
    Layout,
    get_task_kind,
    is_being_tuned,
    list_auxiliary_ids,
    list_scored_ids,
    shows_inference_time,
)
from core.config.keys import FASTMRI

PUBLISHED_NOTICE = "As published by Chen, Chen, Maleki and Jalali; not measured here."
SIMULATED_NOTICE = "K-space is simulated from the images."
ADAPTIVE_SEEDS_NOTICE = (
    "Seeds were added only to the cells of open claims. The verdicts account for that; these intervals do not."
)


def _join_words(words: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


def _format_range(counts: Collection[int]) -> str:
    low, high = min(counts), max(counts)
    return f"{low:,}" if low == high else f"{low:,} {'or' if high == low + 1 else 'to'} {high:,}"


def _list_metric_names(layout: Layout) -> list[str]:
    return [layout["metric"], *layout.get("more_metrics", ())]


def count_planned_seeds(layout: Layout) -> set[int]:
    """Return the distinct seed counts of the cells. Those that are being tuned count only if all are."""
    cells = [cell for cell in layout["cells"] if not is_being_tuned(cell)] or layout["cells"]
    return {len(cell["seeds"]) for cell in cells}


def build_caption(
    results: StudyResults, layout: Layout, subject: str | None = None, seed_counts: Collection[int] = ()
) -> str:
    """Return a sentence that names the quantity, the test set, the seeds and the tuned keys.

    `subject` replaces the quantity and the test set, and `seed_counts` replaces the planned counts.
    """
    clauses = [subject or _describe_subject(results, layout)]
    metrics = map(get_metric, _list_metric_names(layout))
    if not results.is_published and any(metric.needs_training and not metric.is_cost for metric in metrics):
        counts = seed_counts or count_planned_seeds(layout)
        clauses.append(f"mean and 95% interval over {_format_range(counts)} seeds" if max(counts) > 1 else "one seed")
    if tuned_keys := list(collect_candidate_values(layout["cells"])):
        clauses.append(f"{_join_words(tuned_keys)} tuned on validation")
    return f"{PUBLISHED_NOTICE} " * results.is_published + "; ".join(clauses) + "."


def _describe_subject(results: StudyResults, layout: Layout) -> str:
    names = results.study.get("labels")
    metrics = [get_metric(name, names) for name in _list_metric_names(layout)]
    scored = [metric for metric in metrics if metric.uses_test_set]
    others = [metric.label for metric in metrics if not metric.uses_test_set]
    if not scored:
        return _join_words(others)
    labels = _join_words([scored[0].label, *(metric.short_label for metric in scored[1:])])
    tests = [results.tests[name] for name in dict.fromkeys(cell["test"] for cell in layout["cells"] if "test" in cell)]
    sizes = {cell["n_test"] or 0 for cell in layout["cells"]}
    kinds = sorted({"whole image" if test["images"] else "patch" for test in tests} or ["patch"])
    if any(is_measured := [cell["settings"].get("protocol") == FASTMRI for cell in layout["cells"]]):
        kinds = ["volume"] if all(is_measured) else [*kinds, "volume"]
    nouns = " or ".join(kind if sizes == {1} else {"patch": "patches"}.get(kind, f"{kind}s") for kind in kinds)
    sample = f"{'each of' if 'images_along' in layout else 'mean over'} {_format_range(sizes)} {nouns}"
    if tests:
        swept_keys = find_varying_keys([test["changes"] for test in tests])
        fixed = {key: value for key, value in tests[0]["changes"].items() if key not in swept_keys}
        changes = describe_settings(strip_directories(fixed), names)
        test_names = _join_words(list(dict.fromkeys(test["group"] for test in tests))) + (changes and f" ({changes})")
        if "image_name" in layout:
            return f"{layout['image_name']} of {test_names}, with its PSNR and SSIM, and the absolute error below"
        labels += f" on {test_names}"
    return f"{labels}, {sample}" + (f"; {_join_words(others)}" if others else "")


def build_settings_notes(results: StudyResults, layout: Layout) -> list[str]:
    """Return notes on the settings that the labels omit: those that differ, those that were tuned, and the fixed ones.

    A table's body shows its tuned values and amounts of training, so they are left out.
    """
    cells, names, is_table = list_base_cells(layout), results.study.get("labels"), layout["kind"] == "table"
    keys = [key for key in find_hidden_keys(cells, names) if not (is_table and key in TRAINING_AMOUNT_KEYS)]
    notes = [_describe_hidden_settings(group, names, is_table) for group in group_hidden_settings(cells, keys, names)]
    notes += _describe_tuning(cells, names, is_table)
    if "seed_range" in results.study and any(cell.get("adds_seeds") for cell in cells):
        notes.append(ADAPTIVE_SEEDS_NOTICE)
    if not results.is_published and any(_has_simulated_kspace(cell["settings"]) for cell in cells):
        notes.append(SIMULATED_NOTICE)
    prefix = "Trained with" if "test" in cells[0] else "Settings:"
    fixed = describe_settings(get_fixed_settings(cells, names), names)
    return [*notes, f"{prefix} {fixed}.{_describe_pixel_ranges(results, layout)}"]


def _has_simulated_kspace(settings: Values) -> bool:
    return settings["matrix"] == "fourier" and settings.get("protocol") != FASTMRI


def _describe_hidden_settings(group: HiddenSettings, names: DisplayNames | None, is_table: bool) -> str:
    axes = _join_words([axis if is_table or axis == "panel" else "legend entry" for axis in group.axes])
    parts = [f"{flatten_label(list(label))}: {describe_settings(v, names)}" for label, v in group.by_label.items()]
    parts += [f"unless stated: {describe_settings(group.common, names)}"] if group.common else []
    return f"Settings by {axes} – {'; '.join(parts)}."


def _describe_tuning(cells: list[Cell], names: DisplayNames | None, is_table: bool) -> Iterator[str]:
    for key, values in collect_candidate_values(cells).items():
        if values:
            yield f"Candidates for {key}: {', '.join(map(format_value, values))}."
    chosen = [cell for cell in cells if "tuned" in cell and not is_being_tuned(cell)]
    if chosen and not is_table:
        parts = {
            flatten_label(cell["panel"] + cell["row"]): describe_settings(
                {key: cell["settings"].get(key) for key in cell["tuned"]}, names
            )
            for cell in chosen
        }
        yield f"Chosen on validation – {'; '.join(': '.join(filter(None, part)) for part in parts.items())}."


def _describe_pixel_ranges(results: StudyResults, layout: Layout) -> str:
    """State the range that PSNR refers to, unless it is 0 to 255 or the settings already state it."""
    cells = (cell for cell in layout["cells"] if None in (cell["settings"]["low"], cell["settings"]["peak"]))
    runs = (run for cell in cells for run_id in cell["ids"][:1] if (run := results.task_rows.get(run_id)))
    ranges = dict.fromkeys((run["low"], run["peak"]) for run in runs if run.get("peak") is not None)
    if ranges.keys() <= {(0, 255)}:
        return ""
    return f" Range: {'; '.join(f'low={format_value(low)}, peak={format_value(peak)}' for low, peak in ranges)}."


def build_measurement_notes(results: StudyResults, layout: Layout) -> list[str]:
    """Return notes on the baselines' tuned regularization weights, and on the devices that were timed."""
    cells, rows, notes = layout["cells"], results.task_rows, []
    for name in dict.fromkeys(name for cell in cells for name in cell.get("baselines", ())):
        task_ids = dict.fromkeys(i for cell in cells if (i := cell.get("baselines", {}).get(name)) in rows)
        if weights := [f"{weight:.2g}" for task_id in task_ids if (weight := rows[task_id].get("weight"))]:
            text = weights[0] if len(set(weights)) == 1 else f"{', '.join(weights)}, in the order of its scores"
            label = get_baseline_label(name, results.study.get("labels"))
            notes.append(f"The weight of {label}, chosen on validation, is {text}.")
    for is_shown, metric, prefix in (
        (shows_inference_time(layout), "inference_ms", "Timed in fp32, on"),
        ("train_seconds" in _list_metric_names(layout), "train_seconds", "Trained on"),
    ):
        runs = (rows[run_id] for cell in cells for run_id in cell["ids"] if run_id in rows)
        if is_shown and (devices := sorted({run["device"] for run in runs if run.get(metric)})):
            notes.append(f"{prefix} {' or '.join(devices)}.")
    return notes


def build_missing_notes(results: StudyResults, layout: Layout) -> list[str]:
    """Return notes that count the layout's unfinished and diverged tasks, and its cells that are being tuned."""
    cells = [cell for cell in layout["cells"] if not is_being_tuned(cell)]
    is_scored = layout["kind"] != "history" and any(get_metric(n).uses_test_set for n in _list_metric_names(layout))
    task_ids = {task_id for cell in cells for task_id in list_auxiliary_ids(cell) if is_scored}
    if "image_name" not in layout:
        task_ids.update(
            i for cell in cells for i in (list_scored_ids(cell, results.tests) if is_scored else cell["ids"])
        )
    states = Counter(map(results.get_state, task_ids))
    noun = "evaluation" if is_scored and layout["cells"][0].keys() & {"baselines", "test"} else "run"
    total = format_count(states.total(), "measurement" if get_task_kind(layout) == Kind.EVALUATE else noun)
    missing = {state: count for state, count in sorted(states.items()) if state not in FINISHED}
    details = ", ".join(f"{count:,} {state}" for state, count in missing.items())
    notes = [f"Missing: {sum(missing.values()):,} of {total} ({details})."] if missing else []
    if tuning_count := sum(map(is_being_tuned, base_cells := list_base_cells(layout))):
        notes.append(f"Still being tuned: {tuning_count:,} of {format_count(len(base_cells), 'cell')}.")
    return notes + ([f"Diverged: {states[State.DIVERGED]:,} of {total}."] if states[State.DIVERGED] else [])
