"""The directory of one task, and the directory of one submission."""

import re
from pathlib import Path

from ablator.schema import formats
from ablator.schema.records import Assignment, Attempt, Epoch, Progress, Result, Spec, SubmissionRecord
from ablator.storage.atomic_files import read_json, write_json
from ablator.storage.lease import Lease

UNCONFIRMED_SUFFIX = ".unconfirmed"


class RunDirectory:
    """jobs/<id>/. Commands write the spec and the assignment; the task's worker writes the other files."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.spec_file = path / "spec.json"
        self.assignment_file = path / "ticket.json"
        self.result_file = path / "result.json"
        self.progress_file = path / "progress.json"
        self.history_file = path / "history.json"
        self.checkpoint_files = path / "checkpoint.pt", path / "checkpoint.previous.pt"
        self.log_file = path / "log.txt"
        self.weights_file = path / "weights.safetensors"
        self.last_finite_weights_file = path / "last_finite.safetensors"  # only of a run that diverged
        self.scores_file = path / "scores.npz"
        self.images_file = path / "pictures.npz"
        self.lease = Lease(path / "lock")

    def create(self, spec: Spec) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        if self.read_spec() is None:
            write_json(self.spec_file, formats.serialize_spec(spec))

    def read_spec(self) -> Spec | None:
        stored = read_json(self.spec_file)
        return formats.deserialize_spec(stored) if stored else None

    def read_assignment(self) -> Assignment | None:
        return read_json(self.assignment_file)

    def is_assigned_to(self, submission_name: str) -> bool:
        assignment = self.read_assignment()
        return assignment is not None and assignment["batch"] == submission_name and not assignment.get("cancelled")

    def read_result(self) -> Result | None:
        stored = read_json(self.result_file)
        return formats.deserialize_result(stored, self.result_file) if stored else None

    def needs_weights(self) -> bool:
        """Return whether the run has a result (an imported one, say) but is assigned for retraining of its weights."""
        return not self.weights_file.exists() and "for_weights" in (self.read_assignment() or ())

    def is_finished(self) -> bool:
        return self.read_result() is not None and not self.needs_weights()

    def write_result(self, result: Result) -> None:
        write_json(self.result_file, formats.serialize_result(result))

    def read_progress(self) -> Progress | None:
        return read_json(self.progress_file)

    def read_history(self) -> list[Epoch] | None:
        """Return the history of a run in training. Once the run has finished, its result holds the history."""
        return read_json(self.history_file)

    def read_attempts(self) -> list[Attempt]:
        """Return the attempts, oldest first."""
        attempts = (read_json(path) for path in self.path.glob("attempt-*.json"))
        return sorted(filter(None, attempts), key=lambda attempt: attempt["started_at"])

    def write_attempt(self, attempt: Attempt) -> None:
        write_json(self.path / f"attempt-{re.sub(r'[^0-9]', '', attempt['started_at'])}.json", attempt)


class SubmissionDirectory:
    """jobs/_batches/<name>/: one job array, or one `ablator run`."""

    def __init__(self, path: Path) -> None:
        self.path, self.name = path, path.name
        self.record_file = path / "batch.json"
        self.script_file, self.calls_file = path / "job.sh", path / "calls.json"
        self.unconfirmed_marker = path.with_name(path.name + UNCONFIRMED_SUFFIX)  # exists until sbatch has answered
        self.job_name = f"ablator-{path.name}"
        self.lease = Lease(path / "lock")

    def read_record(self) -> SubmissionRecord:
        return read_json(self.record_file) or SubmissionRecord()

    def get_log_file(self, array_index: int) -> Path:
        return self.path / f"{array_index}.log"
