"""The U-Net's channel counts, which both the model and the torch-free cost estimates need."""

from core.utils.errors import InputError


def compute_unet_widths(channels: int, depth: int, growth: float) -> list[int]:
    """Return the channel count at each resolution, finest first."""
    if not (depth in range(9) and 1 <= growth <= 4):
        raise InputError(f"unet takes a whole depth from 0 to 8 and a growth from 1 to 4, not {depth} and {growth:g}")
    return [round(channels * growth**level) for level in range(depth + 1)]
