"""Find copies of an image that are flipped, rotated by right angles, rescaled, re-encoded or slightly cropped.

An inverted-file index of GIST-like descriptors proposes a few candidates per image, and `registration` verifies them.
"""

import math

import numpy as np
from PIL import Image

from core.data.registration import verify_copies
from core.data.similarity import NO_LINKS, Links, find_component_roots, normalize_rows

THUMBNAIL_SIZE = 48
ORIENTATION_COUNT = 8  # bit 0 of an orientation flips the rows, bit 1 flips the columns, and bit 2 then transposes
FREQUENCY_COUNT = 5  # DCT terms per axis in a descriptor
PROBE_COUNT = 16  # the index cells that are searched per query, of about √(reference count)
CANDIDATE_COUNT = 3  # per query
MIN_DESCRIPTOR_SIMILARITY = 0.5
CHUNK_SIZE = 2048  # bounds the memory of each stage


def compute_thumbnail(gray: np.ndarray) -> np.ndarray:
    """Resize to a square and stretch to the range of uint8, so that neither size nor units matter."""
    image = Image.fromarray(gray.astype(np.float32))
    pixels = np.asarray(image.resize((THUMBNAIL_SIZE, THUMBNAIL_SIZE), Image.Resampling.BILINEAR))
    return ((pixels - pixels.min()) / (np.ptp(pixels) or 1) * 255).round().astype(np.uint8)


def find_copies(thumbnails: np.ndarray) -> Links:
    """Return pairs of copies. The copies of one image form a connected component, without every pair being listed."""
    descriptors, links = _compute_descriptors(thumbnails), NO_LINKS
    queries = references = np.arange(len(thumbnails))
    # An image with many copies has only the closest as candidates, so search again with one image per component.
    while len(queries):
        candidates = _find_candidates(descriptors, queries, references)
        candidates = candidates[np.unique(np.sort(candidates[:, :2]), axis=0, return_index=True)[1]]
        links = np.concatenate([links, new_links := _verify_candidates(thumbnails, candidates)])
        roots = np.array(find_component_roots(len(thumbnails), links))
        queries, references = np.unique(roots[new_links]), np.unique(roots)
    return links


def find_copies_between(queries: np.ndarray, references: np.ndarray) -> Links:
    """Return (index in `queries`, index in `references`) for the thumbnails in `queries` that have a copy."""
    thumbnails = np.concatenate([queries, references])
    query_indices, reference_indices = np.split(np.arange(len(thumbnails)), [len(queries)])
    candidates = _find_candidates(_compute_descriptors(thumbnails), query_indices, reference_indices)
    return _verify_candidates(thumbnails, candidates) - [0, len(queries)]


def _compute_descriptors(thumbnails: np.ndarray) -> np.ndarray:
    """Return the low DCT frequencies of intensity, edge strength and two edge directions: (images, 4, rows, columns).

    A crop shifts the image, which leaves only low frequencies correlated. The edge maps add independent ones.
    """
    size = THUMBNAIL_SIZE // 2
    angles = np.pi * (np.arange(size) + 0.5) / size
    window = np.sqrt(np.sin(angles))  # a crop changes the border most
    basis = (np.cos(np.outer(range(FREQUENCY_COUNT), angles)) * window / window.sum()).astype(np.float32)
    pooling = np.eye(size, dtype=np.float32).repeat(2, axis=1)
    chunks = []
    for start in range(0, len(thumbnails), CHUNK_SIZE):
        images = pooling @ thumbnails[start : start + CHUNK_SIZE].astype(np.float32) @ pooling.T
        dy, dx = np.gradient(images, axis=(1, 2))
        strength = np.sqrt(np.sqrt(dx**2 + dy**2 + 1))
        maps = np.stack([images, strength, (dx**2 - dy**2) / strength**3, 2 * dx * dy / strength**3], axis=1)
        maps -= basis[:1] @ maps @ basis[:1].T
        coefficients = basis @ maps @ basis.T
        chunks.append(normalize_rows(coefficients.reshape(len(images), 4, -1)).reshape(coefficients.shape) / 2)
    return np.concatenate(chunks)


def _orient_descriptors(descriptors: np.ndarray, orientation: int) -> np.ndarray:
    """Return the descriptors of the images in `orientation`, as rows. Only signs and the order of terms change."""
    signs = np.ones(descriptors.shape[1:], np.float32)
    for axis in (1, 2):
        if orientation & axis:
            signs.swapaxes(0, axis)[1::2] *= -1
            signs[3] *= -1
    if orientation & 4:
        signs[2] *= -1
    oriented = descriptors * signs
    return (oriented.swapaxes(2, 3) if orientation & 4 else oriented).reshape(len(descriptors), -1)


def _orient_images(images: np.ndarray, orientation: int) -> np.ndarray:
    flipped = images[:, :: -1 if orientation & 1 else 1, :: -1 if orientation & 2 else 1]
    return flipped.swapaxes(1, 2) if orientation & 4 else flipped


def _find_candidates(descriptors: np.ndarray, queries: np.ndarray, references: np.ndarray) -> np.ndarray:
    """Return rows of (query, reference, orientation of the query). All are indices into `descriptors`."""
    vectors = _orient_descriptors(descriptors, 0)
    centroids = vectors[references[:: math.isqrt(len(references))]]
    cell_indices = (vectors[references] @ centroids.T).argmax(1)
    occupied = np.unique(cell_indices)
    cells = [references[cell_indices == index] for index in occupied]
    chunks = np.array_split(queries, len(queries) // CHUNK_SIZE + 1)
    return np.concatenate([_search_cells(descriptors, chunk, centroids[occupied], cells) for chunk in chunks])


def _search_cells(
    descriptors: np.ndarray, queries: np.ndarray, centroids: np.ndarray, cells: list[np.ndarray]
) -> np.ndarray:
    """Find the best match in each probed cell for each orientation of `queries`, and keep CANDIDATE_COUNT a query."""
    oriented = np.stack([_orient_descriptors(descriptors[queries], i) for i in range(ORIENTATION_COUNT)], axis=1)
    rows, row_queries = oriented.reshape(-1, oriented.shape[-1]), queries.repeat(ORIENTATION_COUNT)
    probe_count = min(PROBE_COUNT, len(cells))
    probes = np.argpartition(rows @ centroids.T, -probe_count, axis=1)[:, -probe_count:].ravel()
    scores, matches = np.zeros(len(probes), np.float32), np.zeros(len(probes), int)
    slots_by_cell = np.split(np.argsort(probes), np.bincount(probes, minlength=len(cells)).cumsum()[:-1])
    for members, slots in zip(cells, slots_by_cell, strict=True):
        similarities = rows[slots // probe_count] @ _orient_descriptors(descriptors[members], 0).T
        similarities[row_queries[slots // probe_count, None] == members] = -1
        best = similarities.argmax(1)
        scores[slots], matches[slots] = similarities[np.arange(len(slots)), best], members[best]
    slot_count = ORIENTATION_COUNT * probe_count  # per query
    top_slots = np.argsort(-scores.reshape(-1, slot_count), axis=1, kind="stable")[:, :CANDIDATE_COUNT]
    slots = (top_slots + slot_count * np.arange(len(queries))[:, None]).ravel()
    slots = slots[scores[slots] >= MIN_DESCRIPTOR_SIMILARITY]
    return np.stack([queries[slots // slot_count], matches[slots], slots // probe_count % ORIENTATION_COUNT], axis=1)


def _verify_candidates(thumbnails: np.ndarray, candidates: np.ndarray) -> Links:
    is_copy = np.zeros(len(candidates), dtype=bool)
    for orientation in range(ORIENTATION_COUNT):
        rows = np.flatnonzero(candidates[:, 2] == orientation)
        for chunk in np.array_split(rows, len(rows) // CHUNK_SIZE + 1):
            queries, references = thumbnails[candidates[chunk, :2].T]
            is_copy[chunk] = verify_copies(_orient_images(queries, orientation), references)
    return candidates[is_copy, :2]
