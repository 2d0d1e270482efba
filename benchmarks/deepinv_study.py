"""Run deepinv's physics and its DnCNN as plugins through `plan`, `run` and `report`.

    python benchmarks/deepinv_study.py [OUTPUT_DIRECTORY]

It needs deepinv, and therefore a torchvision that matches torch. It fails unless every network beats Aᵀy.
"""

import sys
import tempfile
from pathlib import Path

import ablator

PLUGIN_SOURCE = """
import deepinv
from deepinv.models import DnCNN

blur = deepinv.physics.Blur(deepinv.physics.blur.gaussian_blur(sigma=(1.5, 1.5)), padding="circular")


def build_downsampling(shape, factor=2):
    return deepinv.physics.Downsampling(img_size=shape, filter="gaussian", factor=factor)


def build_tomography(shape, views=12):
    return deepinv.physics.Tomography(angles=views, img_width=shape[1], normalize=False)


def build_denoiser(layers, channels, image_channels):
    return DnCNN(image_channels, image_channels, depth=layers + 2, nf=channels, pretrained=None)
"""
GRID = """
[grid]
projector = ["dncnn", "deepinv_plugins:build_denoiser"]
matrix = [
    "deepinv_plugins:blur",
    { name = "deepinv_plugins:build_downsampling", factor = [2, 4] },
    "deepinv_plugins:build_tomography",
]
size = 32
sigma = 0.01
steps = 3
layers = 2
channels = 16
patches = 1000
updates = 100
batch_size = 4

[[table]]
number = 1
rows = "matrix"
columns = "projector"
baselines = ["adjoint", "linear"]
"""


def main(output_directory: Path) -> None:
    (output_directory / "deepinv_plugins.py").write_text(PLUGIN_SOURCE)
    (output_directory / "grid.toml").write_text(GRID)
    study = ablator.Study.plan(output_directory / "grid.toml", db=output_directory / "results.db")
    study.run()
    print(study.report([1]))
    table = study.table(1)
    if not (table.iloc[:, :2].min(axis=1, skipna=False) > table["Aᵀy"]).all():
        notes = "\n".join(run.note or "" for run in study.progress().runs).strip()
        sys.exit(notes or "a network is no better than Aᵀy")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temp_directory:
        main(Path(sys.argv[1] if len(sys.argv) > 1 else temp_directory))
