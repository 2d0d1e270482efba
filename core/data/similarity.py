"""Find near-duplicate images and sequences of slices, by the correlation of high-pass filtered thumbnails."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from PIL import Image

THUMBNAIL_SIZE = 24
# The lowest correlation between copies, between near-duplicates, between adjacent slices, and at the ends of a scan.
MIN_COPY_SIMILARITY, MIN_DUPLICATE_SIMILARITY, MIN_SLICE_SIMILARITY, MIN_END_SIMILARITY = 0.995, 0.9, 0.4, 0.2
MAX_DISTANCE_RATIO = 0.6  # of 1 - correlation between adjacent slices, to its median at DISTANT_LAGS
DISTANT_LAGS = (-32, -16, -8, -4, 4, 8, 16, 32)
MIN_SCAN_LENGTH = 6  # the slice count from which a sequence is extended at its ends
HASH_COUNT, MAX_HASH_LAG = 16, 3  # each image is compared with the next MAX_HASH_LAG in the order of each hash

Links = np.ndarray  # (links, 2): pairs of image indices
NO_LINKS: Links = np.empty((0, 2), dtype=int)


def compute_signature(image: np.ndarray) -> np.ndarray:
    """Return a unit vector that is invariant to size, brightness, contrast and low-frequency shading."""
    size, bilinear = THUMBNAIL_SIZE, Image.Resampling.BILINEAR
    thumbnail = Image.fromarray(image.astype(np.float32)).resize((size, size), bilinear, reducing_gap=2)
    low_pass = thumbnail.resize((size // 4, size // 4), bilinear).resize((size, size), bilinear)
    return normalize_rows((np.asarray(thumbnail, float) - np.asarray(low_pass)).ravel()).astype(np.float32)


def normalize_rows(rows: np.ndarray) -> np.ndarray:
    return rows / np.maximum(np.linalg.norm(rows, axis=-1, keepdims=True), 1e-30)


def _correlate_rows(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", a, b)


def find_component_roots(count: int, links: Links | Sequence[Sequence[int]]) -> list[int]:
    """Return, for each of `count` images, the lowest index in its connected component."""
    from scipy.sparse import coo_array, csgraph

    edges = np.array(links, dtype=np.int32).reshape(-1, 2).T
    components = csgraph.connected_components(coo_array((np.ones(edges.shape[1]), tuple(edges)), (count, count)))[1]
    return np.unique(components, return_index=True)[1][components].tolist()


def find_near_duplicates(signatures: np.ndarray) -> Links:
    """Link similar images. Faces or brains all resemble their mean, so the centered signatures must correlate too.

    Sorting by locality-sensitive hashes (random hyperplanes) gives the candidates without comparing all pairs.
    """
    centered = normalize_rows(signatures - signatures.mean(0))
    candidates = [np.arange(len(signatures) - 1)[:, None] + [0, 1]]  # consecutive images
    for normals in np.random.default_rng(0).normal(size=(HASH_COUNT, THUMBNAIL_SIZE**2, 32)).astype(np.float32):
        hashes = np.packbits(centered @ normals > 0, axis=1).view(">u4").ravel()
        order = np.argsort(hashes, kind="stable")
        for lag in range(1, MAX_HASH_LAG + 1):
            pairs = np.stack([order[:-lag], order[lag:]], axis=1)
            candidates.append(pairs[np.bitwise_count(hashes[pairs[:, 0]] ^ hashes[pairs[:, 1]]) <= 8])
    pairs, links = np.unique(np.sort(np.concatenate(candidates)), axis=0), []
    for chunk in np.array_split(pairs, len(pairs) // 4096 + 1):
        raw, residual = (_correlate_rows(rows[chunk[:, 0]], rows[chunk[:, 1]]) for rows in (signatures, centered))
        links.append(chunk[(raw >= MIN_COPY_SIMILARITY) | (np.minimum(raw, residual) >= MIN_DUPLICATE_SIMILARITY)])
    return np.concatenate(links)


def find_slice_sequences(signatures: np.ndarray) -> Links:
    """Link consecutive slices or frames. Unlike images of one class, they are more similar than distant ones."""
    if (count := len(signatures)) < 3:
        return NO_LINKS

    def correlate_at(lag: int) -> np.ndarray:
        correlations = np.full(count, np.nan)
        if abs(lag) < count:
            values = _correlate_rows(signatures[: -abs(lag)], signatures[abs(lag) :])
            correlations[max(0, -lag) :][: len(values)] = values
        return correlations

    distant = np.ma.median(np.ma.masked_invalid([correlate_at(lag) for lag in DISTANT_LAGS]), axis=0).filled(0)
    threshold = np.maximum(MIN_SLICE_SIMILARITY, 1 - MAX_DISTANCE_RATIO * (1 - distant))
    is_similar = (next_similarity := correlate_at(1)) >= threshold
    is_linked = is_similar & (np.roll(is_similar, 1) | np.roll(is_similar, -1))  # a single pair may be a coincidence
    # A sequence continues across one larger step or one outlying slice.
    is_linked |= np.roll(is_linked, 1) & np.roll(is_linked, -1) & (next_similarity >= MIN_SLICE_SIMILARITY)
    skips = np.flatnonzero((correlate_at(2) >= threshold) & (np.roll(is_linked, 1) | np.roll(is_linked, -2)))
    is_spanned = is_linked | np.isin(np.arange(count), [skips, skips + 1])
    steps = np.flatnonzero(is_linked | _extend_scans(is_spanned[:-1], next_similarity[:-1]))
    return np.stack([np.r_[steps, skips], np.r_[steps + 1, skips + 2]], axis=1)


def _extend_scans(is_spanned: np.ndarray, next_similarity: np.ndarray) -> np.ndarray:
    """Return whether each image is in the same scan as the next.

    The outermost slices of a scan show little and change fast, so they fail the sequence test. If most images are in
    scans, a short gap between two scans is divided between them at its least similar step.
    """
    count = len(next_similarity) + 1
    bounds = np.flatnonzero(np.diff(np.r_[False, is_spanned, False])).reshape(-1, 2)
    scans = [(first, last) for first, last in bounds.tolist() if last - first + 1 >= MIN_SCAN_LENGTH]
    is_mostly_scans = sum(last - first + 1 for first, last in scans) > count / 2
    is_linked = np.zeros(count, dtype=bool)
    for before, after in pairwise([None, *scans, None]):
        start, end = before[1] if before else 0, after[0] if after else count - 1
        similarity, gap = next_similarity[start:end], is_linked[start:end]  # `gap` is a view
        if before:
            is_linked[before[0] : start] = True
            gap |= np.logical_and.accumulate(similarity >= MIN_END_SIMILARITY)
        if after:
            gap |= np.logical_and.accumulate(similarity[::-1] >= MIN_END_SIMILARITY)[::-1]
        if is_mostly_scans and len(gap) <= sum(last - first + 1 for first, last in filter(None, (before, after))) / 2:
            gap[:] = True
        if before and after:
            gap[similarity.argmin()] = False
    return is_linked
