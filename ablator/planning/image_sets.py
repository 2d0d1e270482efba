"""Freeze the whole images of a [[test]], check them for leakage, and cache both until the image files change."""

import tempfile
from pathlib import Path

from ablator.planning.patch_cache import PatchCache
from ablator.planning.scans import check_no_shared_patient
from ablator.schema.hashing import compute_digest
from ablator.schema.records import Values
from ablator.storage.atomic_files import is_intact, open_atomic, read_json, write_json
from core.config.keys import FASTMRI
from core.config.settings import Settings
from core.data.file_patterns import get_data_root
from core.data.fingerprints import Fingerprints, find_leaked_images
from core.data.image_sets import ImageSetManifest, write_image_set
from core.data.images import READER_KEYS, find_files, select_reader_values
from core.data.named_splits import label_files
from core.data.patch_extraction import EXTRACTION_VERSION
from core.data.scan_listing import list_test_scans
from core.data.scans import SCAN_SET_VERSION, ScanSet
from core.data.splits import TEST
from core.data.units import TrainingRange
from core.utils.errors import InputError
from core.utils.text import escape_undecodable

_TRAINING_KEYS = ("crop", "colour", "phase")
_TEST_KEYS = (*READER_KEYS, "low", "peak")
_DISTINCT_SUBJECTS = ".*"  # as `subject`, it declares that similar images are different subjects
MAX_LISTED_COPIES = 10


class ImageSetCache:
    def __init__(self, patch_cache: PatchCache) -> None:
        self.patch_cache, self.workspace = patch_cache, patch_cache.workspace
        self._manifests: dict[tuple[str | None, ...], ImageSetManifest] = {}
        self._unsaved_fingerprints: dict[str, Fingerprints] = {}  # of a dry run, by cache key

    def freeze_test_images(self, test: Values, settings: Values) -> ImageSetManifest:
        """Freeze the images of `test`, prepared and normalized for a run with `settings`."""
        if self.patch_cache.dry_run and not get_data_root(test["data"]).exists():
            return ImageSetManifest(compute_digest(test["data"]), "", [], 0, [], 0)
        listing_hash = self.patch_cache.hash_listing(data := test["data"])
        record = self.patch_cache.get_record(settings)
        if settings["protocol"] == FASTMRI:
            return self._freeze_test_scans(test, settings, listing_hash)
        training_range = TrainingRange(*record["training_range"]) if "training_range" in record else None
        keys = (*_TRAINING_KEYS, "size", "width") if settings["crop"] == "whole" else _TRAINING_KEYS
        reader_settings = {key: settings[key] for key in keys} | {key: test.get(key) for key in _TEST_KEYS}
        cache_key = compute_digest([listing_hash, reader_settings, training_range, EXTRACTION_VERSION])
        if (key := (cache_key, settings["data"], record.get("cache_key"))) not in self._manifests:
            self._check_no_shared_file(data, settings)
            manifest = self._freeze_images(Settings(data=data, **reader_settings), training_range, cache_key)
            if "cache_key" in record:
                self._check_no_copy(data, settings, cache_key, record["cache_key"])
            self._manifests[key] = manifest
            self.patch_cache.test_notes.setdefault(data, []).extend(manifest.notes)
        return self._manifests[key]

    def _freeze_test_scans(self, test: Values, settings: Values, listing_hash: str) -> ImageSetManifest:
        """Write the manifest of the raw k-space of `test`, whose volumes are the test's images."""
        if test.keys() & {"low", "peak"}:
            raise InputError("low and peak do not apply to measured scans: each volume is scored by its own maximum")
        data, record, reader_values = test["data"], self.patch_cache.get_record(settings), select_reader_values(test)
        cache_key = compute_digest([listing_hash, reader_values, SCAN_SET_VERSION])
        if (key := (cache_key, settings["data"], record["data_id"])) in self._manifests:
            return self._manifests[key]
        self._check_no_shared_file(data, settings)
        scan_set, self._unsaved_fingerprints[cache_key], notes = list_test_scans(Settings(data=data, **reader_values))
        scans, digest = scan_set.scans, scan_set.compute_digest()
        check_no_shared_patient(scans, self.patch_cache.scan_sets.get(record["data_id"], ScanSet([])).scans)
        if "cache_key" in record:
            self._check_no_copy(data, settings, cache_key, record["cache_key"])
        if not self.patch_cache.dry_run:
            (path := self.workspace.get_source_path(f"{digest}.npz")).parent.mkdir(parents=True, exist_ok=True)
            with open_atomic(path) as file:
                scan_set.save(file, self.workspace.root)
        self.patch_cache.scan_sets[digest] = scan_set
        self.patch_cache.test_notes.setdefault(data, []).extend(["each is a volume of measured k-space", *notes])
        names, sizes = [escape_undecodable(scan.name) for scan in scans], [tuple(scan.target_size) for scan in scans]
        self._manifests[key] = ImageSetManifest(digest, digest, names, len(scans), sizes, coils=0)
        return self._manifests[key]

    def _check_no_shared_file(self, data: str, settings: Values) -> None:
        """Reject test files that are in the training data, except in a directory that names the test split."""
        try:
            files = find_files(self.patch_cache.resolve_path(settings["data"]))
        except InputError:  # in a dry run
            return
        if settings["split"] == "photo" and (labels := label_files(files)):
            files = [file for file, label in zip(files, labels, strict=True) if label != TEST]
        training_files = {(file.path.resolve(), file.array) for file in files}
        for file in find_files(data):
            if (file.path.resolve(), file.array) in training_files:
                raise InputError(
                    f"{file.path} is also in the training data, {settings['data']}; "
                    "move it out of there, or narrow the grid's `data` to the training images"
                )

    def _check_no_copy(self, data: str, settings: Values, test_key: str, training_key: str) -> None:
        """Reject test images that are copies of training images. A marker file records a check that passed."""
        if (marker := self.workspace.get_cache_path("patches", f"{test_key}.{training_key}.checked")).exists():
            return
        test, training = (
            self._unsaved_fingerprints.get(key) or Fingerprints.load(self.patch_cache.get_fingerprints_file(key))
            for key in (test_key, training_key)
        )
        if leaked := find_leaked_images(test, training, is_exact=settings["subject"] == _DISTINCT_SUBJECTS):
            pairs = [f"  {name} is a copy of {original}" for name, original in leaked.items()][:MAX_LISTED_COPIES]
            raise InputError(
                f"{len(leaked):,} of {len(test.names):,} images in {data} are also in the training data, "
                f"{settings['data']}; remove them from one of the two:\n" + "\n".join(pairs)
            )
        if not self.patch_cache.dry_run:
            marker.touch()

    def _freeze_images(self, settings: Settings, training: TrainingRange | None, cache_key: str) -> ImageSetManifest:
        index_file = self.workspace.get_cache_path("patches", f"{cache_key}.json")
        fingerprints_file = self.patch_cache.get_fingerprints_file(cache_key)
        cached = read_json(index_file) if is_intact(fingerprints_file) else None
        if cached and is_intact(self.workspace.get_source_path(f"{cached['digest']}.npz")):
            return ImageSetManifest(**cached)
        if self.patch_cache.dry_run:
            manifest, self._unsaved_fingerprints[cache_key] = write_image_set(None, settings, training)
            return manifest
        for directory in (index_file.parent, sources := self.workspace.get_source_path("")):
            directory.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", dir=sources) as temporary:  # the name is a hash of the content
            with open_atomic(path := Path(temporary, "set")) as file:
                manifest, fingerprints = write_image_set(file, settings, training, sources)
            path.replace(sources / f"{manifest.digest}.npz")
        with open_atomic(fingerprints_file) as file:
            fingerprints.save(file)
        write_json(index_file, manifest._asdict())
        return manifest
