"""Compare the `paper` recipe's losses per epoch with the authors' published logs.

    python benchmarks/training_logs.py PHOTOS [--device cuda] [--epochs 3] [KEY=VALUE ...]

It trains the paper's default run at T = 5 and rate 0.1. The keys select another run that has a published log.
"""

import argparse
import dataclasses

import numpy as np
import torch

from ablator.analysis.published import UPDATES_PER_EPOCH, get_published_history
from core.config.settings import Settings
from core.data.patch_extraction import extract_patches
from core.measurement.problem import Problem
from core.training import Trainer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos")
    parser.add_argument("keys", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--epochs", type=int, default=3)
    options = parser.parse_intermixed_args()
    keys = {"data": options.photos, "crop": "centre", "split": "patch", "recipe": "paper", "steps": 5}
    settings = Settings(**keys | dict(key.split("=", 1) for key in options.keys), epochs=options.epochs).resolved()
    published = {epoch["epoch"]: epoch for epoch in get_published_history(settings.resolve_values())}
    if not published:
        parser.error("ablator/analysis/paper/training_logs.csv has no run with these keys")

    # Repeat the training patches if necessary, so that an epoch has as many updates as in the published logs.
    patches, _ = extract_patches(settings)
    patches = dataclasses.replace(patches, train=np.resize(patches.train, UPDATES_PER_EPOCH * settings.batch_size))
    trainer = Trainer(settings, Problem(settings, patches, options.device))
    print("| epoch | training loss | published | ratio | validation MSE | published | ratio |\n" + "|---" * 7 + "|")
    for record in trainer.run_updates():
        if record and (expected := published.get(record["epoch"])):
            pairs = ((record[name], expected[name]) for name in ("train_loss", "val_mse"))
            cells = " | ".join(f"{a:.3g} | {b:.3g} | {a / b:.2f}" for a, b in pairs)
            print(f"| {record['epoch']} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
