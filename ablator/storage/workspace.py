"""The layout of a workspace: the database file, and the jobs/ directory next to it."""

import os
import re
import secrets
from collections.abc import Callable, Iterator
from pathlib import Path
from urllib.parse import quote

from ablator.schema import formats
from ablator.schema.hashing import compute_digest
from ablator.schema.records import Result, Spec, Timing
from ablator.schema.studies import StudyDefinition, list_timed_run_ids
from ablator.storage.atomic_files import is_intact, read_json, write_json
from ablator.storage.directories import RunDirectory, SubmissionDirectory
from ablator.storage.lease import Lease
from core.utils.errors import InputError

MAX_STUDY_STEM_LENGTH = 240  # file systems limit a name, with its suffix, to 255 bytes


def require_cached_input(path: Path) -> Path:
    """Return `path`, or raise InputError if the cached input is missing or damaged."""
    if not path.exists():
        raise InputError(f"{path} is missing; `ablator plan` makes it again")
    if path.is_file() and not is_intact(path, verify_checksums=False):
        raise InputError(f"{path} is damaged; `ablator plan` makes it again")
    return path


class Workspace:
    def __init__(self, db: Path) -> None:
        self.db, self.root = db, db.parent
        self.jobs = self.root / "jobs"
        self.studies = self.jobs / "_studies"
        self.submissions = self.jobs / "_batches"
        # Probe results, compiled kernels, linear fits and pre-trained denoisers. Workers recompute what is missing.
        self.setup_cache = self.jobs / "_cache" / "setup"

    @classmethod
    def locate(cls, db: str | os.PathLike[str] | None = None) -> "Workspace":
        path = Path(db or os.environ.get("ABLATOR_DB") or "results.db").expanduser().resolve()
        if path.is_dir():
            raise InputError(f"--db {path} is a directory; name the database file, such as {path / 'results.db'}")
        return cls(path)

    @classmethod
    def locate_from_job(cls) -> tuple["Workspace", SubmissionDirectory]:
        """Locate by the working directory, a SLURM job's submission directory. Jobs never use the database name."""
        return cls(Path.cwd().parents[2] / "results.db"), SubmissionDirectory(Path.cwd())

    def get_cache_path(self, kind: str, name: str) -> Path:
        return self.jobs / "_cache" / kind / name

    def get_patches_file(self, data_id: str) -> Path:
        return self.get_cache_path("patches", f"{data_id}.npz")

    def get_source_path(self, name: str) -> Path:
        """Return the frozen copy of a user's matrix, mask, operator or plugin modules, by its name in a spec."""
        return self.get_cache_path("sources", name)

    def list_input_paths(self, specs: list[Spec]) -> list[Path]:
        """Return the cached patches, array files and plugin directories that the tasks read."""
        patches = [self.get_patches_file(data_id) for data_id in {spec["data_id"] for spec in specs}]
        files = {name for spec in specs for name in spec["sources"].values() if "." in name}
        plugin_directories = {path for spec in specs for path in self.list_plugin_directories(spec)}
        return [*patches, *map(self.get_source_path, files), *plugin_directories]

    def list_plugin_directories(self, spec: Spec) -> list[Path]:
        """Return the spec's frozen plugin directory, or in formats 1 and 2 one directory per plugin class."""
        names = [spec["classes"]] if "classes" in spec else spec["sources"].values()
        return [self.get_source_path(name) for name in names if "." not in name]

    def get_code_directory(self, revision: str) -> Path:
        return self.get_cache_path("code", revision)

    def get_run(self, run_id: str) -> RunDirectory:
        return RunDirectory(self.jobs / run_id)

    def get_submission(self, name: str) -> SubmissionDirectory:
        return SubmissionDirectory(self.submissions / name)

    def scan_task_ids(self) -> set[str]:
        return {entry.name for entry in os.scandir(self.jobs) if re.fullmatch("[0-9a-f]{16}", entry.name)}

    def get_study_file(self, name: str) -> Path:
        if len(stem := quote(name, safe="")) > MAX_STUDY_STEM_LENGTH:
            stem = f"{stem[:96]}+{compute_digest(name)}"  # `quote` escapes "+", so no shorter name has this stem
        return self.studies / f"{stem}.json"

    def get_contact_sheet_file(self, name: str) -> Path:
        return self.get_study_file(name).with_suffix(".png")

    def get_continuation_file(self, name: str) -> Path:
        """Return the file whose presence makes the study's later rounds go to SLURM."""
        return self.get_study_file(name).with_suffix(".submitted")

    def list_continuation_files(self) -> list[Path]:
        return list(self.studies.glob("*.submitted"))

    def write_study(self, study: StudyDefinition, specs: list[Spec]) -> None:
        self.studies.mkdir(exist_ok=True)
        content = {"study": formats.serialize_study(study), "specs": list(map(formats.serialize_spec, specs))}
        write_json(self.get_study_file(study["name"]), content)

    def read_study(self, path: Path) -> tuple[StudyDefinition, list[Spec]] | None:
        if not (content := read_json(path)):
            return None
        return formats.deserialize_study(content["study"], path), list(map(formats.deserialize_spec, content["specs"]))

    def read_studies(self) -> Iterator[tuple[StudyDefinition, list[Spec]]]:
        return filter(None, map(self.read_study, self.studies.glob("*.json")))

    def find_timed_runs(self) -> set[str]:
        """Return the runs whose `inference_ms` a table, a figure or a claim shows."""
        return {run_id for study, _ in self.read_studies() for run_id in list_timed_run_ids(study)}

    def get_measurement_file(self, name: str) -> Path:
        """Return the file in which format 1 stored an evaluation's result."""
        return self.jobs / "_measurements" / f"{name}.json"

    def read_measurements(self, should_read: Callable[[str], bool]) -> Iterator[Result]:
        for path in self.get_measurement_file("any").parent.glob("[!.]*.json"):
            if should_read(path.stem) and (stored := read_json(path)):
                yield formats.deserialize_measurement(stored)

    def read_timings(self) -> list[Timing]:
        """Return the timings that `ablator check` measured."""
        paths = sorted((self.jobs / "_timings").glob("[!.]*.json"))
        return [t | {"spec": formats.deserialize_spec(t["spec"])} for path in paths for t in read_json(path) or ()]

    def write_timings(self, timings: list[Timing]) -> None:
        """Replace the stored timings of the one device that `timings` were measured on."""
        (directory := self.jobs / "_timings").mkdir(parents=True, exist_ok=True)
        stored = [{**timing, "spec": formats.serialize_spec(timing["spec"])} for timing in timings]
        write_json(directory / f"{compute_digest(timings[0]['device'])}.json", stored)

    def check_owns_jobs(self) -> None:
        """Raise if jobs/ belongs to another database: two that shared it would overwrite each other's studies."""
        owner = self.root / (read_json(self.jobs / "_database.json") or "results.db")
        if owner.resolve() != self.db and owner.exists() and self.studies.is_dir():
            raise InputError(
                f"{self.jobs} belongs to {owner.name}. Give {self.db.name} a separate directory, "
                f"as in --db {self.db.stem}/{self.db.name}"
            )

    def claim_jobs(self) -> None:
        """Record this database as the owner of jobs/. Call with the workspace lock held."""
        self.check_owns_jobs()
        if (read_json(marker := self.jobs / "_database.json") or "results.db") != self.db.name:
            write_json(marker, self.db.name)

    def reserve_study(self, name: str) -> Lease:
        """Return a lease under which `remove` refuses the study `name`. Any number of processes may hold one each."""
        self.jobs.mkdir(parents=True, exist_ok=True)
        return Lease(self.jobs / f"_reserved-{compute_digest(name)}-{secrets.token_hex(4)}")

    def is_study_reserved(self, name: str) -> bool:
        return any(Lease(path).is_alive() for path in self.jobs.glob(f"_reserved-{compute_digest(name)}-*"))

    def lock(self) -> Lease:
        """Return the workspace lock, which a command holds while it writes the database or an assignment."""
        self.jobs.mkdir(parents=True, exist_ok=True)
        return Lease(self.jobs / "_lock")
