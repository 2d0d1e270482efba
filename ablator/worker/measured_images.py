"""The whole images of a test with their measurements. A small set is cached, because consecutive tasks share it."""

from collections.abc import Iterator
from functools import cache, partial
from itertools import islice
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ablator.schema.records import Spec
from ablator.storage.workspace import Workspace, require_cached_input
from ablator.worker import frozen_inputs
from core.config.keys import DATA_MAPS
from core.config.settings import Settings
from core.data.image_sets import ImageSet, ImageSetEntry
from core.inference.tiled_inference import ReferenceImage, fit_to_image, measure_blocks
from core.measurement.operators import Operator
from core.measurement.problem import Problem

MAX_CACHED_VALUES = 2**28  # of pixels and measurements. The later images are measured again for each task


class MeasuredImage(NamedTuple):
    entry: ImageSetEntry
    reference: ReferenceImage
    y: Tensor
    operator: Operator  # it differs between images only if each is measured whole


class MeasuredImages:
    def __init__(self, image_set: ImageSet, operator: Operator, problem: Problem) -> None:
        self._image_set, self._operator, self._problem = image_set, operator, problem
        self._fit_operator = cache(partial(fit_to_image, operator, device=problem.device))
        self._cached: list[MeasuredImage] = []  # the first images, with `y` on the CPU
        value_count = 0
        for image in self._measure_from(0):
            self._cached.append(image._replace(y=image.y.cpu()))
            if (value_count := value_count + image.y.numel() + image.reference.pixels.size) > MAX_CACHED_VALUES:
                break
        self.first_operator = self._cached[0].operator
        print(f"read and measured {len(self._cached)} images", flush=True)

    def _measure_from(self, start_index: int) -> Iterator[MeasuredImage]:
        pairs = zip(self._image_set.iter_pixels(), self._image_set.entries, strict=True)
        for pixels, entry in islice(pairs, start_index, None) if start_index < len(self._image_set.entries) else ():
            reference, operator = ReferenceImage(pixels, entry.low, entry.peak), self._fit_operator(pixels.shape)
            side_info = self._operator.get_side_info(np.array([entry.source_index]))
            y = measure_blocks(reference, operator, self._problem.noise, self._problem.device, side_info)
            yield MeasuredImage(entry, reference, y, operator)

    def iterate_from(self, start_index: int) -> Iterator[MeasuredImage]:
        for image in self._cached[start_index:]:
            yield image._replace(y=image.y.to(self._problem.device))
        yield from self._measure_from(max(start_index, len(self._cached)))


_last_images: dict[tuple[object, ...], MeasuredImages] = {}


def load_measured_images(workspace: Workspace, spec: Spec, settings: Settings, problem: Problem) -> MeasuredImages:
    if (key := (problem, spec["sources"]["images"])) not in _last_images:
        _last_images.clear()
        image_set = ImageSet(require_cached_input(workspace.get_source_path(spec["sources"]["images"])))
        operator = problem.operator
        if settings.coils == DATA_MAPS:
            operator = frozen_inputs.load_operator(workspace, spec, settings, image_set.coil_maps).to(problem.device)
        _last_images[key] = MeasuredImages(image_set, operator, problem)
    return _last_images[key]
