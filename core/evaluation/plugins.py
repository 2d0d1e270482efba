"""Metrics and baselines that a user gives as "module:function"."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from core.config.registry import METRICS
from core.measurement.operators import Operator
from core.utils.errors import InputError
from core.utils.instantiation import has_parameter
from core.utils.psnr import to_magnitude
from core.utils.rng import use_seed
from core.utils.shape import Shape

_CPU = torch.device("cpu")


def _load_callable(name: str) -> Callable[..., Any]:
    """Import a function or a callable object. A class is instantiated without arguments."""
    target = METRICS.load(name)
    function = target() if isinstance(target, type) else target
    return function.eval() if isinstance(function, nn.Module) else function


class PluginMetric:
    """Calls `function(estimate, truth)` on CPU tensors of shape (batch, channels, height, width)."""

    def __init__(self, name: str) -> None:
        self.name = name
        with use_seed(0, _CPU):
            self.function = _load_callable(name)

    def __call__(self, estimate: Tensor, truth: Tensor, shape: Shape) -> Tensor:
        """Return one value for each flattened image (batch, n). Complex images are scored on their magnitude."""
        images = [
            to_magnitude(rows, shape).unflatten(1, (-1, *shape[1:])).to(_CPU, copy=True) for rows in (estimate, truth)
        ]
        with torch.no_grad(), use_seed(0, _CPU):
            values = self.function(*images)
        if values is None or (values := torch.as_tensor(values)).numel() != len(truth):
            actual = "None" if values is None else f"shape {tuple(values.shape)}"
            raise InputError(
                f'metric "{self.name}" must return one value for each image, and returned {actual} '
                f"for inputs of shape {tuple(images[0].shape)}"
            )
        return values.detach().flatten().to(_CPU, torch.float64)

    def infer_lower_is_better(self, shape: Shape) -> bool | None:
        """Return the direction that the function declares, or else the one that both noise and blur reveal."""
        generator = torch.Generator().manual_seed(0)
        coarse = torch.rand(3, shape.channels, *(-(-size // 2) for size in shape[1:]), generator=generator)
        truth = 0.1 + 0.8 * functional.interpolate(coarse, shape[1:], mode="bilinear")
        noise = 0.1 * torch.randn(truth.shape, generator=generator)
        blur = (
            functional.avg_pool2d(truth, 5, 1, 2, count_include_pad=False) - truth
            if min(shape[1:]) > 4
            else truth.mean() - truth
        )

        def score_error(error: Tensor) -> Tensor:
            return self((truth + error).clamp(0, 1).flatten(1), truth.flatten(1), shape)

        # Computed first in any case, since the calls validate the function.
        changes = torch.cat([score_error(error) - score_error(0.1 * error) for error in (noise, blur)])
        if isinstance(is_higher_better := getattr(self.function, "higher_is_better", None), bool):
            return not is_higher_better
        return True if (changes > 0).all() else False if (changes < 0).all() else None


class PluginBaseline:
    """Calls `function(y, operator)`, and passes `sigma` and a regularization `weight` if it has those parameters."""

    def __init__(self, name: str) -> None:
        self.name = name
        with use_seed(0, _CPU):
            self.function = _load_callable(name)
        signed = self.function.forward if isinstance(self.function, nn.Module) else self.function
        self.takes_sigma, self.takes_weight = (has_parameter(signed, key) for key in ("sigma", "weight"))

    def __call__(self, operator: Operator, sigma: float, weight: float | None, y: Tensor) -> Tensor:
        """Return the estimates (batch, n) for the measurements `y`, which may carry side info."""
        operator, y = operator.unpack_measurements(y)
        keywords = ({"sigma": sigma} if self.takes_sigma else {}) | ({"weight": weight} if self.takes_weight else {})
        function = self.function.to(y.device) if isinstance(self.function, nn.Module) else self.function
        estimate, shape = function(y.clone(), operator, **keywords), operator.image_shape
        actual = None if estimate is None else tuple((estimate := torch.as_tensor(estimate)).shape)
        if actual not in ((len(y), shape.n), (len(y), *shape)) or estimate.is_complex():
            raise InputError(
                f'baseline "{self.name}" must return real estimates of shape {(len(y), shape.n)} or '
                f"{(len(y), *shape)}, and returned {actual and f'{estimate.dtype} of shape {actual}'}"
            )
        return estimate.detach().flatten(1).to(y)
