"""Render results.tex, which gives a paper's prose every table cell and verdict by name."""

import itertools
import re
from collections.abc import Iterator

from ablator.analysis.claims import evaluate_claims
from ablator.analysis.study_results import StudyResults
from ablator.report.formatted_table import FormattedTable, Panel
from ablator.report.latex import build_slug, escape_latex
from ablator.schema.labels import get_metric

PREAMBLE = r"""% From `ablator report --all`. \ablator{NAME} prints a value below. An unknown NAME is an error.
\providecommand{\ablator}[1]{\ifcsname ablator/\detokenize{#1}\endcsname\csname ablator/\detokenize{#1}\endcsname
  \else\errmessage{results.tex defines no \detokenize{#1}}\fi}
"""
_SCORE = re.compile(r"([+-]?\d[\d,.]*(?:e[+-]\d+)?)(?: ± ([\d,.e+-]+))?(?: \(n=.*|[†‡§])?")

_Macro = tuple[list[str], dict[str, str]]  # the parts of its name, and its texts by suffix


def render_macros(results: StudyResults, tables: list[FormattedTable]) -> str:
    """Define a macro for each cell of the numbered `tables`, as they print it, and for each row of the claims."""
    macros = [
        ([str(table.number), *parts], texts)
        for table in (table for table in tables if table.number is not None)
        for panel in table.panels
        for parts, texts in _iter_cell_macros(panel)
    ]
    prefix, lines = results.study["name"] + "-published" * results.is_published, []
    used_names: set[str] = set()
    for parts, texts in [*macros, *_iter_claim_macros(results)]:
        stem = "/".join(filter(None, map(build_slug, [prefix, *parts])))
        alternatives = itertools.chain([stem], (f"{stem}-{count}" for count in itertools.count(2)))
        name = next(name for name in alternatives if used_names.isdisjoint(name + suffix for suffix in texts))
        used_names.update(name + suffix for suffix in texts)
        for suffix, text in texts.items():
            value = re.sub(r"^-(?=\d)", r"\\ensuremath{-}", escape_latex(text))
            lines.append(rf"\expandafter\def\csname ablator/{name}{suffix}\endcsname{{{value}}}")
    return PREAMBLE + "".join(f"{line}\n" for line in lines)


def _iter_cell_macros(panel: Panel) -> Iterator[_Macro]:
    label_count, columns = panel.label_column_count, list(zip(*panel.header, strict=True))
    labels: list[str] = []
    for index, row in enumerate(panel.rows):
        texts = [cell.text for cell in row[:label_count]]
        is_footer = index >= len(panel.rows) - panel.footer_row_count
        if labels and label_count > 1 and not any(texts[:-1]) and not is_footer:  # another line of the row above
            labels = [*labels[:-1], texts[-1]]
        else:
            keys = ("" if is_footer else column[-1] for column in columns)
            labels = [f"{key}={text}" if key and text else text for key, text in zip(keys, texts, strict=False)]
            labels[-1] = "" if label_count > 1 and labels[-1] in ("network", "measured") else labels[-1]
        for column, cell in zip(columns[label_count:], row[label_count:], strict=True):
            if match := _SCORE.fullmatch(cell.text.rstrip("†")):
                yield [panel.title, *labels, *column], {"": match[1]} | ({"/pm": match[2]} if match[2] else {})
            elif cell.text:
                yield [panel.title, *labels, *column], {"": cell.text}


def _iter_claim_macros(results: StudyResults) -> Iterator[_Macro]:
    """Name each row by its claim, and by the fields in which the claim's rows differ."""
    for claim, group in itertools.groupby(evaluate_claims(results), key=lambda row: row["claim"]):
        rows = list(group)
        fields = [key for key in ("this", "that", "test", "condition") if len({row.get(key) for row in rows}) > 1]
        for row in rows:
            number_format = f"+z{get_metric(row['metric']).format}"
            numbers = {"/difference": row["difference"], "/low": row["ci_low"], "/high": row["ci_high"]}
            texts = {suffix: format(number, number_format) for suffix, number in numbers.items() if number is not None}
            yield [claim, *(row.get(key) or "" for key in fields)], {"": row["verdict"]} | texts
