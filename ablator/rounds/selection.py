"""Choose a cell's candidate by the validation PSNR of its trials. Test scores are never read."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from ablator.schema.records import Result, State
from ablator.schema.studies import Candidate

# How far a short trial may trail the best one and still get a full trial. A short run favors a high lr, so a lower lr
# can catch up, and a higher one rarely does.
LOWER_LR_MARGIN_DB, HIGHER_LR_MARGIN_DB = 0.4, 0.05


class Selection(NamedTuple):
    trial_ids: list[str]  # the trials that are due or finished
    chosen_index: int | None  # None until they have all finished


def select_candidate(candidates: list[Candidate], results: Mapping[str, Result]) -> Selection:
    """Select among `candidates`, given the `results` of finished runs. A tie goes to the first."""
    if len(candidates) == 1:
        return Selection([], 0)
    trial_ids, indices = [c["short_trial"] for c in candidates if "short_trial" in c], list(range(len(candidates)))
    if not all(run_id in results for run_id in trial_ids):
        return Selection(trial_ids, None)
    survivors = _list_survivors(candidates, results) if trial_ids else indices
    for stage in (survivors, indices):  # if every survivor diverges, the pruned candidates get their trials
        trial_ids += [candidates[index]["trial"] for index in stage if candidates[index]["trial"] not in trial_ids]
        if not all(run_id in results for run_id in trial_ids):
            return Selection(trial_ids, None)
        best_index = max(stage, key=lambda index: _get_score(results[candidates[index]["trial"]]))
        if results[candidates[best_index]["trial"]]["state"] == State.DONE:
            break
    return Selection(trial_ids, best_index)


def _list_survivors(candidates: list[Candidate], results: Mapping[str, Result]) -> list[int]:
    """Prune each group of candidates that differ only in `lr`. The best, and the next lower `lr`, always survive."""
    scores = [_get_score(results[candidate["short_trial"]]) for candidate in candidates]
    groups, survivors = defaultdict(list), []
    for index in sorted(range(len(candidates)), key=lambda index: candidates[index]["values"]["lr"]):
        groups[tuple(value for key, value in candidates[index]["values"].items() if key != "lr")].append(index)
    for indices in groups.values():
        best_rank = indices.index(best := max(indices, key=scores.__getitem__))
        for rank, index in enumerate(indices):
            margin_db = LOWER_LR_MARGIN_DB if rank < best_rank else HIGHER_LR_MARGIN_DB
            if rank == best_rank - 1 or scores[index] >= scores[best] - margin_db:
                survivors.append(index)
    return sorted(survivors)


def _get_score(result: Result) -> float:
    return result["scores"]["val_psnr_db"] if result["state"] == State.DONE else -float("inf")
