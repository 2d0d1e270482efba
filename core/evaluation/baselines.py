"""Classical reconstructions that need no training. Regularization weights are tuned on the validation split."""

import copy
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from core.config.registry import is_plugin
from core.evaluation.plugins import PluginBaseline
from core.evaluation.training_cost import MIN_TUNING_PATCHES, TUNING_PIXELS
from core.measurement.operators import Operator
from core.measurement.operators.imaging import upsample_bicubic
from core.measurement.operators.radon import reconstruct_fbp
from core.measurement.operators.solvers import solve_cg
from core.measurement.problem import Problem
from core.measurement.scan_problem import ScanProblem
from core.utils.blocks import SINGLE_BLOCK, BlockGrid, merge_blocks, split_blocks
from core.utils.hardware import disable_tf32
from core.utils.psnr import compute_magnitude_mse, convert_mse_to_psnr
from core.utils.rng import use_seed

Baseline = Callable[[Tensor, BlockGrid], Tensor]  # from measurements (blocks, m) to estimates (blocks, n)
DUAL_ITERATIONS, CG_ITERATIONS = 4, 60
TV_ITERATION_COUNTS = (25, 50, 100, 200, 400, 800, 1600, 3200)  # the candidates for stopping
MIN_TV_GAIN_DB = 0.02  # on validation, to justify doubling the iterations or trying another weight
MAX_PLAIN_TV_ITERATIONS = 200  # a weight that needs more is solved with continuation
CONTINUATION_WEIGHT, CONTINUATION_DECAY = 0.03, 0.97  # the weight at the first iteration, and its factor at each
FBP_CUTOFFS = [2 ** (exponent / 4) for exponent in range(-16, 13)]  # at 8, the Hann window is nearly flat
MAX_TUNING_SLICES = 8  # of measured scans, which are solved one at a time
INITIAL_WEIGHT, MAX_EXPONENT = 3e-3, 8  # the candidates are INITIAL_WEIGHT · √10 ** exponent


def build_baseline(
    name: str, problem: Problem, operator: Operator, weight: float | None = None
) -> tuple[Baseline, float | None]:
    """Return the baseline and its tuned weight. `operator` may have other coil maps or size than the problem's.

    `weight` is that of an earlier call, so that a plugin is not tuned again.
    """
    test_problem = problem if operator is problem.operator else copy.copy(problem)
    test_problem.operator = operator
    if operator.image_shape != problem.shape:  # the linear estimate is fitted to one patch
        test_problem.shape, test_problem.has_linear_estimate = operator.image_shape, False
    if name == "bicubic":
        return lambda y, block_grid: upsample_bicubic(operator, y), None
    if name in ("linear", "adjoint"):
        estimate = test_problem.apply_baseline if name == "linear" else test_problem.backproject
        return lambda y, block_grid: estimate(y), None
    if is_plugin(name):
        return _build_plugin_baseline(PluginBaseline(name), problem, operator, weight)
    tuned = problem.tuned_weights
    if name == "fbp":
        tuned[name] = tuned.get(name) or _tune_fbp_cutoff(problem)
        return lambda y, block_grid: reconstruct_fbp(operator, y, tuned[name]), tuned[name]
    if name == "cg":
        tuned[name] = tuned.get(name) or _tune_weight(solve_least_squares, problem)
        return partial(solve_least_squares, test_problem, tuned[name]), tuned[name]
    if name not in tuned:
        tuned[name], tuned["tv iterations"], tuned["tv initial weight"] = _tune_total_variation(problem)
    solve = partial(solve_total_variation, test_problem, tuned[name], initial_weight=tuned["tv initial weight"])
    return partial(solve, iteration_count=int(tuned["tv iterations"])), tuned[name]


def _build_plugin_baseline(
    plugin: PluginBaseline, problem: Problem, operator: Operator, weight: float | None
) -> tuple[Baseline, float | None]:
    @disable_tf32()
    def solve(operator: Operator, weight: float | None, y: Tensor, block_grid: BlockGrid) -> Tensor:
        with torch.no_grad(), use_seed(0, y.device):
            return plugin(operator, problem.noise_std, weight, y)

    # Not kept in `tuned_weights`: one name can stand for two versions of a plugin.
    if plugin.takes_weight and weight is None:
        weight = _tune_weight(lambda case, *arguments: solve(case.operator, *arguments), problem)
    return partial(solve, operator, weight), weight


class _TuningCase(NamedTuple):
    """Validation measurements that share an operator."""

    problem: Problem
    y: Tensor
    compute_errors: Callable[[Tensor], Tensor]  # from estimates to the MSE of each


def _select_tuning_cases(problem: Problem) -> list[_TuningCase]:
    patch_count = max(MIN_TUNING_PATCHES, TUNING_PIXELS // problem.shape.pixel_count)
    if isinstance(problem, ScanProblem):
        slices = problem.get_split("val").sample_slices(min(patch_count, MAX_TUNING_SLICES))
        return [_TuningCase(problem.bind_slice(measured), measured.y, measured.compute_mse) for measured in slices]
    x, y = (rows[:: -(-len(rows) // patch_count)] for rows in problem.val)
    return [_TuningCase(problem, y, lambda estimate: compute_magnitude_mse(estimate, x, problem.shape))]


def _compute_mean_psnr(estimates: Iterable[Tensor], cases: list[_TuningCase]) -> float:
    errors = [case.compute_errors(estimate) for estimate, case in zip(estimates, cases, strict=True)]
    return float(convert_mse_to_psnr(torch.cat(errors)).mean())


def _find_best_weight(
    compute_psnr: Callable[[float], float], start: float = INITIAL_WEIGHT, min_gain_db: float = 0
) -> float:
    """Maximize `compute_psnr` by hill climbing, which stops after a step that gains less than `min_gain_db`."""

    @cache
    def score_exponent(exponent: int) -> float:
        return compute_psnr(INITIAL_WEIGHT * 10 ** (exponent / 2))

    limit = MAX_EXPONENT - 1  # a start at either end of the range would evaluate nothing
    best = min(limit, max(-limit, round(2 * math.log10(start / INITIAL_WEIGHT))))
    while abs(best) < MAX_EXPONENT and (better := max(best, best - 1, best + 1, key=score_exponent)) != best:
        best, gain_db = better, score_exponent(better) - score_exponent(best)
        if gain_db < min_gain_db:
            break
    return INITIAL_WEIGHT * 10 ** (best / 2)


def _tune_weight(solve: Callable[[Problem, float, Tensor, BlockGrid], Tensor], problem: Problem) -> float:
    """Return the weight with the highest PSNR on a subset of the validation split."""
    cases = _select_tuning_cases(problem)
    return _find_best_weight(
        lambda weight: _compute_mean_psnr((solve(c.problem, weight, c.y, SINGLE_BLOCK) for c in cases), cases)
    )


def _tune_fbp_cutoff(problem: Problem) -> float:
    (case,) = cases = _select_tuning_cases(problem)
    return max(FBP_CUTOFFS, key=lambda f: _compute_mean_psnr([reconstruct_fbp(problem.operator, case.y, f)], cases))


@disable_tf32()
def _tune_total_variation(problem: Problem) -> tuple[float, int, float]:
    """Return the weight, iteration count and initial weight with the highest PSNR on a subset of the validation split.

    Stopping early regularizes too: from few measurements, the exact minimizer can be worse than an earlier iterate.
    Continuation discards the linear estimate that those iterates keep, so it is tried only if FISTA is slow without.
    """
    cases = _select_tuning_cases(problem)
    scores: dict[tuple[float, int, float], float] = {}

    def compute_best_psnr(initial_weight: float, max_count: int, weight: float) -> float:
        solvers = [_iterate_total_variation(c.problem, weight, c.y, SINGLE_BLOCK, initial_weight) for c in cases]
        best_psnr = -math.inf
        for previous_count, count in itertools.pairwise((0, *(n for n in TV_ITERATION_COUNTS if n <= max_count))):
            psnr = _compute_mean_psnr((_advance(iterates, count - previous_count) for iterates in solvers), cases)
            if not previous_count or psnr > best_psnr + MIN_TV_GAIN_DB:
                scores[weight, count, initial_weight] = best_psnr = psnr
            elif initial_weight * CONTINUATION_DECAY**previous_count <= weight:
                break
        return best_psnr

    weight = _find_best_weight(partial(compute_best_psnr, 0, MAX_PLAIN_TV_ITERATIONS))
    if any(count == MAX_PLAIN_TV_ITERATIONS for _, count, _ in scores):
        compute_psnr = partial(compute_best_psnr, CONTINUATION_WEIGHT, TV_ITERATION_COUNTS[-1])
        _find_best_weight(compute_psnr, weight, MIN_TV_GAIN_DB)
    return max(scores, key=scores.__getitem__)


def _advance(iterates: Iterator[Tensor], count: int) -> Tensor:
    return next(itertools.islice(iterates, count - 1, None))


@disable_tf32()
def solve_least_squares(problem: Problem, weight: float, y: Tensor, block_grid: BlockGrid) -> Tensor:
    """Return (1 + weight)(AᵀA + weight·I)⁻¹Aᵀy by conjugate gradients, which is CG-SENSE for multi-coil MRI.

    The factor 1 + weight undoes the shrinkage of fully measured components, so a large weight gives Aᵀy, not 0.
    """
    operator, y = problem.operator.unpack_measurements(y)
    return (1 + weight) * solve_cg(operator.apply_normal, operator.adjoint(y), weight, CG_ITERATIONS)


@disable_tf32()
def solve_total_variation(
    problem: Problem, weight: float, y: Tensor, block_grid: BlockGrid, iteration_count: int = 200,
    initial_weight: float = 0,
) -> Tensor:  # fmt: skip
    """Run FISTA (Beck and Teboulle, 2009) on ½‖Ax − y‖² + weight·TV(x). TV is isotropic and spans all blocks.

    A larger `initial_weight` decays to `weight`. This continuation (Hale et al., 2008) is faster at small weights.
    """
    return _advance(_iterate_total_variation(problem, weight, y, block_grid, initial_weight), iteration_count)


def _iterate_total_variation(
    problem: Problem, weight: float, y: Tensor, block_grid: BlockGrid, initial_weight: float
) -> Iterator[Tensor]:
    x = extrapolated = problem.apply_baseline(y)
    (operator, y), shape = problem.operator.unpack_measurements(y), problem.shape
    step_size, t = 1 / _estimate_squared_norm(operator, x), 1.0
    dual = x.new_zeros(2, *merge_blocks(x, block_grid, shape).shape)
    for iteration in itertools.count():
        radius = step_size * max(weight, initial_weight * CONTINUATION_DECAY**iteration)
        image = merge_blocks(extrapolated + step_size * operator.adjoint(y - operator(extrapolated)), block_grid, shape)
        for _ in range(DUAL_ITERATIONS):  # warm-started from the previous `dual`, so a few suffice
            dual += _compute_gradient(image + _compute_divergence(dual)) / 8
            dual /= (dual.square().sum((0, 2), keepdim=True).sqrt() / radius).clamp(min=1)
        x, previous = split_blocks(image + _compute_divergence(dual), shape), x
        t, t_previous = (1 + math.sqrt(1 + 4 * t * t)) / 2, t
        extrapolated = x + (t_previous - 1) / t * (x - previous)
        yield x


def _compute_gradient(image: Tensor) -> Tensor:
    return torch.stack([functional.pad(image.diff(dim=2), (0, 0, 0, 1)), functional.pad(image.diff(dim=3), (0, 1))])


def _compute_divergence(field: Tensor) -> Tensor:
    """Apply the negative adjoint of `_compute_gradient`."""
    total = field[0] + field[1]
    total[:, :, 1:] -= field[0, :, :, :-1]
    total[:, :, :, 1:] -= field[1, :, :, :, :-1]
    return total


def _estimate_squared_norm(operator: Operator, example: Tensor) -> float:
    """Estimate ‖A‖² by power iteration on inputs like `example`, plus 10% because it converges from below."""
    x = torch.empty_like(example).normal_(generator=torch.Generator(example.device).manual_seed(0))
    for _ in range(20):
        x = operator.apply_normal(x / x.norm())
    return 1.1 * float(x.norm())
