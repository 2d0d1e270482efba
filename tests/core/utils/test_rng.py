import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from core.utils.interleaving import interleave, release_turn
from core.utils.rng import RngState, use_seed

CPU = torch.device("cpu")


def draw_reference(seed, count):
    generator = torch.Generator().manual_seed(seed)
    return [torch.rand((), generator=generator) for _ in range(count)]


def test_rng_state_and_caller_draw_independent_sequences():
    torch.manual_seed(1)
    rng, inside, outside = RngState(2, CPU), [], []
    for _ in range(3):
        with rng.activate():
            inside.append(torch.rand(()))
        outside.append(torch.rand(()))
    assert (outside, inside) == (draw_reference(1, 3), draw_reference(2, 3))


def test_callers_state_is_restored_after_an_exception():
    expected = torch.get_rng_state()
    with pytest.raises(ValueError), use_seed(2, CPU):
        raise ValueError
    assert torch.equal(torch.get_rng_state(), expected)


def test_interleaved_threads_keep_their_own_rng_state():
    barrier = threading.Barrier(2, timeout=30)

    def draw_interleaved(seed):
        values = []
        with interleave(CPU), use_seed(seed, CPU):
            for _ in range(3):
                values.append(torch.rand(()))
                with release_turn():
                    barrier.wait()
        return values

    process_state = torch.get_rng_state()
    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(draw_interleaved, (1, 2))) == [draw_reference(1, 3), draw_reference(2, 3)]
    assert torch.equal(torch.get_rng_state(), process_state)
