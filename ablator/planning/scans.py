"""Plan runs and tests on raw k-space: select the protocol, and check the scans against the masks and each other."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from ablator.planning.patch_cache import PatchCache
from ablator.schema.records import Spec, Values
from core.config.keys import DATA_MAPS, FASTMRI, KEYS
from core.config.scan_rules import DEFAULT_ACCELERATION, USE_SIMULATION, compute_default_center_fraction
from core.config.settings import ResolvedSettings
from core.data.file_patterns import get_data_root
from core.data.image_sets import ImageSetManifest
from core.data.images import select_reader_values
from core.data.scan_listing import read_target_size
from core.data.scan_masks import MaskSource
from core.data.scans import Scan, ScanSet
from core.data.splits import TEST
from core.utils.errors import InputError

_SIMULATION_VALUES = {"phase": (None, "measured"), "coils": (None, DATA_MAPS), "colour": (None, False)}


def infer_sampling(chosen: Values) -> Values:
    """Return the default acceleration of a drawn mask. `rate` and `acceleration` must agree if both are chosen."""
    rate, acceleration, mask = (chosen.get(key) for key in ("rate", "acceleration", "mask"))
    if rate and acceleration and abs(rate * acceleration - 1) > 1e-6:
        raise InputError(f"rate = {rate} contradicts acceleration = {acceleration}; give one of them")
    is_drawn = mask or chosen.get("center_fraction") or chosen.get("protocol") == FASTMRI
    is_default = is_drawn and not (rate or acceleration or KEYS["mask"].is_path(mask))
    return {"acceleration": DEFAULT_ACCELERATION} if is_default else {}


def list_stale_sampling_keys(problem: Values, changes: Values) -> list[str]:
    """Return the keys of a run's drawn mask whose values no longer apply under a test's `changes`."""
    if not (acceleration := problem["acceleration"]):
        return []
    if "matrix" in changes or KEYS["mask"].is_path(changes.get("mask")):
        return ["acceleration", "center_fraction"]
    if not changes.keys() & {"rate", "acceleration"}:
        return []
    is_default = problem["center_fraction"] == compute_default_center_fraction(acceleration)
    return ["acceleration", *["center_fraction"] * is_default]


class ScanPlanner:
    def __init__(self, patch_cache: PatchCache) -> None:
        self._patch_cache, self._workspace = patch_cache, patch_cache.workspace
        self._read_target_size, self._check_masks = cache(read_target_size), cache(self._check_masks_apply)

    def infer_settings(self, chosen: Values) -> Values:
        """Return the protocol and the target size, if `chosen` applies `fourier` to k-space and simulates nothing."""
        is_simulated = any(chosen.get(key) not in values for key, values in _SIMULATION_VALUES.items())
        is_default = chosen.get("matrix") == "fourier" and not is_simulated
        if chosen.get("protocol", FASTMRI if is_default else None) != FASTMRI:
            return {}
        image = self._patch_cache.find_first_array(chosen.get("data"), **select_reader_values(chosen))
        size = image and image.is_complex and self._read_target_size(image.file)
        if not (image and size):
            is_missing = chosen.get("data") and not get_data_root(chosen["data"]).exists()
            if "protocol" in chosen and not (is_missing or (chosen.get("data") and not image)):
                raise InputError(f'protocol = "{FASTMRI}" needs raw k-space as `data`')
            return {}
        for key, length in zip(("size", "width"), size, strict=True):
            if chosen.get(key) not in (None, length):
                raise InputError(
                    f"{key} = {chosen[key]}, but {image.file.path.name} has images of {size[0]}×{size[1]}, and "
                    f"measured k-space is not resized. Omit {key}; or {USE_SIMULATION}"
                )
        if chosen.get("crop", "whole") != "whole":
            raise InputError(f'measured k-space needs crop = "whole", not "{chosen["crop"]}"; or {USE_SIMULATION}')
        return {"protocol": FASTMRI, "size": size[0], "width": size[1]}

    def describe_scans(self, spec: Spec, images: ImageSetManifest | None) -> Any:
        """Check the masks of `spec` against its volumes, and return the fields of `spec` that describe their size."""
        if "account" not in self._patch_cache.get_record(spec["settings"]):  # a dry run without the data
            return {}
        mask_values = tuple(spec["settings"][key] for key in ("mask", "centred", "acceleration", "center_fraction"))
        return self._check_masks(spec["data_id"], images and images.digest, mask_values)

    def _check_masks_apply(self, data_id: str, test_id: str | None, mask_values: tuple[object, ...]) -> Values:
        scans = self._patch_cache.scan_sets[data_id].scans
        tested = self._patch_cache.scan_sets.get(test_id or data_id, ScanSet([])).select_split(TEST)
        values = dict(zip(("mask", "centred", "acceleration", "center_fraction"), mask_values, strict=True))
        if KEYS["mask"].is_path(mask := values["mask"]):
            values["mask"] = str(self._workspace.root / str(mask))
        masks = MaskSource(ResolvedSettings.from_values(values))
        scans = list({(*scan.encoded_size, scan.coil_count): scan for scan in (*scans, *tested)}.values())
        for scan in scans:
            masks.check_volume(scan.name, scan.encoded_size, scan.coil_count)
        has_columns = all(len(mask.is_sampled) == 1 for mask in masks.pool)
        sizes = [
            (s.coil_count, (s.target_size if has_columns else s.encoded_size)[0], s.encoded_size[1]) for s in scans
        ]
        return {
            "maps_shape": [1, *map(max, zip(*sizes, strict=True))],
            "test_slice_count": sum(scan.slice_count for scan in tested),
        }


def check_no_shared_patient(tested: Sequence[Scan], training: Sequence[Scan]) -> None:
    """Reject a test volume whose patient or content is in the training or the validation split."""
    seen = {key: scan for scan in training if scan.split != TEST for key in (scan.patient, scan.digest) if key}
    for scan in tested:
        if other := seen.get(scan.digest) or seen.get(scan.patient or ""):
            raise InputError(
                f"{scan.path} shows the same patient as {other.path}, which is in the training data; remove one of them"
            )
