"""Merges layers of SLURM options: the grid's `[slurm]` section, the flags of `submit`, and those of `retry`."""

import re

from ablator.schema.records import SlurmFlags

MEMORY_OPTIONS = ("mem", "mem_per_cpu", "mem_per_gpu")
# Within a layer, these raw sbatch options replace the key. They must not replace the key of a higher layer.
_SBATCH_OPTIONS_BY_KEY = {
    "memory": MEMORY_OPTIONS,
    "cpus": ("cpus_per_task", "cpus_per_gpu"),
    "gpus": ("gpus", "gpus_per_node", "gpus_per_task", "gpus_per_socket"),
    "cluster": ("cluster", "clusters"),
    **{key: (key,) for key in ("partition", "account", "qos", "constraint", "time")},
}


def override_options(options: SlurmFlags, flags: SlurmFlags) -> SlurmFlags:
    """Return `options | flags`, without the raw sbatch options of `options` that request what a flag does."""
    overridden = {name for key in flags for name in _SBATCH_OPTIONS_BY_KEY.get(key, ())}
    if sbatch := options.get("sbatch"):
        raw_options = [sbatch] if isinstance(sbatch, str) else sbatch
        options = options | {"sbatch": [option for option in raw_options if _get_name(option) not in overridden]}
    return options | flags


def _get_name(option: str) -> str:
    return re.split("[= ]", option)[0].removeprefix("--").replace("-", "_")
