"""Apply a trained network to measurements or images.

Example: ablator reconstruct 3fa9 photo.png"""

import os
from pathlib import Path
from statistics import fmean
from typing import Annotated

from typer import Argument, Option

import ablator
from ablator.cli.options import DatabasePath, RunId
from ablator.schema.labels import format_count


def run_command(
    run: RunId,
    file: Annotated[Path, Argument(help="Raw measurements or k-space, or an image or directory to measure first.")],
    out: Annotated[Path | None, Option(help="OUT.npy and OUT.png, or a directory. Default: FILE-RUN.")] = None,
    mask: Annotated[Path | None, Option(help="Centered k-space sampling mask. Default: the nonzero entries.")] = None,
    coils: Annotated[Path | None, Option(help="Coil sensitivity maps. Default: estimated from the k-space.")] = None,
    db: DatabasePath = None,
) -> None:
    result = ablator.reconstruct(run, file, out, mask=mask, coils=coils, db=db)
    if isinstance(result, list):
        directory = os.path.commonpath([image.result_file.parent for image in result])
        scored = [image for image in result if image.psnr_db]  # an undersampled scan has no ground truth
        names = [str(image.result_file.relative_to(directory).with_suffix("")) for image in scored]
        psnrs, ssims = [[*image.psnr_db.values()][-1] for image in scored], [image.ssim or 0 for image in scored]
        means = [("mean", fmean(psnrs), fmean(ssims))] if scored else []
        for name, psnr_db, ssim in [*zip(names, psnrs, ssims, strict=True), *means]:
            print(f"{name}: {psnr_db:.2f} dB, SSIM {ssim:.4f}")
        print(f"Wrote {format_count(len(result), 'image')} to {directory}")
    else:
        for stage, psnr_db in result.psnr_db.items():
            print(f"{stage}: {psnr_db:.2f} dB")
        if result.ssim is not None:
            print(f"SSIM {result.ssim:.4f}")
        print(f"Wrote {result.result_file} and {result.picture_file}")
