"""The keyword arguments that a projector takes after the image: `step`, and the context that an algorithm passes."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from torch import nn

from core.models.adapters import STEP_PARAMETER, DenoiserAdapter, PerChannelAdapter, list_extra_parameters
from core.utils.errors import InputError

Context = dict[str, Any]


class ContextError(InputError):
    """The algorithm's keyword arguments do not match the projector's `forward`."""


@dataclass(frozen=True)
class ProjectorSignature:
    class_name: str
    accepted: frozenset[str]
    required: frozenset[str]
    accepts_kwargs: bool
    takes_context: bool  # whether it names any parameter besides the image and a denoiser's noise level

    @classmethod
    def inspect(cls, projector: nn.Module) -> "ProjectorSignature":
        """Read the signature of the user's module inside any adapters."""
        supplied = set()
        projector = projector.grey if isinstance(projector, PerChannelAdapter) else projector
        if isinstance(projector, DenoiserAdapter):
            projector, supplied = projector.denoiser, {projector.sigma_parameter}
        parameters = list_extra_parameters(projector)
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        return cls(
            class_name=type(projector).__name__,
            accepted=frozenset(p.name for p in named),
            required=frozenset(p.name for p in named if p.default is p.empty) - supplied,
            accepts_kwargs=any(p.kind == p.VAR_KEYWORD for p in parameters),
            takes_context=any(p.name not in supplied for p in named),
        )

    @property
    def takes_step(self) -> bool:
        return STEP_PARAMETER in self.accepted

    @property
    def requires_context(self) -> bool:
        """Whether it cannot be called without an algorithm, as pre-training does."""
        return bool(self.required - {STEP_PARAMETER})

    def check_keywords(self, names: Collection[str], algorithm_name: str) -> None:
        if unknown := [name for name in names if name not in self.accepted and not self.accepts_kwargs]:
            raise ContextError(
                f'{algorithm_name} passes "{unknown[0]}" to its projector, '
                f"and {self.class_name}.forward has no such parameter"
            )
        if missing := sorted(self.required.difference(names)):
            raise ContextError(
                f'{self.class_name}.forward requires "{missing[0]}", which {algorithm_name} does not pass. Give it a '
                'default, or name it "step" for the step index or "sigma" for a learned noise level'
            )
