"""Render tables as LaTeX that needs only the booktabs package."""

import itertools
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import replace
from functools import cache

from anyascii import anyascii
from pylatexenc.latexencode import UnicodeToLatexEncoder

from ablator.report.formatted_table import FormattedTable, Panel, replace_control_characters, replace_greek_names

# Page limits of the standard classes, in characters and lines. Larger panels continue below or in the next float.
SMALLEST_FONT = r"\scriptsize"
MAX_WIDTH_BY_FONT = {r"\small": 60, r"\footnotesize": 66, SMALLEST_FONT: 90}
MAX_LINE_COUNT = 48
MAX_LABEL_WIDTH = 22
MAX_COLUMN_WIDTH_PT = 225  # a wider table spans both columns of a two-column document

# Characters that LaTeX cannot typeset without a font package. They are transliterated to ASCII.
_UNSUPPORTED = re.compile("[«»ÐÞðþĄąĐđĘęĮįŉŊŋŲų]|[^ -žΆ-Ώά-ώΑ-Ω–—‖‘’“”†‡•…′⁰-ₜ€ℓ™←-↙∂∆∇∈∑−√∞≈≠≤≥⟨⟩]")
_encoder = UnicodeToLatexEncoder(unknown_char_policy="unihex", unknown_char_warning=False)


@cache
def escape_latex(text: str) -> str:
    if "ᵀ" in text:
        return r"\textsuperscript{T}".join(map(escape_latex, text.split("ᵀ")))
    composed = unicodedata.normalize("NFC", replace_greek_names(replace_control_characters(text)))
    return _encoder.unicode_to_latex(_UNSUPPORTED.sub(lambda match: anyascii(match[0]), composed))


def build_slug(text: str) -> str:
    """Return `text` in characters that are safe in a label or a macro's name."""
    return re.sub(r"[^A-Za-z0-9=.+-]+", "-", anyascii(text)).strip("-")


def build_latex_label(prefix: str, study_name: str, name: str) -> str:
    """Return a label such as "tab:mri-7" for the name "Table 7", or "tab:mri-claims" for "Claims"."""
    identifier = re.sub(r"^(table|figure) ", "", name.lower())
    return f"{prefix}:{build_slug(f'{study_name} {identifier}')}"


def render_table_reference(study_name: str, table_name: str) -> str:
    return rf"Table~\ref{{{build_latex_label('tab', study_name, table_name)}}}"


def render_caption_text(title: str, caption: str) -> str:
    """Join `title`, which is already escaped, and `caption`."""
    period = "" if title.endswith((".", "?")) else "."
    return " ".join(filter(None, [title and rf"\textbf{{{title}{period}}}", escape_latex(caption)]))


def render_notes(notes: list[str]) -> list[str]:
    return [rf"{{\scriptsize\raggedright {escape_latex(note)}\par}}" for note in notes]


def render_latex(table: FormattedTable, study_name: str = "", is_numbered: bool = True) -> str:
    """Render `table` as floats. The first has a caption and a label, unless `is_numbered` is False."""
    blocks = [block for panel in table.panels for block in _split_panel(panel)]
    width = max(map(_measure_width, blocks), default=0)
    font = next((font for font, max_width in MAX_WIDTH_BY_FONT.items() if width <= max_width), SMALLEST_FONT)
    environment = "table" if all(_estimate_width_pt(block) <= MAX_COLUMN_WIDTH_PT for block in blocks) else "table*"
    floats: list[list[Panel]] = [[]]
    for block in blocks:
        if floats[-1] and sum(map(_measure_height, [*floats[-1], block])) > MAX_LINE_COUNT:
            floats.append([])
        floats[-1].append(block)
    lines = []
    for index, panels in enumerate(floats):
        lines += [rf"\begin{{{environment}}}[!htbp]", r"\centering"]
        lines += [_render_caption(table, study_name, is_numbered, is_continued=index > 0)]
        lines += [rf"{font}\setlength{{\tabcolsep}}{{{2.5 if font == SMALLEST_FONT else 5}pt}}"]
        for panel in panels:
            suffix = " (published)" * table.name.endswith("(published)")
            sources = ", ".join(render_table_reference(study_name, f"{n}{suffix}") for n in panel.source_tables)
            title = escape_latex(panel.title) + (sources and f" ({sources})")
            lines += [rf"\textit{{{title}}}\par\smallskip"] if panel.title else []
            lines += [*_render_tabular([replace(panel, title="")]), r"\par\medskip"]
        lines += [*render_notes(table.notes if index == len(floats) - 1 else []), rf"\end{{{environment}}}"]
    return "\n".join(lines) + "\n"


def render_bare_latex(table: FormattedTable) -> str:
    """Render a `tabular` for each run of panels with the same header. The first has the notes as comments."""
    comments = [f"% {escape_latex(text)}" for text in filter(None, [table.caption, *table.notes])]
    tabulars: list[str] = []
    for _, panels in itertools.groupby(table.panels, key=lambda panel: (panel.header, panel.label_column_count)):
        first_line, *other_lines = _render_tabular(list(panels))
        tabulars.append("\n".join([first_line, *([] if tabulars else comments), *other_lines]) + "\n")
    return "\n".join(tabulars)


def _render_caption(table: FormattedTable, study_name: str, is_numbered: bool, is_continued: bool) -> str:
    title = escape_latex(table.heading if table.number is None else table.title)
    if is_continued:
        title = render_table_reference(study_name, table.name) if is_numbered else title
    text = render_caption_text(title, "Continued." if is_continued else table.caption)
    if is_continued or not is_numbered:
        return rf"{{\raggedright {text}\par}}\medskip"
    return rf"\caption{{{text}}}\label{{{build_latex_label('tab', study_name, table.name)}}}\medskip"


def _measure_columns(panel: Panel) -> list[int]:
    rows = [list(map(replace_greek_names, panel.header[-1])), *([cell.text for cell in row] for row in panel.rows)]
    return [max(map(len, column)) for column in zip(*rows, strict=True)]


def _measure_width(panel: Panel) -> int:
    return sum(min(width, MAX_LABEL_WIDTH) + 1 for width in _measure_columns(panel))


def _estimate_width_pt(panel: Panel) -> int:
    """Return an upper estimate for the largest font: 5 pt for each character, and 10 pt around each column."""
    widest_span = max(len(text) - _sum_span(panel, start, end) for text, start, end in panel.iter_header_spans(0))
    return 5 * (_measure_width(panel) + max(0, widest_span) + len(panel.header[0]))


def _sum_span(panel: Panel, start: int, end: int) -> int:
    return sum(width + 2 for width in _measure_columns(panel)[start:end]) - 2


def _measure_row_height(panel: Panel) -> int:
    return max(_measure_columns(panel)[: panel.label_column_count], default=0) // (MAX_LABEL_WIDTH + 1) + 1


def _measure_height(panel: Panel) -> int:
    return len(panel.rows) * _measure_row_height(panel) + len(panel.header) + 3


def _split_panel(panel: Panel) -> Iterator[Panel]:
    blocks = list(panel.split_columns(lambda block: _measure_width(block) <= MAX_WIDTH_BY_FONT[SMALLEST_FONT]))
    row_count = max(1, (MAX_LINE_COUNT - 6) // _measure_row_height(panel))
    for start in range(0, len(panel.rows), row_count):
        end = min(start + row_count, len(panel.rows))
        footer_row_count = max(0, panel.footer_row_count - (len(panel.rows) - end))
        yield from (replace(block, rows=block.rows[start:end], footer_row_count=footer_row_count) for block in blocks)


def _render_tabular(panels: list[Panel]) -> Iterator[str]:
    """Yield the lines of one `tabular` for `panels`, which share their header. A title becomes a row."""
    panel, wrapped = panels[0], f"p{{{MAX_LABEL_WIDTH * 0.45:.0f}em}}"
    label_widths = list(map(max, zip(*map(_measure_columns, panels), strict=True)))[: panel.label_column_count]
    label_spec = "".join(wrapped if width > MAX_LABEL_WIDTH else "l" for width in label_widths)
    yield rf"\begin{{tabular}}{{{label_spec}{'r' * (len(panel.header[0]) - panel.label_column_count)}}}"
    yield r"\toprule"
    for level in range(len(panel.header) - 1):
        spans = list(panel.iter_header_spans(level))
        cells = (rf"\multicolumn{{{end - start}}}{{c}}{{{escape_latex(text)}}}" for text, start, end in spans)
        rules = (rf"\cmidrule(lr){{{start + 1}-{end}}}" for text, start, end in spans if text)
        yield " & ".join(cells) + r" \\ " + "".join(rules)
    # The braces keep a leading [ or * from being parsed as an argument of the preceding line break.
    yield " & ".join(f"{{{escape_latex(text)}}}" for text in panel.header[-1]) + r" \\"
    for panel in panels:
        yield r"\midrule"
        if panel.title:
            yield rf"\multicolumn{{{len(panel.header[0])}}}{{l}}{{\textit{{{escape_latex(panel.title)}}}}} \\"
        for index, row in enumerate(panel.rows):
            if 0 < index == len(panel.rows) - panel.footer_row_count:
                yield r"\midrule"
            yield " & ".join("\\textbf" * cell.is_best + f"{{{escape_latex(cell.text)}}}" for cell in row) + r" \\"
    yield r"\bottomrule"
    yield r"\end{tabular}"
