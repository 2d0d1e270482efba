"""Extract a study's patches, and cache them until the image files change."""

import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import IO, Any, NotRequired, TypedDict

from ablator.schema.hashing import compute_digest
from ablator.schema.records import Values
from ablator.storage.atomic_files import get_file_stamp, is_intact, open_atomic, read_json, write_json
from ablator.storage.workspace import Workspace
from core.config.keys import DATA_KEYS, FASTMRI, RANDOM_ELLIPSES, SAMPLE_PHOTOS, drop_legacy_values
from core.config.settings import ResolvedSettings
from core.data import ellipses
from core.data.file_patterns import get_data_root
from core.data.fingerprints import Fingerprints
from core.data.images import ImageInfo, find_files, find_first_array_image
from core.data.patch_extraction import EXTRACTION_VERSION, DatasetSummary, extract_dataset
from core.data.scan_listing import list_scans
from core.data.scans import SCAN_SET_VERSION, ScanSet
from core.data.splits import SPLIT_FRACTIONS
from core.data.units import TrainingRange, measure_training_range
from core.utils.errors import InputError


class PatchSetRecord(TypedDict):
    data_id: str
    counts: list[int]  # of training, validation and test patches
    account: NotRequired[DatasetSummary]  # missing in a dry run on uncached data
    stamp: NotRequired[str | None]  # of the patch file, when it was written
    training_range: NotRequired[TrainingRange]  # a list, once it is read back from JSON
    cache_key: NotRequired[str]  # names the index file and the fingerprints


class PatchCache:
    """In a dry run it extracts and writes nothing."""

    def __init__(self, workspace: Workspace, data_help: str, dry_run: bool) -> None:
        self.workspace, self.data_help, self.dry_run = workspace, data_help, dry_run
        self._records: dict[tuple[object, ...], PatchSetRecord] = {}
        self._max_patch_counts: dict[tuple[object, ...], int] = {}
        self.test_notes: dict[str, list[str]] = {}  # lines for `plan`, by the `data` of each [[test]]
        self.scan_sets: dict[str, ScanSet] = {}  # of raw k-space, by data id or by the digest of a test set
        self._block_counts: dict[tuple[object, ...], int] = {}
        self._find_files, self.hash_listing = cache(find_files), cache(self._hash_listing)
        self.find_first_array = cache(self._find_first_array)

    def resolve_path(self, data: str) -> str | None:
        if data == RANDOM_ELLIPSES:
            return data
        return None if data == SAMPLE_PHOTOS else str(self.workspace.root / data)

    def get_fingerprints_file(self, cache_key: str) -> Path:
        return self.workspace.get_cache_path("patches", f"{cache_key}.fingerprints.npz")

    def _hash_listing(self, data: str | None) -> str:
        """Return a hash that changes whenever one of the files does."""
        stamps = [
            (str(file.path), file.array, *map(get_file_stamp, file.source_paths)) for file in self._find_files(data)
        ]
        return compute_digest(stamps)

    def _find_first_array(self, data: str | None, **reader_values: Any) -> ImageInfo | None:
        with suppress(InputError):  # extraction reports it
            return find_first_array_image([replace(file, **reader_values) for file in self._find_files(data)])
        return None

    def share_test_sets(self, cells: Iterable[Values]) -> None:
        """Give `cells` that differ only in `patches` the validation and test patches of the largest.

        Cells that differ only in `blocks` get the same patches, from crops of the least common multiple of `blocks`.
        """
        for settings in cells:
            key = _get_group_key(settings)
            self._block_counts[key] = math.lcm(self._block_counts.get(key, 1), settings.get("blocks", 1))
            if settings["split"] != "patch" and settings["patches"]:  # the paper's split must not change
                self._max_patch_counts[key] = max(self._max_patch_counts.get(key, 0), settings["patches"])

    def _get_max_patch_count(self, settings: Values) -> int:
        return self._max_patch_counts.get(_get_group_key(settings)) or settings["patches"]

    def get_record(self, settings: Values) -> PatchSetRecord:
        if (key := tuple(settings[key] for key in DATA_KEYS)) not in self._records:
            values = drop_legacy_values({key: settings[key] for key in DATA_KEYS})
            values |= drop_legacy_values({"blocks": self._block_counts.get(_get_group_key(settings), 1)})
            if settings["protocol"] == FASTMRI:
                self._records[key] = self._load_or_list_scans(values)
            else:
                self._records[key] = self._load_or_extract(values, self._get_max_patch_count(settings))
        return self._records[key]

    def get_largest_record(self, settings: Values) -> PatchSetRecord:
        """Return the record of the largest patch set that contains the one of `settings`."""
        if not settings["patches"]:  # measured scans are all used
            return self.get_record(settings)
        return self.get_record(settings | {"patches": max(self._get_max_patch_count(settings), settings["patches"])})

    def _load_or_list_scans(self, values: Values) -> PatchSetRecord:
        """Return the record of raw k-space. Its patch file is a manifest, which names the user's files."""
        name, root, data = values["data"], self.workspace.root, self.resolve_path(values["data"])
        if self.dry_run and not get_data_root(data or "").exists():
            return PatchSetRecord(data_id=compute_digest(values), counts=[1, 1, 1])
        try:
            cache_key = compute_digest([self.hash_listing(data), values, SCAN_SET_VERSION])
            index_file = self.workspace.get_cache_path("patches", f"{cache_key}.json")
            record: PatchSetRecord | None = read_json(index_file)
            path = self.workspace.get_patches_file(record["data_id"] if record else "")
            if record and record["stamp"] == get_file_stamp(path) and is_intact(self.get_fingerprints_file(cache_key)):
                self.scan_sets[record["data_id"]] = ScanSet.load(path, root)
                return record
            scan_set, summary, fingerprints = list_scans(ResolvedSettings.from_values(values | {"data": data}))
        except InputError as error:
            raise InputError(f"data = {name}: {error}") from None
        record = PatchSetRecord(data_id=scan_set.compute_digest(), counts=scan_set.count_samples(), account=summary)
        self.scan_sets[record["data_id"]] = scan_set
        if not self.dry_run:
            record["cache_key"] = cache_key
            self._write_files(record, index_file, fingerprints, lambda file: scan_set.save(file, root))
        return record

    def _write_files(
        self, record: PatchSetRecord, index_file: Path, fingerprints: Fingerprints, save: Callable[[IO[bytes]], None]
    ) -> None:
        """Write the fingerprints, the patch file with `save`, and then `record` with that file's stamp."""
        index_file.parent.mkdir(parents=True, exist_ok=True)
        with open_atomic(self.get_fingerprints_file(record["cache_key"])) as file:
            fingerprints.save(file)
        with open_atomic(path := self.workspace.get_patches_file(record["data_id"])) as file:
            save(file)
        record["stamp"] = get_file_stamp(path)
        write_json(index_file, record)

    def _load_or_extract(self, values: Values, max_count: int) -> PatchSetRecord:
        name = values["data"]
        data, patches_per_sample = self.resolve_path(name), values.get("blocks", 1) ** 2
        counts = [max(1, round(fraction * values["patches"])) for fraction in SPLIT_FRACTIONS]
        is_generated = name == RANDOM_ELLIPSES
        counts = ellipses.count_phantoms(values["patches"]) if is_generated else counts
        estimate = PatchSetRecord(data_id=compute_digest(values), counts=counts)
        try:
            listing_hash = name if is_generated else self.hash_listing(data)
        except InputError as error:
            if self.dry_run:
                return estimate
            raise InputError(f"data: {error}\n{self.data_help}".strip()) from None
        is_subset = max_count > values["patches"]
        cache_key = compute_digest(
            [listing_hash, values | {"of": max_count} if is_subset else values, EXTRACTION_VERSION]
        )
        index_file = self.workspace.get_cache_path("patches", f"{cache_key}.json")
        record: PatchSetRecord | None = read_json(index_file)
        if record and is_intact(self.get_fingerprints_file(cache_key)):
            path = self.workspace.get_patches_file(record["data_id"])
            if get_file_stamp(path) == record.get("stamp", "") or is_intact(path):
                return record
        if self.dry_run:
            return estimate
        try:
            settings = ResolvedSettings.from_values({"phase": "none", **values, "data": data, "patches": max_count})
            build_dataset = ellipses.generate_dataset if is_generated else extract_dataset
            patches, summary, fingerprints = build_dataset(settings, next(filter(Path.exists, index_file.parents)))
        except InputError as error:
            raise InputError(f"data = {name}: {error}") from None
        training_range = measure_training_range(patches, settings)
        if is_subset:
            patches = patches.subsample_training_set(values["patches"] // patches_per_sample)
        counts = [patches_per_sample * len(indices) for indices in (patches.train, patches.val, patches.test)]
        record = PatchSetRecord(data_id=patches.compute_digest(), counts=counts, account=summary)
        record |= {"training_range": training_range, "cache_key": cache_key}
        self._write_files(record, index_file, fingerprints, patches.save)
        return record


def _get_group_key(settings: Values) -> tuple[object, ...]:
    return tuple(settings[key] for key in DATA_KEYS if key != "patches")
