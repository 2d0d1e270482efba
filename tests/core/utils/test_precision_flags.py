"""Plugin code can use torch's older TF32 flags while TF32 is disabled."""

import pytest
import torch

from core.utils.hardware import disable_tf32, preserve_fp32_precision


def read_flags():
    backends = torch.backends
    return backends.cudnn.allow_tf32, backends.cuda.matmul.allow_tf32, torch.get_float32_matmul_precision()


@pytest.mark.parametrize("precision", ["highest", "medium"])
def test_flags_are_readable_and_restored(precision):
    with preserve_fp32_precision():
        torch.set_float32_matmul_precision(precision)
        initial = read_flags()
        with disable_tf32():
            with torch.backends.cudnn.flags(enabled=False):
                assert not torch.backends.cudnn.enabled
            assert read_flags() == (False, False, "highest")
        assert read_flags() == initial == (True, precision != "highest", precision)
