"""A preview image of a study's data: sample patches x, and below each its back-projection AᵀAx."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont, PngImagePlugin

from ablator.schema.records import Spec
from ablator.storage.atomic_files import open_atomic
from ablator.storage.workspace import Workspace
from ablator.worker.frozen_inputs import get_frozen_settings, load_operator, load_patches, load_scans, plugin_context
from ablator.worker.scans import collect_examples
from core.config.settings import Settings
from core.inference.tiled_inference import to_display_array
from core.measurement.scan_problem import ScanProblem
from core.measurement.stage import MeasurementStage

TILE_SIZE, GAP, TITLE_HEIGHT, LEFT_MARGIN = 128, 4, 26, 124  # in pixels
PATCHES_PER_SPLIT = {"train": 4, "val": 2, "test": 2}


def render_contact_sheet(db: str, path: str, problems: list[tuple[str, Spec]], stamp: str) -> None:
    """Write a PNG with two rows per (title, spec). `stamp` goes into its metadata, to detect an outdated file."""
    workspace, font, stride = Workspace(Path(db)), ImageFont.load_default(14), TILE_SIZE + GAP
    height = 2 * (TITLE_HEIGHT + stride)
    sheet = Image.new("RGB", (LEFT_MARGIN + stride * sum(PATCHES_PER_SPLIT.values()), height * len(problems)), "white")
    draw = ImageDraw.Draw(sheet)
    for index, (title, spec) in enumerate(problems):
        settings = get_frozen_settings(workspace, spec)
        splits, patches, backprojections = _sample_patches(workspace, spec, settings)
        tile_height, tile_width = (max(1, round(TILE_SIZE * n / max(settings.shape[1:]))) for n in settings.shape[1:])
        resampling = Image.Resampling.NEAREST if settings.size < TILE_SIZE else Image.Resampling.BILINEAR
        top = index * height + 2 * TITLE_HEIGHT - GAP
        draw.text((GAP, index * height + GAP), title, "black", font)
        for row, (name, images) in enumerate((("patch", patches), ("back-projection", backprojections))):
            draw.text((GAP, top + row * stride + TILE_SIZE // 2), name, "black", font, anchor="lm")
            for column, pixels in enumerate((255 * images.clip(0, 1)).round().astype(np.uint8)):
                tile = Image.fromarray(pixels).resize((tile_width, tile_height), resampling)
                sheet.paste(tile, (LEFT_MARGIN + column * stride, top + row * stride))
        for column, split in enumerate(splits):
            draw.text((LEFT_MARGIN + column * stride, top - GAP), split, font=font, anchor="ls", fill="dimgrey")
    metadata = PngImagePlugin.PngInfo()
    metadata.add_text("stamp", stamp)
    with open_atomic(Path(path), durable=False) as file:
        sheet.save(file, "png", pnginfo=metadata)


def _sample_patches(workspace: Workspace, spec: Spec, settings: Settings) -> tuple[list[str], np.ndarray, np.ndarray]:
    """Return the split names, pixels and back-projections of evenly spaced patches from each split."""
    if settings.has_scans:
        problem = ScanProblem(settings, load_scans(workspace, spec))
        by_split = {split: collect_examples(problem, split, count) for split, count in PATCHES_PER_SPLIT.items()}
        x, zero_filled = (np.concatenate([row[name] for row in by_split.values()]) for name in ("truth", "linear"))
        return [split for split, row in by_split.items() for _ in row["truth"]], x, zero_filled
    patches = load_patches(workspace, spec).split_blocks(settings.shape, 1)
    strides = {split: -(-len(getattr(patches, split)) // count) for split, count in PATCHES_PER_SPLIT.items()}
    selected = [(split, index) for split, stride in strides.items() for index in getattr(patches, split)[::stride]]
    rows = torch.from_numpy(patches.get_normalized_rows(indices := np.array([index for _, index in selected])))
    with plugin_context(workspace, spec), torch.no_grad():
        operator = load_operator(workspace, spec, settings, patches.coil_maps)
        side_info = operator.get_side_info(patches.get_image_indices(indices))
        operator, y = operator.unpack_measurements(MeasurementStage(operator).measure(rows, indices, side_info))
        x, adjoint = (to_display_array(values.view(-1, *settings.shape)) for values in (rows, operator.adjoint(y)))
    adjoint = adjoint - min(0, adjoint.min())
    # The scale of AᵀAx depends on the operator, so its maximum is matched to that of the patches.
    return [split for split, _ in selected], x, adjoint / max(adjoint.max(), 1e-30) * x.max()
