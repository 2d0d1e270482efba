"""Measure the recall, the false merges and the speed of copy detection.

    python benchmarks/copies.py accuracy PHOTOS [--tuning]
    python benchmarks/copies.py speed PHOTOS COUNT

`accuracy` edits the photos at odd indices in name order. `--tuning` uses those at even indices, on which the thresholds
were chosen. It lists each pair of unedited photos that is linked, for inspection.
`speed` writes COUNT mosaics of the photos as 240×240 JPEG files, and reports the CPU time of splitting them,
and that of the copy search alone.
"""

import io
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image

from core.config.settings import Settings
from core.data import copies
from core.data.patch_extraction import extract_dataset
from core.data.similarity import find_component_roots

COPIES_PER_EDIT = 250
Edit = Callable[[Image.Image, np.random.Generator], Image.Image]


def reorient_image(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    return image.transpose(Image.Transpose(rng.integers(7)))


def rescale_image(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    factor = 2 ** rng.uniform(-1.5, 1)
    return image.resize((round(factor * image.width), round(factor * image.height)), Image.Resampling.BICUBIC)


def reencode_image(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    image.save(buffer := io.BytesIO(), "JPEG", quality=int(rng.integers(30, 91)))
    return Image.open(buffer)


def crop_image(image: Image.Image, rng: np.random.Generator, fraction: float) -> Image.Image:
    """Remove `fraction` of the width and of the height, divided at random between the opposite borders."""
    left, top = (rng.uniform(0, fraction, 2) * image.size).round()
    return image.crop(
        (left, top, left + round((1 - fraction) * image.width), top + round((1 - fraction) * image.height))
    )


def combine_edits(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    return reencode_image(rescale_image(reorient_image(crop_image(image, rng, rng.uniform(0, 0.1)), rng), rng), rng)


EDITS: dict[str, Edit] = {
    "flipped or rotated by right angles": reorient_image,
    "rescaled by 0.35 to 2": rescale_image,
    "JPEG of quality 30 to 90": reencode_image,
    "cropped by 5%": lambda image, rng: crop_image(image, rng, 0.05),
    "cropped by 10%": lambda image, rng: crop_image(image, rng, 0.1),
    "cropped by 20%": lambda image, rng: crop_image(image, rng, 0.2),
    "rotated by 5°": lambda image, rng: image.rotate(rng.choice([-5, 5]), Image.Resampling.BILINEAR),
    "cropped by up to 10%, reoriented, rescaled and JPEG": combine_edits,
}


def compute_thumbnails(images: list[Image.Image]) -> np.ndarray:
    return np.stack([copies.compute_thumbnail(np.asarray(image)) for image in images])


def measure_accuracy(paths: list[Path]) -> None:
    photos, rng = [Image.open(path).convert("L") for path in paths], np.random.default_rng(0)
    originals = compute_thumbnails(photos)
    links = copies.find_copies(originals)
    print(f"{len(links)} links among {len(photos):,} unedited photos")
    for first, second in links:
        print(f"  {paths[first].name} {paths[second].name}")
    original_roots = np.array(find_component_roots(len(photos), links))
    for name, edit in EDITS.items():
        sources = rng.permutation(len(photos))[:COPIES_PER_EDIT]
        edited = compute_thumbnails([edit(photos[index], rng) for index in sources])
        links = copies.find_copies(np.concatenate([originals, edited]))
        roots = np.array(find_component_roots(len(photos) + len(sources), links))
        identities = np.r_[original_roots, original_roots[sources]]
        false_count = np.count_nonzero(identities[links[:, 0]] != identities[links[:, 1]])
        refused_count = len(np.unique(copies.find_copies_between(edited, originals)[:, 0]))
        print(
            f"{name}: {np.mean(roots[sources] == roots[len(photos) :]):.1%} merged, "
            f"{refused_count / len(sources):.1%} refused in a test set, {false_count} false links"
        )


def measure_speed(paths: list[Path], count: int) -> None:
    """Every hundredth file is an edited copy of a mosaic, and comes last in name order."""
    photos = [np.asarray(Image.open(path).convert("L")) for path in paths]
    photos, rng = [pixels for pixels in photos if min(pixels.shape) >= 240], np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as directory:
        for index in range(distinct_count := count - count // 100):
            windows = zip(rng.choice(len(photos), 4), *rng.integers(0, 121, (2, 4)), strict=True)
            tiles = [photos[i][top : top + 120, left : left + 120] for i, top, left in windows]
            (mosaic := Image.fromarray(np.block([tiles[:2], tiles[2:]]))).save(Path(directory, f"a{index}.jpg"))
            if index < count // 100:
                combine_edits(mosaic, rng).save(Path(directory, f"b{index}.jpg"))
        start = time.process_time()
        dataset = extract_dataset(Settings(data=directory, size=16, patches=count))
        seconds = time.process_time() - start
    start = time.process_time()
    copies.find_copies(dataset.fingerprints.thumbnails)
    search_seconds, subject_count = time.process_time() - start, sum(dataset.summary["subjects"])
    print(f"{count:,} files of {distinct_count:,} mosaics: {subject_count:,} subjects")
    print(f"{seconds:.1f} CPU-seconds, of which the copy search takes {search_seconds:.1f}")


if __name__ == "__main__":
    photo_paths = sorted(Path(sys.argv[2]).iterdir())
    if sys.argv[1] == "speed":
        measure_speed(photo_paths, int(sys.argv[3]))
    else:
        measure_accuracy(photo_paths[0 if "--tuning" in sys.argv else 1 :: 2])
