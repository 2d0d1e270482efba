"""An inverse problem: the patches of each split and their simulated measurements, on one device."""

import copy
import math
from collections.abc import Callable
from functools import cached_property, partial
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from core.config.keys import RANDOM_ELLIPSES
from core.config.settings import Settings
from core.data.ellipses import generate_dataset
from core.data.patch_extraction import extract_patches
from core.data.patches import Patches
from core.measurement import sizes
from core.measurement.factory import build_operator
from core.measurement.linear_estimate import LinearEstimate, fit_linear_estimate
from core.measurement.noise import Noise, build_noise
from core.measurement.operators import Operator
from core.measurement.operators.mri import PerImageOperator
from core.measurement.stage import MeasurementStage
from core.utils.cache import Cache, CacheEntry, make_key
from core.utils.errors import InputError
from core.utils.hardware import describe_platform, disable_tf32, get_free_bytes, synchronize
from core.utils.lazy_rows import LazyRows
from core.utils.psnr import compute_magnitude_mse, convert_mse_to_psnr

NOISE_SAMPLE_COUNT = 256  # the training patches on which the level of non-Gaussian noise is estimated


class Pairs(NamedTuple):
    x: Tensor  # (patches, n)
    y: Tensor  # (patches, m)


class SplitPairs(Pairs):
    """The pairs of a split. `remeasure(operator)` returns the `y` of another operator, with the same noise draws."""

    remeasure: Callable[[Operator], Tensor]


class _PatchLoader(NamedTuple):
    patches: Patches
    noise: Noise
    device: torch.device
    chunk_size: int
    is_streamed: bool

    def load_rows(self, indices: np.ndarray) -> Tensor:
        return torch.from_numpy(self.patches.get_normalized_rows(indices)).to(self.device)

    @disable_tf32()
    @torch.no_grad()
    def measure_rows(self, operator: Operator, indices: np.ndarray) -> Tensor:
        rows, stage = [], MeasurementStage(operator, self.noise)
        for chunk in np.split(indices, range(self.chunk_size, len(indices), self.chunk_size)):
            side_info = operator.get_side_info(self.patches.get_image_indices(chunk))
            rows.append(stage.measure(self.load_rows(chunk), chunk, side_info))
        return torch.cat(rows)

    def load_split(self, indices: np.ndarray, operator: Operator | None = None) -> Tensor:
        """Return the patches at `indices`, or their measurements if `operator` is given."""
        load = self.load_rows if operator is None else partial(self.measure_rows, operator)
        return cast(Tensor, LazyRows(load, indices)) if self.is_streamed else load(indices)


class Problem:
    """y = Ax + w for every patch. Runs that differ only in network, loss or recipe can share an instance.

    Problems with the same `cache` and `problem_id` share one linear estimate.
    """

    def __init__(
        self,
        settings: Settings,
        patches: Patches | None = None,
        device: torch.device | str = "cpu",
        operator: Operator | None = None,
        cache: Cache | None = None,
        problem_id: str = "",
    ) -> None:
        if settings.has_scans:
            raise InputError(f'Problem simulates measurements; use ScanProblem for protocol = "{settings.protocol}"')
        self._settings, self._cache, self._problem_id = settings.resolved(), cache or Cache(), problem_id
        self.shape, self.sigma, self.device = settings.shape, settings.sigma, torch.device(device)
        if patches is None and settings.data == RANDOM_ELLIPSES:
            patches = generate_dataset(settings).patches
        self.patches = (patches or extract_patches(settings)[0]).split_blocks(self.shape, settings.blocks)
        with disable_tf32():
            self.operator = (operator or build_operator(settings, self.patches.coil_maps, self.patches)).to(self.device)
            if self.operator.image_shape != self.shape:
                actual = self.operator.image_shape
                raise InputError(f"operator.image_shape is {actual}, but settings.shape is {self.shape}")
            self.noise = build_noise(settings, self.operator, self.device)
        self.has_linear_estimate = sizes.can_fit_linear(self._settings) and not isinstance(
            self.operator, PerImageOperator
        )
        self.tuned_weights: dict[str, float] = {}  # regularization weights, by baseline name
        self.is_streamed = sizes.needs_streaming(self._settings, len(self.patches.pixels))
        self.chunk_size = max(1, min(256, 2**22 // (self.shape.n * sizes.get_coil_count(settings))))  # in patches
        self._loader = _PatchLoader(self.patches, self.noise, self.device, self.chunk_size, self.is_streamed)
        self.memory_limit_bytes = math.inf  # of a job or a container, which the free memory does not show
        self._rows: dict[str, Tensor] = {}  # the patches by split, shared with the copies that have other operators

    def with_operator(self, operator: Operator) -> "Problem":
        """Return the same patches and noise draws under `operator`, with a linear estimate and baselines of its own."""
        other = copy.copy(self)
        for name in ("train", "val", "test", "noise_std", "linear_estimate", "baseline_psnr_db"):
            vars(other).pop(name, None)
        other.operator, other.tuned_weights, other._cache = operator, {}, Cache()
        return other

    def at_rate(self, rate: float) -> "Problem":
        """Return this problem with the built-in operator of another sampling rate."""
        if rate == self._settings.rate:
            return self
        settings = self._settings.model_copy(update={"rate": rate, "rate_mix": None, "views": None})
        with disable_tf32():
            other = self.with_operator(build_operator(settings, patches=self.patches).to(self.device))
            if self.noise.depth_per_unit:  # it depends on the operator's norm
                other.noise = build_noise(settings, other.operator, self.device)
                other._loader = self._loader._replace(noise=other.noise)
        other._settings, other._cache, other._problem_id = settings, self._cache, f"{self._problem_id} at {rate}"
        return other

    @cached_property
    def train(self) -> Pairs:
        return self._build_pairs("train")

    @cached_property
    def val(self) -> Pairs:
        return self._build_pairs("val")

    @cached_property
    def test(self) -> Pairs:
        return self._build_pairs("test")

    def _get_rows(self, split: str) -> Tensor:
        if split not in self._rows:
            self._rows[split] = self._loader.load_split(getattr(self.patches, split))
        return self._rows[split]

    def _build_pairs(self, split: str) -> Pairs:
        measure = partial(self._loader.load_split, getattr(self.patches, split))
        pairs = SplitPairs(self._get_rows(split), measure(self.operator))
        pairs.remeasure = measure
        synchronize(self.device)  # runs on other CUDA streams also read these tensors
        return pairs

    def load_subset(self, split: str, positions: np.ndarray) -> Pairs:
        """Return the pairs at `positions` of a split, without loading the others."""
        indices = getattr(self.patches, split)[positions]
        return Pairs(self._loader.load_rows(indices), self._loader.measure_rows(self.operator, indices))

    def load_fitting_patches(self) -> Tensor:
        """Return the training patches, or about 1 GiB of them if they are streamed."""
        rows = self._get_rows("train")
        return rows[:: -(-len(rows) * self.shape.n // 2**28) if self.is_streamed else 1]

    @cached_property
    def noise_std(self) -> float:
        """The root mean square of the noise on a measurement, which is `sigma` unless the noise has other parts."""
        if self.noise.is_gaussian:
            return self.sigma
        indices = np.sort(self.patches.train)[:: -(-len(self.patches.train) // NOISE_SAMPLE_COUNT)]
        noisy = self.operator.unpack_measurements(self._loader.measure_rows(self.operator, indices))[1]
        return float((noisy - self.measure_without_noise(indices)).square().mean().sqrt())

    def measure_without_noise(self, indices: np.ndarray) -> Tensor:
        """Return Ax for the patches at `indices`, without side info."""
        y = self._loader._replace(noise=Noise()).measure_rows(self.operator, indices)
        return self.operator.unpack_measurements(y)[1]

    def _check_linear_fit_memory(self) -> None:
        free = min(get_free_bytes(self.device), self.memory_limit_bytes)
        if (needed := sizes.estimate_linear_fit_bytes(self._settings)) > free:
            raise InputError(
                f"the linear estimate for {self.shape} patches at rate = {self._settings.rate:.4g} needs "
                f"{needed / 1e9:.1f} GB to fit, and {free / 1e9:.1f} GB are free on {self.device}; "
                "lower size or rate, or request more memory"
            )

    @cached_property
    def linear_estimate(self) -> LinearEstimate:
        key = make_key("linear", self._problem_id, describe_platform(self.device))
        return LinearEstimate(**self._cache.get_or_compute(key, self._fit_linear_estimate)).to(self.device)

    @disable_tf32()
    @torch.no_grad()
    def _fit_linear_estimate(self) -> CacheEntry:
        self._check_linear_fit_memory()
        estimate = fit_linear_estimate(self.operator, self.noise_std, self.load_fitting_patches(), *self.val)
        return dict(estimate.cpu().state_dict())

    @disable_tf32()
    def backproject(self, y: Tensor) -> Tensor:
        operator, y = self.operator.unpack_measurements(y)
        return operator.adjoint(y)

    @disable_tf32()
    def apply_baseline(self, y: Tensor) -> Tensor:
        """Return the linear minimum-MSE estimate, or Aᵀy if the problem has none."""
        return self.linear_estimate(y) if self.has_linear_estimate else self.backproject(y)

    @cached_property
    def baseline_psnr_db(self) -> float:
        chunks = zip(self.test.x.split(self.chunk_size), self.test.y.split(self.chunk_size), strict=True)
        errors = [compute_magnitude_mse(self.apply_baseline(y), x, self.shape) for x, y in chunks]
        return float(convert_mse_to_psnr(torch.cat(errors)).mean())
