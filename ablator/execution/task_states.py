"""Derives the state of each unfinished task from its directory and the scheduler, without changing any job."""

from ablator.execution.slurm.failure_causes import diagnose_job
from ablator.execution.slurm.scheduler import TERMINAL_STATES, Job, Scheduler, SchedulerUnreachableError
from ablator.schema.records import Assignment, State, TaskState, has_fatal_error
from ablator.storage.atomic_files import write_json
from ablator.storage.directories import RunDirectory
from ablator.storage.workspace import Workspace


class TaskStateObserver:
    """Queries the scheduler before any result file is read, so a job that ends in between is not reported as failed."""

    def __init__(self, workspace: Workspace, directories: list[RunDirectory]) -> None:
        self.unreachable: str | None = None  # the error of a scheduler that did not answer
        self._workspace = workspace
        self._assignments = {directory.path: directory.read_assignment() for directory in directories}
        names = {assignment["batch"] for assignment in self._assignments.values() if assignment}
        self._records = {name: workspace.get_submission(name).read_record() for name in names if name}
        self._job_names: dict[Scheduler, dict[str, str]] = {}  # of the submissions that are queried, by submission
        self._queued_jobs: dict[Scheduler, dict[str, Job]] = {}  # only of the schedulers that answered
        self._accounted_jobs: dict[Scheduler, dict[str, Job]] = {}
        self._diagnoses: dict[tuple[str, str], tuple[State, str]] = {}  # by submission and job id

        for directory in directories:
            if (assignment := self._assignments[directory.path]) and (name := assignment["batch"]):
                record = self._records[name]
                if "array_id" in record and not (directory.result_file.exists() or _read_end(directory, assignment)):
                    job_name = record.get("job_name") or workspace.get_submission(name).job_name
                    self._job_names.setdefault(Scheduler.from_record(record), {})[name] = job_name
        for scheduler, job_names in self._job_names.items():
            try:
                self._queued_jobs[scheduler] = scheduler.query_jobs(set(job_names.values()))
            except SchedulerUnreachableError as error:
                self.unreachable = str(error)

    def observe(self, directory: RunDirectory, previous: TaskState) -> TaskState:
        """Return the state of a task that has no result. `previous` stands where the scheduler gives no answer."""
        if (assignment := self._assignments[directory.path]) is None:
            return TaskState(State.PLANNED)
        name, job_index = assignment["batch"] or "", assignment.get("task", 0)
        record, submission = self._records.get(name, {}), self._workspace.get_submission(name)
        suffix = "" if record.get("tasks") == 1 else f"_{job_index}"  # an array of one is submitted as an ordinary job
        job_id = f"{record['array_id']}{suffix}" if "array_id" in record else None
        if end := _read_end(directory, assignment):
            return TaskState(*end, job_id)
        if job_id is None:
            if submission.lease.is_alive():
                return TaskState(State.RUNNING)
            # Its `run` has exited, or its `submit` died before SLURM answered. No job touches an unassigned task.
            directory.assignment_file.unlink()
            return TaskState(State.PLANNED)
        scheduler = Scheduler.from_record(record)
        if self.unreachable and scheduler not in self._queued_jobs:
            return previous if previous.job_id == job_id else TaskState(State.QUEUED, None, job_id)
        job = self._queued_jobs.get(scheduler, {}).get(job_id)
        if directory.lease.is_alive() and (job is None or job.state not in (*TERMINAL_STATES, "PENDING")):
            return TaskState(State.RUNNING, None, job_id)
        if job and job.state not in TERMINAL_STATES:
            reason = job.reason if job.state == "PENDING" and job.reason != "None" else None
            return TaskState(State.QUEUED, reason, job_id)
        if name not in self._job_names.get(scheduler, ()):  # the directory changed after the query
            return previous
        if (name, job_id) not in self._diagnoses:
            job = job or self._find_accounted_job(scheduler, job_id)
            self._diagnoses[name, job_id] = diagnose_job(submission, job_index, job)
        state, cause = self._diagnoses[name, job_id]
        outcome = {"state": state, "cause": cause, "attempts": len(directory.read_attempts())}
        write_json(directory.assignment_file, {**assignment, "ended": outcome})
        return TaskState(state, cause, job_id)

    def _find_accounted_job(self, scheduler: Scheduler, job_id: str) -> Job | None:
        if scheduler not in self._accounted_jobs:
            job_names = self._job_names[scheduler]
            array_ids = (self._records[name]["array_id"] for name in job_names)
            self._accounted_jobs[scheduler] = scheduler.query_accounting(job_names.values(), array_ids)
        job = self._accounted_jobs[scheduler].get(job_id)
        return job if job and job.state in TERMINAL_STATES else None


def _read_end(directory: RunDirectory, assignment: Assignment) -> tuple[State, str] | None:
    """Return the final state and its cause if the task's files determine them without the scheduler."""
    if assignment.get("cancelled"):
        return State.CANCELLED, "cancelled by `ablator cancel`"
    attempts = directory.read_attempts()
    last = next((attempt for attempt in reversed(attempts) if attempt["batch"] == assignment["batch"]), None)
    if last and has_fatal_error(last):
        return State.FAILED, last["error"]
    # A stored diagnosis is void if the job has since come back and started another attempt.
    if (outcome := assignment.get("ended")) and outcome["attempts"] == len(attempts):
        return State(outcome["state"]), outcome["cause"]
    return None
