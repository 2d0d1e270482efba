"""A test set that exceeds the cache is measured while it is scored."""

from types import SimpleNamespace

import numpy as np
import torch

from ablator.worker import measured_images
from core.config.settings import Settings
from core.data.image_sets import ImageSetEntry
from core.measurement.problem import Problem


def test_uncached_images_have_the_same_measurements(image_directory, monkeypatch):
    problem = Problem(Settings(data=str(image_directory), size=8, sigma=0.1))
    pixels = np.random.default_rng(0).random((4, 1, 9, 12), np.float32)
    entries = [ImageSetEntry(str(index), index, index, 0, 1) for index in range(4)]
    image_set = SimpleNamespace(entries=entries, iter_pixels=lambda: iter(pixels))
    expected = [
        image.y for image in measured_images.MeasuredImages(image_set, problem.operator, problem).iterate_from(0)
    ]
    monkeypatch.setattr(measured_images, "MAX_CACHED_VALUES", 200)
    images = measured_images.MeasuredImages(image_set, problem.operator, problem)
    assert (len(expected), len(images._cached)) == (4, 2)
    for start_index in range(4):
        torch.testing.assert_close([image.y for image in images.iterate_from(start_index)], expected[start_index:])
