"""deepinv's unfolded PGD, as a speed baseline for a training update."""

from torch import nn

from core.config.settings import Settings
from core.measurement.problem import Problem
from core.training.cuda_graphs import Workload
from core.training.eager_baseline import build_adam_update, build_eager_dncnn, get_batch_and_matrix


def build_deepinv_update(settings: Settings, problem: Problem) -> Workload:
    """Use the same residual projectors and learned step sizes in deepinv's loop, which returns only x_T."""
    import deepinv

    x, y, a = get_batch_and_matrix(settings, problem)
    shape = (-1, 1, settings.size, settings.size)
    physics = deepinv.physics.LinearPhysics(lambda x, **_: x.flatten(1) @ a.T, lambda v, **_: (v @ a).view(shape))
    projectors = nn.ModuleList(build_eager_dncnn(settings) for _ in range(settings.steps))
    model = deepinv.optim.PGD(
        data_fidelity=deepinv.optim.L2(),
        prior=[
            deepinv.optim.PnP(lambda image, _, projector=projector: image + projector(image))
            for projector in projectors
        ],
        stepsize=[1.0] * settings.steps,
        max_iter=settings.steps,
        unfold=True,
        trainable_params=["stepsize"],
    )
    modules = nn.ModuleList([projectors, model]).to(x.device)
    return build_adam_update(modules, lambda: nn.functional.mse_loss(model(y, physics).flatten(1), x))
