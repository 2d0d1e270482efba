"""Chooses the GPUs, CPUs, memory and time that each SLURM job requests."""

import math
import os
import re
import sys

from ablator.execution.slots import estimate_host_bytes, plan_sharing
from ablator.execution.slurm.option_precedence import MEMORY_OPTIONS
from ablator.execution.slurm.scheduler import Scheduler
from ablator.schema.cost_estimates import WORKER_BYTES, ResourceDemand
from ablator.schema.slurm_options import SlurmOptions, parse_minutes
from ablator.schema.validation import validate_section
from core.utils.errors import InputError

DEFAULT_MINUTES = 240
MAX_DEFAULT_GIGABYTES = 64

_KEYS_BY_OPTION = {"clusters": "cluster", "cpus_per_task": "cpus"} | {k: k for k in ("cluster", "partition", "time")}
_VARIABLES_BY_KEY = {"cluster": ("SBATCH_CLUSTERS", "SLURM_CLUSTERS"), "partition": ("SBATCH_PARTITION",)}


def count_requested_gpus(options: SlurmOptions) -> int:
    """Count the GPUs that `gres` or an sbatch option requests. `shard` and `mps` (part of a GPU) count as 1."""
    sbatch = options.parse_sbatch_options()
    resources = ",".join(str(text) for text in (options.gres, sbatch.get("gres"), sbatch.get("tres_per_task")) if text)
    count = 0
    for resource in resources.split(","):
        name, *fields = re.split("[:=]", re.sub("^gres[/:]", "", resource.strip()))
        if name in ("gpu", "shard", "mps"):
            count += int(fields[-1]) if name == "gpu" and fields and fields[-1].isdecimal() else 1
    for name in sbatch.keys() & {"gpus", "gpus_per_node", "gpus_per_task", "gpus_per_socket"}:
        count = max(count, sum(map(int, re.findall(r"(?:^|[:,])(\d+)(?=,|$)", str(sbatch[name])))))
    return count


def resolve_options(options: SlurmOptions, demand: ResourceDemand) -> SlurmOptions:
    """Fill in defaults, and reject values that SLURM would accept but never schedule. `gpus` becomes GPUs per job."""
    options = _merge_site_options(options)
    requested_gpus, sbatch = count_requested_gpus(options), options.parse_sbatch_options()
    device = options.device or ("cpu" if options.gpus == 0 and not requested_gpus else "cuda")
    nodes = Scheduler(options.cluster).query_node_types(options.partition)
    max_time = max((math.inf if limit[0].isalpha() else parse_minutes(limit) for limit, *_ in nodes), default=math.inf)
    if options.time and options.time > max_time:
        raise InputError(f"time is {options.time}, but the partition allows {max_time} minutes; longer runs resume")
    max_cpus = max((node.cpu_count for node in nodes), default=sys.maxsize)
    if options.cpus and options.cpus > max_cpus:
        raise InputError(f"cpus is {options.cpus}, but the partition's nodes have at most {max_cpus} CPUs")
    gpus = requested_gpus or (1 if device == "cuda" and options.gpus is None else options.gpus)
    cpus_per_gpu = max(2, plan_sharing(demand, 1, sys.maxsize).process_count)
    cpus = options.cpus or (min(cpus_per_gpu * (gpus or 1), max_cpus) if device == "cuda" else 1)
    if str(sbatch.get("cpus_per_gpu")).isdecimal():
        cpus = int(sbatch["cpus_per_gpu"]) * (gpus or 1)
    time = options.time or min(DEFAULT_MINUTES, max_time)
    options = options.model_copy(update={"device": device, "gpus": gpus, "cpus": cpus, "time": time})
    if options.memory or sbatch.keys() & MEMORY_OPTIONS:
        return options
    if device == "cuda":
        needed_bytes = (gpus or 1) * estimate_host_bytes(demand, plan_sharing(demand, gpus or 1, cpus))
    else:
        needed_bytes = cpus * (demand.device_bytes + 2 * WORKER_BYTES)
    # A node whose memory is not configured reports 1 MB. The job then requests none.
    node_gigabytes = max((node.megabytes // 1024 for node in nodes), default=MAX_DEFAULT_GIGABYTES)
    gigabytes = min(math.ceil(needed_bytes / 2**30) + 1, MAX_DEFAULT_GIGABYTES, node_gigabytes)
    return options.model_copy(update={"memory": f"{gigabytes}G" if gigabytes else "0"})


def _merge_site_options(options: SlurmOptions) -> SlurmOptions:
    """Copy raw sbatch options, and SLURM's environment variables, into the corresponding fields of `options`."""
    sbatch, values = options.parse_sbatch_options(), options.model_dump(exclude_none=True)
    values |= {key: sbatch[name] for name, key in _KEYS_BY_OPTION.items() if name in sbatch}
    if str(values.get("time", "")).isalpha():  # "UNLIMITED" reaches sbatch as a raw option
        del values["time"]
    for key, variables in _VARIABLES_BY_KEY.items():
        values.setdefault(key, next(filter(None, map(os.environ.get, variables)), None))
    if "," in (cluster := str(values["cluster"])) or cluster == "all":
        raise InputError(f'cluster must name a single cluster, not "{cluster}"; choose one with --cluster')
    return validate_section(SlurmOptions, values, "sbatch")
