"""`Settings` keeps the values that were given; only `resolved()` fills in defaults and resets unused keys."""

from core.config.settings import Settings
from core.training.losses import compute_step_weights


def replace_values(settings, **values):
    return Settings(**settings.model_dump() | values)


def test_unused_value_is_kept_until_settings_are_resolved():
    settings = Settings(loss="last", omega=0.5, steps=3)
    assert compute_step_weights(settings).tolist() == [0, 0, 1]
    assert compute_step_weights(replace_values(settings, loss="intermediate")).tolist() == [0.25, 0.5, 1]
    assert compute_step_weights(replace_values(settings.resolved(), loss="intermediate")).tolist() == [1, 1, 1]


def test_dependent_defaults_follow_a_changed_key():
    assert replace_values(Settings(), recipe="paper").resolved().lr == 1e-4
    assert Settings(algorithm="admm").model_copy(update={"algorithm": "pgd"}).resolved().backprojection == "adjoint"
