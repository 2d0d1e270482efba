"""Applying a trained network to raw measurements, or to images after simulating their measurements."""

from functools import partial
from math import ceil
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

from ablator.api.output_paths import check_overwritable
from ablator.api.reconstruct_scans import reconstruct_scan
from ablator.api.trained_models import load_run
from ablator.schema.records import Spec
from ablator.storage.atomic_files import open_user_output
from ablator.storage.workspace import Workspace
from ablator.worker.frozen_inputs import load_problem, plugin_context
from core.config.keys import DATA_MAPS
from core.data.channels import get_color_mode, prepare_image
from core.data.file_patterns import is_part_of_data
from core.data.image_sets import get_display_names
from core.data.images import ImageInfo, find_files, list_images, map_images, select_reader_values
from core.data.readers.arrays import split_array_path
from core.data.units import Range, read_inference_ranges
from core.inference import tiled_inference
from core.inference.raw_measurements import Measurements, measure_image, read_measurements
from core.measurement.operators.trainable import TrainableOperator
from core.measurement.problem import Problem
from core.models.scan_network import ScanNetwork
from core.models.unrolled import Unrolled
from core.utils.blocks import SINGLE_BLOCK, BlockGrid
from core.utils.errors import InputError
from core.utils.psnr import convert_mse_to_psnr
from core.utils.shape import COLOR, COMPLEX, Shape

MAX_PREVIEW_STEPS = 30
MAX_PREVIEW_SIZE = 512  # pixels along the longer axis


class Reconstruction(NamedTuple):
    result_file: Path
    picture_file: Path
    psnr_db: dict[str, float]  # by stage; empty for raw measurements, which have no ground truth
    ssim: float | None = None  # of the last stage


def reconstruct_file(
    workspace: Workspace, run: str, file: Path, out: Path | None, mask: Path | None = None, coils: Path | None = None
) -> Reconstruction | list[Reconstruction]:
    """Write each reconstruction as .npy, in the units of the input, and a preview of every stage as .png."""
    if not (path := split_array_path(file)[0]).exists():
        raise InputError(f"no such file or directory: {file}")
    spec, network = load_run(workspace, run)
    out = out or Path(f"{path.resolve().stem}-{spec['id'][:8]}")
    if isinstance(network, ScanNetwork):
        return _reconstruct_scans(workspace, spec, network, file, out, mask, coils)
    is_raw = path.is_file() and path.suffix.lower() == ".npy"
    if (mask or coils) and not is_raw:
        raise InputError(f"--mask and --coils require measured k-space in an .npy file, got {file}")
    images = [] if is_raw else list_images(find_files(file.absolute(), **select_reader_values(spec["settings"])))
    if has_many_images := path.is_dir() or len(images) > 1:
        stems = [out / name for name in get_display_names(images)]
    else:
        stems = [out.with_suffix("") if out.suffix in (".npy", ".png") else out]
    _check_outputs(workspace, spec, stems, [path, mask, coils])

    # Paths are made absolute because `plugin_context` changes the working directory.
    cwd, settings = Path.cwd(), network.settings
    results = []
    with plugin_context(workspace, spec), torch.no_grad():
        problem = load_problem(workspace, spec, settings, torch.device("cpu"))
        if isinstance(network.operator, TrainableOperator):
            problem = problem.with_operator(network.operator)
        ranges = read_inference_ranges(images, network.settings, problem.patches)
        for index, stem in enumerate(cwd / stem for stem in stems):
            if is_raw:
                measured = read_measurements(problem, settings, cwd / file, mask and cwd / mask, coils and cwd / coils)
            else:
                measured = _measure_image(images[index], ranges[index], problem, network)
            psnr_db, ssim = _reconstruct_and_save(measured, problem, network, stem)
            stem = stem.relative_to(cwd) if stem.is_relative_to(cwd) else stem
            results.append(Reconstruction(Path(f"{stem}.npy"), Path(f"{stem}.png"), psnr_db, ssim))
    return results if has_many_images else results[0]


def _reconstruct_scans(
    workspace: Workspace, spec: Spec, network: ScanNetwork, file: Path, out: Path, mask: Path | None, coils: Path | None
) -> Reconstruction | list[Reconstruction]:
    """Write each volume of raw k-space as magnitudes of (slices, height, width), and a preview of its middle slice."""
    if coils:
        raise InputError(f"--coils does not apply to run {spec['id']}, which estimates maps from the scan")
    path, files = split_array_path(file)[0], find_files(file.absolute(), **select_reader_values(spec["settings"]))
    stems = [out.with_suffix("") if out.suffix in (".npy", ".png") else out]
    stems = [out / name for name in get_display_names(list(map(ImageInfo, files)))] if path.is_dir() else stems
    _check_outputs(workspace, spec, stems, [path, mask])
    results, mask = [], mask and mask.absolute()
    for scan_file, stem in zip(files, stems, strict=True):
        with plugin_context(workspace, spec), torch.no_grad():
            scan = reconstruct_scan(workspace, spec, network, scan_file, mask)
        _save_outputs(stem, scan.volume, scan.panels)
        results.append(Reconstruction(Path(f"{stem}.npy"), Path(f"{stem}.png"), scan.psnr_db, scan.ssim))
    return results if path.is_dir() else results[0]


def _save_outputs(stem: Path, result: np.ndarray, panels: dict[str, np.ndarray]) -> None:
    with open_user_output(Path(f"{stem}.npy")) as file:
        np.save(file, result)
    with open_user_output(Path(f"{stem}.png")) as file:
        _draw_panels(panels).savefig(file, format="png", dpi=150)


def _check_outputs(workspace: Workspace, spec: Spec, stems: list[Path], given_paths: list[Path | None]) -> None:
    """Reject an output that would overwrite an input file, or be read later as part of an input directory."""
    sources = (spec["settings"][key] for key in ("data", "matrix", "mask", "coils"))
    training_inputs = [workspace.root / split_array_path(source)[0] for source in sources if isinstance(source, str)]
    input_paths = list(filter(None, [*given_paths, *training_inputs]))
    for path in (Path(f"{stem}{suffix}") for stem in stems for suffix in (".npy", ".png")):
        check_overwritable(workspace, path)
        for input_path in filter(partial(is_part_of_data, path), input_paths):
            reason = "would overwrite" if input_path.is_file() else "lies among the images of"
            raise InputError(f"the output {path} {reason} {input_path.resolve()}; choose another with --out")


def _measure_image(info: ImageInfo, value_range: Range, problem: Problem, network: Unrolled) -> Measurements:
    settings = network.settings
    (image,) = map_images([info], lambda _, loaded: prepare_image(loaded, settings), get_color_mode(settings))
    truth = tiled_inference.ReferenceImage(image.pixels.reshape(-1, *image.pixels.shape[-2:]), *value_range)
    return measure_image(truth, image.maps if settings.coils == DATA_MAPS else None, problem, settings)


def _reconstruct_and_save(
    measured: Measurements, problem: Problem, network: Unrolled, stem: Path
) -> tuple[dict[str, float], float | None]:
    """Write `stem`.npy and `stem`.png. Given the ground truth, return the PSNR by stage and the final SSIM."""
    steps = np.unique(np.linspace(0, len(network.projectors) - 1, MAX_PREVIEW_STEPS).round().astype(int))
    has_linear = problem.has_linear_estimate and measured.operator is problem.operator
    stage_names = ["linear" if has_linear else "Aᵀy", *(f"step {step + 1}" for step in steps)]
    if measured.operator is not problem.operator and network.settings.needs_linear:
        raise InputError("this run uses the linear estimate, which is valid only for its training mask, coils and size")
    network.operator = measured.operator

    def compute_stages(y: Tensor, block_grid: BlockGrid) -> Tensor:
        operator, unpacked_y = measured.operator.unpack_measurements(y)
        baseline = problem.apply_baseline(y) if has_linear else operator.adjoint(unpacked_y)
        return torch.cat([baseline[None], network.reconstruct_blocks(y, block_grid)[steps]])

    y, truth, block = measured.y, measured.truth, measured.operator.image_shape
    size = truth.pixels.shape[1:] if truth else (y.shape[0] * block.height, y.shape[1] * block.width)
    preview_size = (block.height, block.width) if measured.image_count else size  # a stack shows its first image
    previews = _Previews(preview_size, len(stage_names), block.channels)
    is_joint = network.block_grid != SINGLE_BLOCK and not measured.image_count
    psnr_db, ssim, panels = {}, None, {}
    if truth:
        image, mse = tiled_inference.reconstruct_image(compute_stages, y, block, truth, is_joint, previews.add_window)
        psnr_db = dict(zip(stage_names, convert_mse_to_psnr(mse).tolist(), strict=True))
        ssim = tiled_inference.compute_tiled_ssim(image, truth)
        subsample = slice(None, None, previews.stride)
        panels["truth"] = tiled_inference.to_display_array(truth.to_unit_range(subsample, subsample))
    else:
        image = torch.empty(block.channels, *size)
        for window in tiled_inference.iterate_windows(compute_stages, y, block, size, is_joint):
            image[:, window.rows, window.columns] = window.pixels[-1]
            previews.add_window(window)
    titles = [f"{name}: {psnr_db[name]:.2f} dB" if psnr_db else name for name in stage_names]
    panels.update(zip(titles, tiled_inference.to_display_array(previews.pixels), strict=True))
    _save_outputs(stem, _to_input_units(image, measured, block), panels)
    return psnr_db, ssim


class _Previews:
    """Subsampled copies of every stage, covering the top left `size` = (height, width) pixels of the image."""

    def __init__(self, size: tuple[int, ...], stage_count: int, channels: int) -> None:
        self.stride = ceil(max(size) / MAX_PREVIEW_SIZE)
        self.pixels = torch.zeros(stage_count, channels, *(ceil(length / self.stride) for length in size))

    def add_window(self, window: tiled_inference.Window) -> None:
        top, left, stride = window.rows.start, window.columns.start, self.stride
        source = window.pixels[..., -top % stride :: stride, -left % stride :: stride]
        target = self.pixels[..., ceil(top / stride) :, ceil(left / stride) :]
        height, width = map(min, source.shape[2:], target.shape[2:])
        target[..., :height, :width] = source[..., :height, :width]


def _to_input_units(image: Tensor, measured: Measurements, block: Shape) -> np.ndarray:
    """Rescale (channels, height, width) from [0, 1]. Return a real, a complex or a channels-last color array."""
    planes = image.mul_(measured.peak - measured.low).add_(measured.low).numpy()
    planes = planes.reshape(block.channels, measured.image_count, *block[1:]) if measured.image_count else planes
    if block.channels == COMPLEX:
        return planes[0] + np.complex64(1j) * planes[1]
    return np.moveaxis(planes, 0, -1) if block.channels == COLOR else planes[0]


def _draw_panels(images: dict[str, np.ndarray]) -> Figure:
    height, width = next(iter(images.values())).shape[:2]
    column_count = min(4, len(images))
    row_count = ceil(len(images) / column_count)
    figure = Figure(figsize=(3 * column_count, (3 * min(2, height / width) + 0.35) * row_count), layout="constrained")
    for index, (title, image) in enumerate(images.items(), start=1):
        axes = figure.add_subplot(row_count, column_count, index, title=title)
        axes.imshow(np.nan_to_num(image).clip(0, 1), cmap="gray", vmin=0, vmax=1)
        axes.set_axis_off()
    return figure
