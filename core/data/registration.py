"""Decide whether two thumbnails show one image, by affine registration and the correlation of their fine detail."""

from functools import cache
from typing import NamedTuple

import numpy as np


class PyramidLevel(NamedTuple):
    size: int
    step_count: int  # of Gauss-Newton
    min_correlation: float  # a pair below it is rejected before the next level


PYRAMID = (PyramidLevel(16, 4, 0.6), PyramidLevel(24, 2, 0.6), PyramidLevel(48, 1, 0.78))
ANTIALIAS_SIGMA, DETAIL_SIGMA, CONTRAST_SIGMA = 0.6, 1.0, 1.5  # in pixels of the level
NOISE_FLOOR = 1.0  # in gray levels of a thumbnail; weaker detail is not amplified
MIN_OVERLAP = 0.55  # the fraction of each image's area that the other must cover
MIN_INFORMATION = 20.0  # in nats; see `_estimate_information`
BATCH_SIZE = 128


def verify_copies(fixed: np.ndarray, moving: np.ndarray) -> np.ndarray:
    """Return whether each thumbnail of `moving` is a copy of that of `fixed`. Both are (pairs, size, size)."""
    correlations, information = score_pairs(fixed, moving)
    return (correlations >= PYRAMID[-1].min_correlation) & (information >= MIN_INFORMATION)


def score_pairs(fixed: np.ndarray, moving: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each pair's correlation and information at the last level of PYRAMID, or 0 if it was rejected earlier."""
    correlations, information = np.zeros((2, len(fixed)))
    indices, transforms = np.arange(len(fixed)), np.tile(np.eye(3, dtype=np.float32), (len(fixed), 1, 1))
    for level in PYRAMID:
        correlations[:] = information[:] = 0
        resize = _build_gaussian_matrix(level.size, fixed.shape[-1], ANTIALIAS_SIGMA)
        for start in range(0, len(indices), BATCH_SIZE):
            batch = indices[start : start + BATCH_SIZE]
            a, b = (resize @ thumbnails[batch].astype(np.float32) @ resize.T for thumbnails in (fixed, moving))
            transforms[batch], correlations[batch], information[batch] = _register(a, b, transforms[batch], level)
        indices = np.flatnonzero(correlations >= level.min_correlation)
    return correlations, information


def _register(
    fixed: np.ndarray, moving: np.ndarray, transforms: np.ndarray, level: PyramidLevel
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Refine `transforms`, which map coordinates in `fixed` to `moving`. Return them, correlations and information."""
    for step in range(level.step_count + 1):
        warped, mask = _warp_images(moving, transforms)
        fixed_detail, warped_detail = _extract_detail(np.stack([fixed, warped]), mask)
        if step < level.step_count:
            transforms = transforms @ _solve_affine_update(fixed_detail, warped_detail, mask)
    if level is PYRAMID[-1]:
        fixed_detail, warped_detail = _suppress_edges(np.stack([fixed_detail, warped_detail]))
    overlaps = mask.mean((1, 2)) * np.minimum(1, np.abs(np.linalg.det(transforms)))
    correlations = _correlate_images(fixed_detail, warped_detail) * (overlaps >= MIN_OVERLAP)
    return transforms, correlations, _estimate_information(fixed_detail, correlations)


@cache
def _build_gaussian_matrix(output_size: int, input_size: int, sigma: float) -> np.ndarray:
    """Return the matrix that resamples one axis with a Gaussian kernel of `sigma` output pixels."""
    distances = np.arange(output_size)[:, None] + 0.5 - (np.arange(input_size) + 0.5) * output_size / input_size
    weights = np.exp(-0.5 * (distances / sigma) ** 2) * (np.abs(distances) < 4 * sigma)  # denormals would be slow
    return (weights / weights.sum(1, keepdims=True)).astype(np.float32)


@cache
def _build_coordinates(size: int) -> np.ndarray:
    """Return the homogeneous (row, column, 1) of each pixel's center, for an image that spans -1 to 1."""
    rows, columns = (2 * np.indices((size, size)).reshape(2, -1) + 1) / size - 1
    return np.stack([rows, columns, np.ones_like(rows)]).astype(np.float32)


def _warp_images(images: np.ndarray, transforms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Resample `images` bilinearly. Also return a mask that is 1 where the source is inside the image."""
    count, size = images.shape[:2]
    coordinates = transforms[:, :2] @ _build_coordinates(size)
    mask = (np.abs(coordinates) <= 1).all(1).astype(np.float32)
    positions = ((coordinates + 1) * (size / 2) - 0.5).clip(0, size - 1.001)
    corners = np.floor(positions)
    row_weights, column_weights = (positions - corners).swapaxes(0, 1)
    offsets = (corners[:, 0] * size + corners[:, 1]).astype(np.intp) + size**2 * np.arange(count)[:, None]
    top, top_right, bottom, bottom_right = (images.ravel()[shift:].take(offsets) for shift in (0, 1, size, size + 1))
    top += column_weights * (top_right - top)
    bottom += column_weights * (bottom_right - bottom)
    return (top + row_weights * (bottom - top)).reshape(images.shape), mask.reshape(images.shape)


def _blur_images(images: np.ndarray, sigma: float) -> np.ndarray:
    matrix = _build_gaussian_matrix(images.shape[-1], images.shape[-1], sigma)
    return matrix @ (images.reshape(-1, len(matrix)) @ matrix.T).reshape(images.shape)


def _extract_detail(images: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """High-pass filter inside `mask` and normalize the local contrast, so that faint texture counts too."""
    detail = mask * (images - _blur_images(mask * images, DETAIL_SIGMA) / (_blur_images(mask, DETAIL_SIGMA) + 1e-9))
    return detail / np.sqrt(_blur_images(detail**2, CONTRAST_SIGMA) + NOISE_FLOOR**2)


def _suppress_edges(details: np.ndarray) -> np.ndarray:
    """Weight both `details` by the isotropy of their structure tensor, which is 0 along an edge and 1 in texture.

    Registration aligns the outlines of two subjects' scans, such as their skulls, but not the texture inside.
    """
    dy, dx = np.gradient(details, axis=(2, 3))
    yy, xx, xy = (_blur_images(product.sum(0), CONTRAST_SIGMA) for product in (dy * dy, dx * dx, dx * dy))
    return details * (4 * (yy * xx - xy**2) / (yy + xx + 1e-6) ** 2)


def _solve_affine_update(fixed: np.ndarray, warped: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return one damped Lucas-Kanade step, linearized at the mean of both images, as (pairs, 3, 3)."""
    count, size = fixed.shape[:2]
    gradients = np.stack(np.gradient(fixed + warped, axis=(1, 2)), axis=1) * (mask[:, None] * (size / 4))
    jacobians = (gradients.reshape(count, 2, 1, -1) * _build_coordinates(size)).reshape(count, 6, -1)
    hessians = jacobians @ jacobians.swapaxes(1, 2) + size**2 * np.eye(6, dtype=np.float32) / 10
    steps = np.linalg.solve(hessians, jacobians @ (fixed - warped).reshape(count, -1, 1))
    return np.eye(3, dtype=np.float32) + np.pad(steps.reshape(count, 2, 3), [(0, 0), (0, 1), (0, 0)])


def _correlate_images(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    ab, aa, bb = (np.einsum("ijk,ijk->i", *pair) for pair in ((a, b), (a, a), (b, b)))
    return ab / np.sqrt(aa * bb + 1e-9)


def _estimate_information(detail: np.ndarray, correlations: np.ndarray) -> np.ndarray:
    """Return the mutual information of two Gaussian fields with the bandwidth of `detail`.

    Smooth, tiny or nearly empty images have few independent samples, and so correlate highly by chance.
    """
    row_energy, column_energy = (np.square(np.diff(detail, axis=axis)).sum((1, 2)) for axis in (1, 2))
    sample_counts = np.sqrt(row_energy * column_energy) / np.pi
    return -0.5 * sample_counts * np.log(np.maximum(1 - correlations**2, 1e-6))
