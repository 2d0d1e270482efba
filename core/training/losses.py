"""The loss: a weighted sum of the distances e₁ … e_T between each iterate and the ground truth."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from core.config.registry import DISTANCES
from core.config.settings import Settings

Distance = Callable[[Tensor, Tensor], Tensor]


def compute_step_weights(settings: Settings) -> Tensor:
    """Return each eᵢ's weight: ω^(T−i) for `intermediate`, 1 at every s-th from the end for `skip`, or only e_T."""
    steps_from_end = torch.arange(settings.steps - 1, -1, -1)
    resolved = settings.resolved()
    if resolved.omega is not None:
        return (resolved.omega ** steps_from_end.double()).float()
    return (steps_from_end % (resolved.skip or resolved.steps) == 0).float()


class PixelDistance(nn.Module):
    """A distance that is invariant to the order of a patch's pixels, so that one call covers all steps."""

    def forward(self, estimate: Tensor, truth: Tensor) -> Tensor:
        return self.reduce_errors((estimate - truth).flatten(1)[None])[0]

    def reduce_errors(self, errors: Tensor) -> Tensor:
        """Reduce `errors` of shape (steps, batch, pixels) to (steps,)."""
        raise NotImplementedError


class MSE(PixelDistance):
    def reduce_errors(self, errors: Tensor) -> Tensor:
        return errors.square().mean(dim=(1, 2))


class L1(PixelDistance):
    def reduce_errors(self, errors: Tensor) -> Tensor:
        return errors.abs().mean(dim=(1, 2))


class LogMSE(PixelDistance):
    """The mean over patches of log(1 + MSE/`floor`), which weights each patch as the mean PSNR does."""

    def __init__(self, floor: float = 1e-4) -> None:
        super().__init__()
        self.floor = floor

    def reduce_errors(self, errors: Tensor) -> Tensor:
        return (errors.square().mean(2) / self.floor).log1p().mean(1)


def compute_step_distances(
    distance: Distance, iterates: Tensor, truth: Tensor, to_images: Callable[[Tensor], Tensor]
) -> Tensor:
    """Return e₁ … e_T for `iterates` (steps, batch, n) and `truth` (batch, n). A plugin `distance` receives images."""
    images = to_images(truth)
    if isinstance(distance, PixelDistance) and type(distance).forward is PixelDistance.forward:
        return distance.reduce_errors((iterates - truth).reshape(len(iterates), len(images), -1))
    return torch.stack([distance(to_images(iterate), images).mean() for iterate in iterates])


def build_distance(settings: Settings, device: torch.device) -> Distance:
    """Instantiate the distance, which may be a plugin class or function, with its parameters frozen."""
    target, arguments = DISTANCES.load(settings.distance), settings.get_arguments("distance")
    distance = target(**arguments) if isinstance(target, type) else partial(target, **arguments)
    return distance.requires_grad_(False).eval().to(device) if isinstance(distance, nn.Module) else distance
