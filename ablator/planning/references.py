"""Parse a grid's `[[reference]]` sections, and check each published value against the cells of its table."""

import logging
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, StringConstraints

from ablator.planning.sections import AsList, Section
from ablator.planning.values import flatten_components, parse_sweep
from ablator.schema.records import Values
from ablator.schema.references import format_selector_value, get_tested_problem, is_selected
from ablator.schema.studies import Layout, Reference, ReferenceValue, TestDefinition
from ablator.schema.validation import validate_section
from core.config.keys import KEYS, PROBLEM_KEYS, get_parent_key, is_argument_key
from core.config.registry import METRICS, is_plugin
from core.utils.errors import InputError, format_unknown_choice

Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


class ReferenceSection(BaseModel):
    model_config = ConfigDict(extra="forbid")

    table: Annotated[int, Field(ge=1)]
    label: Text
    citation: Text
    values: Annotated[list[Values], AsList, Field(min_length=1)]


def parse_references(
    sections: list[Section], inherited: list[Reference], tables: Collection[int], base: Path, prefix: str
) -> list[Reference]:
    """Return `inherited` updated with `sections`. `tables` are the grid's table numbers, and `prefix` starts errors."""
    references: dict[tuple[int, str], Reference] = {}
    for raw_section in sections:
        context = f"{prefix} {raw_section.get('label', '')}".strip()
        section = validate_section(ReferenceSection, raw_section, context)
        if section.table not in tables:
            raise InputError(f"{context}: there is no table {section.table}")
        if (section.table, section.label) in references:
            raise InputError(f"{context} is declared twice for table {section.table}")
        values = [value for raw_value in section.values for value in _parse_value(raw_value, base, context)]
        reference = Reference(table=section.table, label=section.label, citation=section.citation, values=values)
        references[section.table, section.label] = reference
    return list(({(r["table"], r["label"]): r for r in inherited if r["table"] in tables} | references).values())


def _parse_value(raw_value: Values, base: Path, context: str) -> Iterator[ReferenceValue]:
    """Yield a value for each metric of one inline table, such as { rate = 0.1, psnr_db = 28.69, ssim = 0.86 }."""
    scores = {key: value for key, value in raw_value.items() if key in METRICS or is_plugin(key)}
    names = {key: raw_value[key] for key in ("test", "image") if key in raw_value}
    settings = {key: value for key, value in raw_value.items() if key not in scores and key not in names}
    for key in settings:
        if key not in KEYS and not is_argument_key(key):
            choices = [*METRICS, *PROBLEM_KEYS, "test", "image"]
            raise InputError(f"{context}: {format_unknown_choice('metric or key', key, choices)}")
        if get_parent_key(key) not in PROBLEM_KEYS:
            raise InputError(f"{context}: {key} is not a key of the problem; name the published design in `label`")
    if not scores:
        raise InputError(f"{context}: {raw_value} has no score, such as psnr_db = 28.69")
    sweep = flatten_components(parse_sweep(settings, base, context))
    for key in [k for k, v in sweep.items() if len(v) > 1] + [k for k, v in names.items() if not isinstance(v, str)]:
        raise InputError(f"{context}: {key} needs one {'name' if key in names else 'value'} in each entry of `values`")
    where = {key: format_selector_value(key, values[0]) for key, values in sweep.items()}
    where |= {"test": names["test"]} if "test" in names else {}
    for metric, score in scores.items():
        if isinstance(score, bool) or not isinstance(score, int | float) or not math.isfinite(score):
            raise InputError(f"{context}: {metric} = {score!r}: expected a finite number")
        yield ReferenceValue(where=where, image=names.get("image"), metric=metric, score=score)


def attach_references(
    table: Layout, references: Sequence[Reference], test_list: list[TestDefinition], overridden: Collection[str]
) -> None:
    """Store in `table` the references to its number. Raise InputError unless each value matches exactly one problem.

    A value that selects on one of the `overridden` keys, which `--set` or `extends` replaced, may match none.
    """
    tests = {test["name"]: test for test in test_list}
    for reference in (r for r in references if table["kind"] == "table" and r["table"] == table["number"]):
        context, values = f"reference {reference['label']} in table {table['number']}", {}
        for value in reference["values"]:
            entry = ", ".join(f"{k} = {v}" for k, v in [*value["where"].items(), (value["metric"], value["score"])])
            try:
                problem = _find_problem(table, value, tests)
                image = _find_image(table, value["image"], problem, tests)
            except _NoMatchError as error:
                if not value["where"].keys() & set(overridden):
                    raise InputError(f"{context}: {{ {entry} }} matches no cell; {error}") from None
                logging.getLogger("ablator").warning("%s: { %s } is left out, since %s", context, entry, error)
                continue
            except InputError as error:
                raise InputError(f"{context}: {{ {entry} }}: {error}") from None
            if (key := (*problem.values(), image, value["metric"])) in values:
                raise InputError(f"{context}: {{ {entry} }} is the second {value['metric']} for one problem")
            values[key] = value | {"image": image}
        if values:
            table["references"] = [*table.get("references", ()), reference | {"values": list(values.values())}]


class _NoMatchError(Exception):
    """No cell has the selected problem. The message lists the values that the table has."""


def _find_problem(table: Layout, value: ReferenceValue, tests: Mapping[str, TestDefinition]) -> Values:
    if value["metric"] not in (metrics := [table["metric"], *table.get("more_metrics", ())]):
        raise InputError(f"the table shows {', '.join(metrics)}; add {value['metric']} to its `metric`")
    problems = [get_tested_problem(cell, tests) | {"variant": cell.get("test")} for cell in table["cells"]]
    if not (matches := [problem for problem in problems if is_selected(problem, value["where"])]):
        rows = (", ".join(f"{k} = {format_selector_value(k, p.get(k))}" for k in value["where"]) for p in problems)
        raise _NoMatchError(f"the table has {'; '.join(dict.fromkeys(rows))}".replace("= None", "unset"))
    # `patches` changes only the training set, so its values share one published score.
    if keys := [key for key in matches[0] if key != "patches" and any(m.get(key) != matches[0][key] for m in matches)]:
        selectors = [key for key in keys if key != "variant"] or ["a [[test]] for each dataset, and its name as test"]
        raise InputError(f"it matches several problems; add {' or '.join(selectors)}")
    return matches[0]


def _find_image(table: Layout, image: str | None, problem: Values, tests: Mapping[str, TestDefinition]) -> str | None:
    if image is None:
        return None
    if "images_along" not in table:
        raise InputError(f'image = "{image}" needs a table with "image" on an axis')
    if image not in (images := tests[problem["variant"]]["images"]):
        raise InputError(format_unknown_choice("image", image, images))
    return image
