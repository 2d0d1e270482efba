from typing import NamedTuple


class KernelConfig(NamedTuple):
    """The launch parameters of the Triton kernels. A tiling is an index into its list in `dncnn`."""

    convolution_tiling: int = 0
    gradient_tiling: int = 0
    overlaps_gradients: bool = False  # whether the weight gradients run on a second stream
