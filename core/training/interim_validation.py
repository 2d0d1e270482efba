"""Validation points between the epochs of a short run. They only fill its history, and never select weights."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from core.config.settings import ResolvedSettings
from core.utils.psnr import convert_mse_to_psnr

POINT_COUNT = 10  # in a whole run, with those at the ends of epochs
MIN_INTERVAL = 20  # updates between two points
COST_FRACTION = 0.03  # of the training passes between two points. A training pass costs three forward passes


class InterimValidation:
    """Scores a fixed subset of the validation patches every `interval` updates.

    The end of the epoch scores all patches. The difference between their scores and the subset's is then added to the
    epoch's points, so that they lie on one curve with the end points.
    """

    def __init__(self, settings: ResolvedSettings, total_updates: int, updates_per_epoch: int, val_count: int) -> None:
        self.updates_per_epoch, self.total_updates = updates_per_epoch, total_updates
        self.interval = max(MIN_INTERVAL, math.ceil(total_updates / POINT_COUNT))
        groups = np.arange(val_count).reshape(-1, settings.blocks**2)
        count = min(len(groups), int(3 * COST_FRACTION * self.interval * settings.batch_size) // groups.shape[1])
        self.indices = groups[np.arange(count) * len(groups) // max(1, count)].ravel()
        self.records: list[dict[str, float]] = []
        self._pending: list[dict[str, Any]] = []  # their tensors stay on the device until the epoch ends

    def is_due(self, update_count: int) -> bool:
        """Return whether a point follows this update. None lies within half an interval of an epoch's end."""
        position = update_count % self.updates_per_epoch
        remaining = min(self.updates_per_epoch - position, self.total_updates - update_count)
        return bool(len(self.indices) and position and not position % self.interval and 2 * remaining >= self.interval)

    def add_point(self, update_count: int, loss_sum: Tensor, mse: Tensor, seconds: float) -> None:
        loss = loss_sum / (update_count % self.updates_per_epoch)
        self._pending.append({"updates": update_count, "loss": loss, "mse": mse, "seconds": seconds})

    def finish_epoch(self, epoch: int, update_count: int, mse: Tensor) -> None:
        """Record the epoch's points, given the MSE of every validation patch at its end."""
        if not self._pending:
            return
        mse, first_update = mse.cpu(), (epoch - 1) * self.updates_per_epoch
        subset = mse[torch.from_numpy(self.indices)]
        mse_ratio = (mse.mean() / subset.mean()).nan_to_num(1, 1)
        psnr_offset = (convert_mse_to_psnr(mse).mean() - convert_mse_to_psnr(subset).mean()).nan_to_num(0, 0, 0)
        for point in self._pending:
            self.records.append({
                "epoch": epoch - 1 + (point["updates"] - first_update) / (update_count - first_update),
                "updates": point["updates"],
                "train_loss": float(point["loss"]),
                "val_mse": float(point["mse"].cpu().mean() * mse_ratio),
                "val_psnr_db": float(convert_mse_to_psnr(point["mse"].cpu()).mean() + psnr_offset),
                "seconds": point["seconds"],
            })  # fmt: skip
        self._pending = []

    def state_dict(self) -> dict[str, Any]:
        return {"records": self.records, "pending": self._pending}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.records, self._pending = list(state["records"]), list(state["pending"])
