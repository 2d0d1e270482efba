"""Convert a user's image, raw measurements or k-space to the input of a trained network."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from core.config.measurement_rules import WHOLE_IMAGE_OPERATORS
from core.config.registry import is_plugin
from core.config.settings import Settings
from core.data.coils import read_coil_maps
from core.data.espirit import estimate_coil_maps
from core.data.masks import read_masks
from core.data.readers.arrays import load_array
from core.data.units import check_measurement_range
from core.inference.tiled_inference import ReferenceImage, fit_to_image, measure_blocks
from core.measurement.operators import Operator
from core.measurement.operators.mri import PerImageOperator, build_multicoil_operator, resize_maps
from core.measurement.problem import Problem
from core.utils.errors import InputError
from core.utils.shape import COLOR, GRAY, Shape


class Measurements(NamedTuple):
    y: Tensor  # (block rows, block columns, m)
    operator: Operator
    low: float
    peak: float
    truth: ReferenceImage | None = None
    image_count: int = 0  # nonzero if the block rows are separate single-patch images


def measure_image(image: ReferenceImage, maps: np.ndarray | None, problem: Problem, settings: Settings) -> Measurements:
    operator = problem.operator
    if not (settings.needs_linear and is_plugin(settings.matrix)):  # its linear estimate needs tiles
        operator = fit_to_image(operator, image.pixels.shape, problem.device)
    if isinstance(operator, PerImageOperator):
        if len(operator.masks) > 1 or maps is None:
            raise InputError("this run has a mask or coil maps per image; pass k-space with --mask and --coils")
        operator = PerImageOperator(problem.shape, operator.masks, maps[None])
    y = measure_blocks(image, operator, problem.noise, problem.device, operator.get_side_info(np.zeros(1, dtype=int)))
    return Measurements(y, operator, image.low, image.peak, image)


def read_measurements(
    problem: Problem, settings: Settings, file: Path, mask: Path | None, maps: Path | None
) -> Measurements:
    raw, shape = np.array(load_array(file)), problem.shape
    if raw.dtype.kind not in "buifc" or not np.isfinite(raw).all():
        raise InputError(f"{file} (dtype {raw.dtype}) must contain only finite numbers")
    is_mri = settings.matrix == "fourier" and shape.channels != COLOR
    if is_mri and raw.dtype.kind == "c" and raw.ndim in (2, 3) and raw.shape[-2:] == shape[1:]:
        return _convert_kspace(raw.reshape(-1, *shape[1:]), problem, file, mask, maps)
    if mask or maps or isinstance(problem.operator, PerImageOperator):
        expected = f"complex k-space of (coils, {shape.height}, {shape.width})" if is_mri else "no --mask or --coils"
        raise InputError(f"{file} is {raw.dtype} of shape {raw.shape}, but this run takes {expected}")
    if settings.matrix in WHOLE_IMAGE_OPERATORS and (measured := _convert_degraded_image(raw, problem, settings, file)):
        return measured
    return _convert_rows(raw, problem, file)


def _convert_degraded_image(raw: np.ndarray, problem: Problem, settings: Settings, file: Path) -> Measurements | None:
    """Normalize a blurred or downsampled image (height, width[, 3]). Return None if `raw` has another shape."""
    channels, factor = problem.shape.channels, round(settings.rate**-0.5)
    m = problem.shape.n // factor**2
    if raw.ndim < 2 or raw.shape[2:] != {GRAY: (), COLOR: (COLOR,)}.get(channels) or raw.shape[-1] == m or not raw.size:
        return None
    shape = Shape(channels, factor * raw.shape[0], factor * raw.shape[1])
    operator = fit_to_image(problem.operator, shape, problem.device)
    planes = np.moveaxis(np.atleast_3d(raw), -1, 0)
    return _convert_rows(planes.ravel(), problem, file, operator)


def _convert_rows(raw: np.ndarray, problem: Problem, file: Path, operator: Operator | None = None) -> Measurements:
    """Normalize `raw` = Ax, where A is the user's unscaled matrix and x is in the training images' units."""
    operator, low, peak = operator or problem.operator, problem.patches.low, problem.patches.peak
    row_sums, is_complex = operator(torch.ones(1, operator.image_shape.n)), raw.dtype.kind == "c"
    if is_complex and not operator.is_complex:
        raise InputError(f"{file} is {raw.dtype}, but this run's measurements are real")
    m = row_sums.shape[1] // (2 if is_complex else 1)
    if not raw.size or (raw.size != m and (raw.ndim not in (2, 3) or raw.shape[-1] != m)):
        raise InputError(
            f"{file} has shape {raw.shape}, but this run takes {m} measurements, or (images, {m}), "
            f"or (block rows, block columns, {m}) for one image"
        )
    rows = raw.reshape(-1, m)
    rows = np.hstack([rows.real, rows.imag]) if is_complex else rows
    y = (torch.tensor(rows.astype(np.float32)) / operator.scale - low * row_sums) / (peak - low)
    val_y = problem.val.y[:: len(problem.val.y) // 256 + 1]
    check_measurement_range(y.numpy(), val_y.numpy(), str(file), problem.patches)
    if raw.ndim == 3 and raw.size != m:
        return Measurements(y.view(*raw.shape[:2], -1), operator, low, peak)
    return Measurements(y[:, None], operator, low, peak, image_count=len(y) if raw.shape == (len(y), m) else 0)


def _convert_kspace(
    kspace: np.ndarray, problem: Problem, file: Path, mask_file: Path | None, maps_file: Path | None
) -> Measurements:
    """Normalize centered `kspace` (coils, height, width) in arbitrary units. Without a mask, zeros are unsampled."""
    shape = problem.shape
    mask = np.fft.fftshift(read_masks(mask_file, "fourier", True, shape.height)[0]) if mask_file else kspace.any(0)
    maps = read_coil_maps(maps_file)[0] if maps_file else None
    if mask.shape != shape[1:]:
        raise InputError(f"--mask {mask_file} has shape {mask.shape}, but {file} has shape {kspace.shape}")
    if maps is not None and maps.shape != kspace.shape:
        raise InputError(f"--coils {maps_file} has shape {maps.shape}, but {file} has shape {kspace.shape}")
    magnitude = np.abs(kspace * mask).sum(0)
    if not magnitude.any():
        raise InputError(f"{file} is zero at every sampled point")
    row, column = divmod(int(magnitude.argmax()), shape.width)
    if max(abs(row / shape.height - 0.5), abs(column / shape.width - 0.5)) > 0.25:
        raise InputError(f"{file} peaks at ({row}, {column}), far from its centre; centre it with np.fft.fftshift")
    if maps is None and len(kspace) > 1:
        maps = resize_maps(torch.from_numpy(estimate_coil_maps(kspace, mask))[None], shape)[0].numpy()
    operator = build_multicoil_operator(shape, fft_order_mask := np.fft.ifftshift(mask), maps)
    samples = np.fft.ifftshift(kspace, (1, 2))[:, fft_order_mask].ravel()
    y = torch.tensor(np.r_[samples.real, samples.imag] / operator.scale, dtype=torch.float32)[None]
    # Scale y so that the maximum of |Aᵀy| matches its median over about 16 validation images.
    val_images = problem.backproject(problem.val.y[:: -(-len(problem.val.y) // 16)])
    val_max = float(val_images.unflatten(1, (shape.channels, -1)).norm(dim=1).amax(1).median())
    peak = float(operator.adjoint(y).view(shape.channels, -1).norm(dim=0).max()) / val_max
    return Measurements((y / peak)[None], operator, 0.0, peak)
