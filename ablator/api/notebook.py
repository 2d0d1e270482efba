"""Progress display for Jupyter, as plain HTML that needs no widget extension."""

import sys
from collections import Counter
from collections.abc import Mapping
from html import escape
from typing import TYPE_CHECKING, Any, Self

from ablator.schema.labels import format_progress, format_state_counts
from ablator.schema.records import FINISHED, Progress, State

if TYPE_CHECKING:
    from ablator.execution.local import LocalActivity

MAX_LISTED_RUNS = 20


class LiveDisplay:
    """A cell output that is updated in place and cleared on exit. Does nothing outside a notebook."""

    def __init__(self) -> None:
        self._ipython: Any = sys.modules.get("IPython")
        self._is_enabled = bool(self._ipython and hasattr(self._ipython.get_ipython(), "kernel"))
        self._handle: Any = None
        self._html = ""

    def show_html(self, html: str) -> None:
        if not self._is_enabled or html == self._html:
            return
        self._html, bundle = html, {"text/html": html}
        if self._handle:
            self._handle.update(bundle, raw=True)
        else:
            self._handle = self._ipython.display.display(bundle, raw=True, display_id=True)

    def show_activity(self, activity: "LocalActivity") -> None:
        counts: Counter[str] = Counter(completion.state for completion in activity.completions)
        counts[State.RUNNING] = len(activity.active)
        counts[State.PLANNED] = max(0, len(activity.specs) - counts.total())
        errors = {completion.run_id: completion.error for completion in activity.completions if completion.error}
        self.show_html(render_progress_html("Training", counts, activity.active, errors))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.show_html("")


def render_progress_html(
    title: str, counts: Mapping[str, int], running: Mapping[str, Progress | None], errors: Mapping[str, str]
) -> str:
    bar = _render_bar(sum(counts.get(state, 0) for state in FINISHED), sum(counts.values()))
    lines = [f"{bar} <b>{escape(title)}</b>: {format_state_counts(counts) or 'no runs'}"]
    for run_id, progress in sorted(running.items())[:MAX_LISTED_RUNS]:
        bar = _render_bar(progress["update"], progress["total"]) if progress else _render_bar(0, 1)
        lines.append(f"{bar} <code>{run_id[:8]}</code> {format_progress(progress)}")
    for run_id, error in list(errors.items())[:MAX_LISTED_RUNS]:
        lines.append(f"<code>{run_id[:8]}</code> failed: {escape(error)}")
    return "".join(f'<div style="white-space: pre-wrap">{line}</div>' for line in lines)


def _render_bar(completed: int, total: int) -> str:
    return f'<progress value="{completed}" max="{max(total, 1)}"></progress>'
