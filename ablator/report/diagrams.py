"""Diagrams of the network, drawn from a study's settings."""

from matplotlib.figure import Figure
from matplotlib.patches import FancyArrowPatch, FancyBboxPatch

from ablator.schema.labels import format_count, format_setting
from ablator.schema.records import Values

BLUE, ORANGE, GREEN = "#CFE5F5", "#FBE3B5", "#CDEBDD"


class _Canvas:
    """A figure with coordinates in inches. Only text that starts with "$" is parsed as mathtext, not users' names."""

    def __init__(self, width: float, height: float) -> None:
        self.figure = Figure(figsize=(width, height))
        self.axes = self.figure.add_axes((0, 0, 1, 1), xlim=(0, width), ylim=(0, height))
        self.axes.set_axis_off()

    def draw_text(self, x: float, y: float, text: str, size: float = 8) -> None:
        self.axes.text(x, y, text, ha="center", va="center", size=size, parse_math=text.startswith("$"))

    def draw_box(self, x: float, y: float, width: float, height: float, text: str, color: str, size: float = 8) -> None:
        corner = x - width / 2, y - height / 2
        self.axes.add_patch(FancyBboxPatch(corner, width, height, "round,pad=0,rounding_size=0.05", fc=color, lw=0.7))
        self.draw_text(x, y, text, size)

    def draw_arrow(self, *points: tuple[float, float]) -> None:
        self.axes.plot(*zip(*points[:-1], strict=True), color="black", lw=0.7)
        style: Values = {"arrowstyle": "-|>", "mutation_scale": 8, "lw": 0.7, "shrinkA": 0, "shrinkB": 0}
        self.axes.add_patch(FancyArrowPatch(points[-2], points[-1], color="black", **style))


def _elide_range(count: int, max_count: int) -> list[int | None]:
    """Return 0 … count − 1. If count > max_count, replace the middle indices with one None."""
    return [*range(count)] if count <= max_count else [*range(max_count - 1), None, count - 1]


def _draw_unrolled(settings: Values) -> Figure:
    steps = _elide_range(settings["steps"], 3)
    canvas = _Canvas(1.1 + sum(0.4 if step is None else 2.15 for step in steps), 1.7)
    y, x = 0.75, 0.8
    canvas.draw_text(0.42, y, "$x^0 = 0$" if settings["start"] == "zero" else "$x^0 = Wy+b$", 9)
    canvas.draw_text(0.42, 1.5, "$y$", 10)
    for step in steps:
        if step is None:
            canvas.draw_text(x + 0.2, y, r"$\cdots$", 10)
            x += 0.4
            continue
        canvas.draw_arrow((x, y), (x + 0.2, y))
        canvas.draw_box(x + 0.52, y, 0.64, 0.55, "data\nupdate", BLUE)
        canvas.draw_arrow((0.55, 1.5), (x + 0.52, 1.5), (x + 0.52, y + 0.275))
        canvas.draw_arrow((x + 0.84, y), (x + 1.2, y))
        canvas.draw_text(x + 1.0, y + 0.15, rf"$\tilde{{x}}^{{{step}}}$", 9)
        canvas.draw_box(x + 1.42, y, 0.44, 0.55, f"$P_{{{step}}}$", ORANGE, 10)
        canvas.draw_arrow((x + 1.64, y), (x + 1.9, y))
        canvas.draw_text(x + 2.03, y, f"$x^{{{step + 1}}}$", 9)
        if settings["residual"]:
            canvas.draw_arrow((x + 1.0, y), (x + 1.0, 0.36), (x + 1.74, 0.36), (x + 1.74, y))
            canvas.draw_text(x + 1.74, y + 0.1, "+")
        x += 2.15
    algorithm, projector = (format_setting(key, settings[key]) for key in ("algorithm", "projector"))
    caption = f"{algorithm} updates and {projector} projectors, {format_count(settings['steps'], 'step')}"
    canvas.draw_text(x / 2 + 0.15, 0.13, caption)
    return canvas.figure


def _draw_memory(settings: Values) -> Figure:
    last_step = settings["steps"] - 1
    inputs = [(f"$x^{{{last_step}}}$", rf"$\alpha_{{{last_step}}}$", GREEN)]
    for j in _elide_range(last_step + 1, 3):
        inputs.append(("", "", "") if j is None else (f"$A^T(y - Ax^{{{j}}})$", rf"$\beta_{{{last_step},{j}}}$", BLUE))
    height = 0.42 * len(inputs) + 0.5
    canvas, center_y = _Canvas(5.2, height), height / 2 + 0.12
    for row, (name, weight, color) in enumerate(inputs):
        y = height - 0.34 - 0.42 * row
        if not name:
            canvas.draw_text(0.85, y, r"$\vdots$", 10)
            continue
        canvas.draw_box(0.85, y, 1.4, 0.34, name, color, 9)
        canvas.draw_arrow((1.55, y), (2.5, y))
        canvas.draw_text(2.0, y + 0.12, weight, 9)
    canvas.draw_box(3.0, center_y, 1.0, 0.42 * len(inputs) - 0.08, "1×1\nconvolution", ORANGE)
    canvas.draw_arrow((3.5, center_y), (4.2, center_y))
    canvas.draw_box(4.6, center_y, 0.8, 0.34, rf"$\tilde{{x}}^{{{last_step}}}$", GREEN, 9)
    shape = f"{settings['size']}×{settings['width'] or settings['size']}"
    caption = f"The last of {format_count(last_step + 1, 'step')} merges {last_step + 2} channels of {shape} pixels"
    canvas.draw_text(2.6, 0.16, caption)
    return canvas.figure


def _draw_projector(settings: Values) -> Figure:
    channels = settings["channels"]
    hidden = f"conv 3×3\n{channels}→{channels}\nBatchNorm\nReLU", ORANGE
    layers = [None if layer is None else hidden for layer in _elide_range(settings["layers"], 3)]
    layers = [(f"conv 3×3\n1→{channels}\nReLU", BLUE), *layers, (f"conv 3×3\n{channels}→1", GREEN)]
    canvas, y = _Canvas(1.5 + 1.05 * len(layers), 1.5), 0.88
    canvas.draw_text(0.3, y, r"$\tilde{x}^i$", 10)
    for index, layer in enumerate([*layers, None]):
        x = 0.5 + 1.05 * index
        canvas.draw_arrow((x, y), (x + 0.22, y))
        if layer:
            canvas.draw_box(x + 0.635, y, 0.83, 0.9, *layer)
        elif index < len(layers):
            canvas.draw_text(x + 0.635, y, r"$\cdots$", 10)
    canvas.draw_text(1.05 * len(layers) + 1.08, y, r"$P_i(\tilde{x}^i)$", 10)
    caption = f"DnCNN with L = {format_count(settings['layers'], 'hidden layer')}"
    canvas.draw_text(0.75 + 0.525 * len(layers), 0.18, caption)
    return canvas.figure


DIAGRAMS = {"unrolled": _draw_unrolled, "memory": _draw_memory, "projector": _draw_projector}
