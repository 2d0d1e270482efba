"""Build the measurement operator that a run's settings describe."""

import numpy as np

from core.config.keys import DATA_MAPS, DRAWN_MASKS
from core.config.registry import OPERATORS, is_matrix_file, is_plugin
from core.config.settings import Settings
from core.data.coils import ImageCoilMaps, read_coil_maps, simulate_coil_maps
from core.data.masks import read_masks
from core.data.matrices import build_fourier_mask, convert_to_row_major, read_matrix
from core.data.patches import Patches
from core.data.scan_masks import draw_simulated_masks
from core.measurement.operators import Normalized, Operator, build_matrix_operator
from core.measurement.operators.channels import adapt_to_channels
from core.measurement.operators.mri import PerImageOperator, build_multicoil_operator
from core.measurement.operators.plugin import PluginOperator
from core.measurement.operators.plugin_checks import validate_operator
from core.measurement.scan_slices import build_nominal_operator
from core.utils.errors import InputError
from core.utils.shape import COMPLEX, GRAY, Shape


def build_operator(
    settings: Settings, data_maps: ImageCoilMaps | None = None, patches: Patches | None = None
) -> Operator:
    """Build the operator. coils = "data" needs the dataset's maps `data_maps`, and matrix = "pca" its `patches`."""
    settings = settings.resolved()
    name, shape = settings.matrix, settings.shape
    if settings.has_scans:
        return build_nominal_operator(settings)
    if settings.mask in DRAWN_MASKS:
        return _build_mri_operator(settings, draw_simulated_masks(settings), data_maps)
    if is_matrix_file(name):
        matrix = read_matrix(name, settings.width)
        matrix = convert_to_row_major(matrix, settings.width) if settings.pixel_order == "column" else matrix
        return build_matrix_operator(matrix, shape)
    if is_plugin(name):
        validate_operator(plugin := PluginOperator(name, shape, settings.rate, **settings.get_arguments("matrix")))
        return Normalized(adapt_to_channels(plugin, shape.channels))
    masks = read_masks(settings.mask, name, settings.centred, settings.size) if settings.mask else None
    has_mask_per_image = masks is not None and len(masks) > 1
    if name == "fourier" and (settings.coils != 1 or shape.channels == COMPLEX or has_mask_per_image):
        masks = build_fourier_mask(shape, settings.rate)[None] if masks is None else masks
        return _build_mri_operator(settings, masks, data_maps)
    operator_class = OPERATORS.load(name)
    if name == "pca":
        if patches is None:
            raise InputError('matrix = "pca" is computed from the training patches; use Problem(settings).operator')
        return operator_class(shape, settings.rate, patches.split_blocks(shape, 1))
    if masks is None:
        plane = operator_class(shape.plane, settings.rate, **settings.get_arguments("matrix"))
        return adapt_to_channels(plane, shape.channels)
    return adapt_to_channels(operator_class(Shape(GRAY, *masks[0].shape), masks.mean(), masks[0]), shape.channels)


def _build_mri_operator(settings: Settings, masks: np.ndarray, data_maps: ImageCoilMaps | None) -> Operator:
    shape, maps = settings.shape, None
    if settings.coils == DATA_MAPS:
        if data_maps is None:
            raise InputError(f'coils = "{DATA_MAPS}" needs multi-coil k-space, crop = "whole" and phase = "measured"')
        return PerImageOperator(shape, masks, *data_maps)
    if isinstance(settings.coils, str):
        maps = read_coil_maps(settings.coils)
    elif settings.coils and settings.coils > 1:
        maps = simulate_coil_maps(settings.coils, *shape[1:])[None]
    if len(masks) > 1 or (maps is not None and len(maps) > 1):
        return PerImageOperator(shape, masks, maps)
    return build_multicoil_operator(shape, masks[0], None if maps is None else maps[0])
