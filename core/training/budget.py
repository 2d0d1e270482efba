"""The cost of a run's network, and the update count that its `flop_budget` buys."""

from core.config.settings import ResolvedSettings
from core.evaluation import training_cost
from core.evaluation.network_cost import build_countable_network, count_network_cost
from core.evaluation.training_cost import NetworkCost
from core.measurement.problem import Problem


def resolve_budget(
    settings: ResolvedSettings, problem: Problem, cost: NetworkCost | None
) -> tuple[ResolvedSettings, NetworkCost]:
    """Return `settings` with the `updates` of its `flop_budget`, and `cost`, which is determined here if it is None."""
    needs_updates = bool(settings.flop_budget and not settings.updates)
    if cost is None and training_cost.needs_counting(settings):
        try:
            network = build_countable_network(settings, problem.operator, problem.device)
            cost = count_network_cost(network, problem.device)
        except Exception:  # without a budget an estimate suffices, and a plugin's own error recurs in training
            if needs_updates:
                raise
    cost = cost or training_cost.estimate_network_cost(settings)
    if needs_updates:
        settings = settings.model_copy(update={"updates": training_cost.count_budget_updates(settings, cost)})
    return settings, cost
