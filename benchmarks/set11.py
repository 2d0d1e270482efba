"""Train the champion with the standard sensing matrices, or with a learned one, and score it on Set11.

    python benchmarks/set11.py PHOTOS BENCHMARK OUTPUT_DIRECTORY [TABLE …] [--learned]

BENCHMARK holds set11/, phi_0_10_1089.mat and phi_0_30_1089.mat of github.com/jianzhangcs/ISTA-Net-PyTorch. Table 1 is
at 10%, Table 3 at 30%, and Table 2 is an ablation with three seeds. --learned trains the shipped grid `learned` instead
of `champion`. The study is written to OUTPUT_DIRECTORY.
"""

import argparse
import tomllib
from pathlib import Path
from typing import Any

from PIL import Image

import ablator
from ablator.planning.grid_file import SHIPPED_GRID_DIRECTORY

# Designs are chosen on the `selection` photos, scored whole. `val` and `test` are the runs' own patches.
HELD_OUT_COUNTS, HELD_OUT_SCALE = {"selection": 16, "val": 8, "test": 8}, 0.55
# Downscaled images, like those of Set11, are sharper per pixel than camera images, so training includes both.
COPIES = {0.825: Image.Transpose.ROTATE_90, 0.68: Image.Transpose.FLIP_LEFT_RIGHT, 0.55: Image.Transpose.TRANSVERSE}
ABLATION_TABLE = 2
MEDIUM = {"steps": 9, "layers": 4, "channels": 32, "updates": 1800, "denoising": 4000}


def downscale_image(image: Image.Image, scale: float) -> Image.Image:
    return image.resize([round(scale * length) for length in image.size], Image.Resampling.BICUBIC)


def write_dataset(source: Path, output_directory: Path) -> None:
    """Hold out the last images by name. Add three downscaled, rotated or flipped copies of each training image."""
    files = sorted(source.iterdir())
    for split, count in HELD_OUT_COUNTS.items():
        (target := output_directory / (split if split == "selection" else f"photos/{split}")).mkdir(parents=True)
        for file in (files.pop() for _ in range(count)):
            downscale_image(Image.open(file).convert("L"), HELD_OUT_SCALE).save(target / f"{file.stem}.png")
    (target := output_directory / "photos/train").mkdir()
    for file in files:
        (image := Image.open(file).convert("L")).save(target / f"{file.stem}.png", compress_level=1)
        for scale, transpose in COPIES.items():
            copy = downscale_image(image, scale).transpose(transpose)
            copy.save(target / f"{file.stem} at {scale}.png", compress_level=1)


def add_tests(grid: dict[str, Any], output_directory: Path, benchmark: Path) -> dict[str, Any]:
    """Train on the written data set. Score every table on Set11, and the ablation also on the selection photos."""
    tests = {"selection": output_directory / "selection", "set11": benchmark / "set11"}
    ablation_axes = {"test": list(tests), "columns": "test", "baselines": []}
    return grid | {
        "grid": grid.get("grid", {}) | {"data": output_directory / "photos"},
        "test": [{"name": name, "data": path} for name, path in tests.items()],
        "table": [t | (ablation_axes if t["number"] == ABLATION_TABLE else {"test": "set11"}) for t in grid["table"]],
    }


def read_tables(name: str) -> list[dict[str, Any]]:
    return tomllib.loads((SHIPPED_GRID_DIRECTORY / f"{name}.toml").read_text())["table"]


def build_fixed_grid(benchmark: Path) -> dict[str, Any]:
    full, ablation = read_tables("champion")
    sizes = {"small": ablation["set"] | {"seed": 0}, "medium": MEDIUM, "full": full["set"]}

    def build_table(number: int, percent: int, *size_names: str) -> dict[str, Any]:
        return {
            "number": number,
            "title": f"Set11 at {percent}%",
            "set": {"matrix": str(benchmark / f"phi_0_{percent}_1089.mat")},
            "rows": "image",
            "columns": [sizes[name] | {"label": name} for name in size_names],
            "metric": ["psnr_db", "ssim"],
        }

    return {
        "name": "champion-set11",
        "extends": "champion",
        "grid": {"matrix": benchmark / "phi_0_10_1089.mat", "pixel_order": "row"},
        "table": [build_table(1, 10, "small", "full"), ablation, build_table(3, 30, "small", "medium")],
    }


def build_learned_grid() -> dict[str, Any]:
    return {"name": "learned-set11", "extends": "learned", "table": read_tables("learned")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("photos", "benchmark", "output_directory"):
        parser.add_argument(name, type=lambda text: Path(text).resolve())
    parser.add_argument("tables", nargs="*", type=int)
    parser.add_argument("--learned", action="store_true")
    options = parser.parse_args()
    if not (options.output_directory / "photos").exists():
        write_dataset(options.photos, options.output_directory)
    grid = build_learned_grid() if options.learned else build_fixed_grid(options.benchmark)
    grid = add_tests(grid, options.output_directory, options.benchmark)
    study = ablator.Study.plan(grid, db=options.output_directory / "results.db", tables=options.tables)
    study.run(tables=options.tables)
    print(study.report(options.tables).render("text"))


if __name__ == "__main__":
    main()
