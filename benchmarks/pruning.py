"""Tune `lr` with and without pruning, and compare the choices and the training work.

python benchmarks/pruning.py [--db results.db]
"""

import argparse

import ablator

GRID = {
    "grid": {"size": 24, "rate": 0.25, "steps": 4, "layers": 2, "channels": 16, "patches": 3000},
    "table": {
        "number": 1,
        "set": {"updates": 500, "denoising": 1000, "batch_size": 4},
        "rows": [
            {"algorithm": ["demun", "pgd", "amp"]},
            {"algorithm": ["demun", "pgd"], "residual": False, "matrix": "dct", "sigma": 0.05},
            {"algorithm": "demun", "projector": "resnet", "loss": "last"},
        ],
    },
}
LRS = [0.000125, 0.0005, 0.002, 0.008, 0.032]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--db")
    choices = {}
    for prune in (False, True):
        grid = GRID | {"name": f"prune-{prune}", "tune": {"lr": LRS, "prune": prune}}
        (study := ablator.Study.plan(grid, db=parser.parse_args().db)).run()
        choices[prune] = study.cells().query("source == 'measured'").lr.to_numpy()
        run_count = study.results().updates.sum() / 500 / len(choices[prune])
        print(f"prune = {prune}: the work of {run_count:.2f} runs for each choice")
    print(f"the same choice for {sum(choices[False] == choices[True])} of {len(choices[True])} designs")


if __name__ == "__main__":
    main()
