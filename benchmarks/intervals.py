"""Measure the error rates of the confidence intervals, in simulation or on real runs.

    python benchmarks/intervals.py [--only errors|savings|advice|answer]
    python benchmarks/intervals.py PHOTOS [--db coverage/results.db]

Without PHOTOS it simulates normal scores, and judges them with the code that judges a study: false verdicts and saved
runs under `seed = { min = 3, max = 20 }`, the report's advice on seeds, and the answer among identical designs.

With PHOTOS it trains two tiny designs at two sampling rates with 40 seeds each. Those seeds and the 64 groups of test
images are the population: each simulated study samples a few of both, and its interval should contain their mean.
"""

import argparse
import json
from collections import Counter
from pathlib import Path

import numpy as np
from scipy import optimize, stats

import ablator
from ablator.analysis.best_design import select_best_design
from ablator.analysis.claims import ClaimComparison
from ablator.analysis.intervals import build_score_vector, compute_effective_subject_count, estimate_variance
from ablator.analysis.looks import Look, list_looks
from ablator.analysis.study_results import StudyResults
from ablator.analysis.verdicts import Comparison, get_advised_seed_range
from ablator.api.database import open_for_reading
from ablator.storage.workspace import Workspace
from core.config.settings import Settings

GRID = {"algorithm": ["demun", "pgd"], "rate": [0.2, 0.4], "seed": range(40), "size": 16, "patches": 6000}
TINY_NETWORK = {"steps": 3, "layers": 1, "channels": 8, "updates": 150, "batch_size": 8}
STUDY_COUNT = 2000
SEED_RANGE = {"min": 3, "max": 20}
SUBJECT_COUNT = 20
MARGIN = 1.0  # of an "equal" claim; the standard deviation of a difference between seeds is 1
CLOSE_DIFFERENCE = 0.75


def simulate_differences(rng, true_difference: float, subject_std: float, seed_count: int = 20) -> list[np.ndarray]:
    """Return a score vector per seed. The seed × subject interaction is as large as the subject effect."""
    means = true_difference + rng.normal(size=seed_count)
    if not subject_std:
        return [build_score_vector(mean, None) for mean in means]
    subject_effects = rng.normal(size=SUBJECT_COUNT) + rng.normal(size=(seed_count, SUBJECT_COUNT))
    groups = {"numbers": [*range(SUBJECT_COUNT)], "sizes": [1] * SUBJECT_COUNT}
    scores = means[:, None] + subject_std * subject_effects
    return [build_score_vector(row.mean(), groups | {"psnr_db": row}) for row in scores]


def judge_claim(vectors: list[np.ndarray], expect: str, look: Look | None) -> tuple[str | None, ClaimComparison]:
    estimate = estimate_variance([dict(enumerate(vectors))], SUBJECT_COUNT if vectors[0][1] else 0)
    comparison = Comparison(gains=[estimate.mean], estimates=[estimate], look=look)
    item = ClaimComparison({"expect": expect, "margin": MARGIN}, {}, None, [], comparison, None)
    return item.get_verdict(comparison.compute_interval(item.level)), item


def run_rounds(vectors: list[np.ndarray], expect: str, seed_range: dict) -> tuple[str | None, int]:
    """Add seeds until the claim is no longer open. Return its verdict and its seed count."""
    schedule = tuple(list_looks(seed_range))
    seed_count = schedule[0]
    while True:
        verdict, item = judge_claim(vectors[:seed_count], expect, Look(seed_count, schedule))
        if not (next_count := item.comparison.get_next_seed_count(item.level, item.get_verdict)):
            return verdict, seed_count
        seed_count = next_count


def measure_false_verdicts(rng) -> None:
    print("| Claim | True difference | False verdict | Seeds vary | Seeds and subjects vary |\n|---|---|---|---|---|")
    for expect, true_difference in (("better", 0), ("worse", 0), ("equal", MARGIN)):
        counts = [
            Counter(
                run_rounds(simulate_differences(rng, true_difference, subject_std), expect, SEED_RANGE)[0]
                for _ in range(2 * STUDY_COUNT)
            )
            for subject_std in (0, 1)
        ]
        # At the margin, "supported" is false just outside it, and "contradicted" just inside it.
        for verdicts in [["supported"], ["contradicted"]] if expect == "equal" else [["supported", "contradicted"]]:
            rates = " | ".join(f"{sum(count[v] for v in verdicts) / count.total():.1%}" for count in counts)
            print(f"| {expect} | {true_difference:g} | {' or '.join(verdicts)} | {rates} |")


def compute_fixed_power(true_difference: float, seed_count: float) -> float:
    return stats.nct.sf(stats.t.ppf(0.975, seed_count - 1), seed_count - 1, true_difference * seed_count**0.5)


def measure_savings(rng) -> None:
    """Compare with the fixed design that has the same power for the close claim, interpolated between seed counts."""
    outcomes = {}
    for difference in (0, CLOSE_DIFFERENCE, 1.5, 3, 6):
        studies = [
            run_rounds(simulate_differences(rng, difference, 0), "better", SEED_RANGE) for _ in range(STUDY_COUNT)
        ]
        outcomes[difference] = np.mean([(verdict == "supported", seed_count) for verdict, seed_count in studies], 0)
    fixed_count = optimize.brentq(
        lambda count: compute_fixed_power(CLOSE_DIFFERENCE, count) - outcomes[CLOSE_DIFFERENCE][0], 3, 30
    )
    print(f"| True difference | Supported | Mean seeds | Supported with {fixed_count:.1f} seeds |\n|---|---|---|---|")
    for difference, (power, count) in outcomes.items():
        print(f"| {difference:g} | {power:.1%} | {count:.1f} | {compute_fixed_power(difference, fixed_count):.1%} |")
    print(f"Runs, relative to the fixed design: {np.mean([count for _, count in outcomes.values()]) / fixed_count:.0%}")


def measure_advice(rng) -> None:
    """Count the verdicts of users who start with three fixed seeds. A sequential study gives no further advice."""
    print("| True difference | Never follows | Always follows | Follows only without a verdict |\n|---|---|---|---|")
    for difference in (0, CLOSE_DIFFERENCE):
        outcomes = []
        for _ in range(5 * STUDY_COUNT):
            first, item = judge_claim((vectors := simulate_differences(rng, difference, 0))[:3], "better", None)
            has_advice = item.comparison.build_advice_columns(item.level, item.get_verdict)["seed_range"]
            last = run_rounds(vectors, "better", get_advised_seed_range(3))[0] if has_advice else first
            outcomes.append([bool(verdict) for verdict in (first, last, first or last)])
        print(f"| {difference:g} | {' | '.join(f'{rate:.1%}' for rate in np.mean(outcomes, 0))} |")


def measure_answer(rng, design_count: int = 12) -> None:
    """Validation scores equal test scores, so that selection biases the winner's lead as much as it can."""
    print(f"| Seeds | Studies in which {design_count} identical designs differ |\n|---|---|")
    settings = Settings().resolve_values()
    for seed_count in (3, 5, 10):
        seeds, error_count = [*range(seed_count)], 0
        cells = [
            {"panel": [], "row": [], "column": [f"L={i}"], "settings": settings | {"layers": i}, "n_test": 1}
            | {"seeds": seeds, "ids": [f"{i} {seed}" for seed in seeds]}
            for i in range(design_count)
        ]
        study = {"tables": [{"number": 1, "metric": "psnr_db", "declared": False, "cells": cells}], "figures": []}
        for _ in range(STUDY_COUNT // 2):
            scores = {run_id: 25 + rng.normal() for cell in cells for run_id in cell["ids"]}
            task_rows = {i: {"state": "done", "psnr_db": score, "val_psnr_db": score} for i, score in scores.items()}
            rows = select_best_design(StudyResults(study, task_rows)).comparison_rows
            error_count += any(row["verdict"] != "inconclusive" for row in rows)
        print(f"| {seed_count} | {error_count / (STUDY_COUNT // 2):.1%} |")


def is_covered(differences: np.ndarray, sizes: np.ndarray, true_mean: float) -> bool:
    """Return whether the interval of `differences`, of shape (pairs, seeds, groups), contains `true_mean`."""
    groups = {"numbers": [*range(len(sizes))], "sizes": sizes.tolist()}

    def build_vector(row: np.ndarray) -> np.ndarray:
        return build_score_vector(np.average(row, weights=sizes), groups | {"psnr_db": row})

    pairs = [dict(enumerate(map(build_vector, pair))) for pair in differences]
    estimate = estimate_variance(pairs, compute_effective_subject_count(groups))
    return abs(estimate.mean - true_mean) <= estimate.compute_half_width(0.95)


def measure_coverage(photos: Path, db: str) -> None:
    study = ablator.Study.plan(GRID | TINY_NETWORK | {"data": photos}, db=db)
    study.run()
    run_ids = study.results().sort_values(["algorithm", "rate", "seed"]).run_id
    with open_for_reading(Workspace.locate(db)) as store:
        groups = {run_id: json.loads(content) for run_id, content in store.get_test_groups(run_ids).items()}
    sizes = np.array(groups[run_ids.iloc[0]]["sizes"])
    demun, pgd = np.array([groups[run_id]["psnr_db"] for run_id in run_ids]).reshape(2, 2, -1, len(sizes))
    true_mean, rng = np.average((demun - pgd).mean((0, 1)), weights=sizes), np.random.default_rng(0)
    print(f"DeMUN leads PGD by {true_mean:.3f} dB")
    print("| Seeds | Groups | Covered | DeMUN differs from itself |\n|---|---|---|---|")
    for seed_count, group_count in ((3, 8), (3, 60), (5, 20), (10, 8), (10, 60)):
        covered_count = false_positive_count = 0
        for _ in range(STUDY_COUNT):
            sample = rng.integers(len(sizes), size=group_count)
            seeds = rng.integers(demun.shape[1], size=seed_count)
            covered_count += is_covered((demun - pgd)[:, seeds][..., sample], sizes[sample], true_mean)
            # DeMUN against itself needs disjoint seeds, since equal seeds give a difference of exactly 0.
            first, second = rng.permutation(demun.shape[1])[: 2 * seed_count].reshape(2, -1)
            false_positive_count += not is_covered((demun[:, first] - demun[:, second])[..., sample], sizes[sample], 0)
        coverage, false_positive_rate = covered_count / STUDY_COUNT, false_positive_count / STUDY_COUNT
        print(f"| {seed_count} | {group_count} | {coverage:.1%} | {false_positive_rate:.1%} |")


SIMULATIONS = {
    "errors": measure_false_verdicts, "savings": measure_savings, "advice": measure_advice, "answer": measure_answer,
}  # fmt: skip


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, nargs="?")
    parser.add_argument("--db", default="coverage/results.db")
    parser.add_argument("--only", choices=SIMULATIONS)
    options = parser.parse_args()
    if options.photos:
        measure_coverage(options.photos, options.db)
    else:
        for name in [options.only] if options.only else SIMULATIONS:
            SIMULATIONS[name](np.random.default_rng(0))


if __name__ == "__main__":
    main()
