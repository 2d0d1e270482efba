"""Loading and exporting trained networks."""

from pathlib import Path

from ablator.api.database import open_for_reading
from ablator.api.output_paths import check_overwritable
from ablator.schema.records import Kind, Spec, State
from ablator.storage.atomic_files import open_user_output
from ablator.storage.workspace import Workspace
from ablator.worker import frozen_inputs
from core.config.keys import DATA_MAPS
from core.models.unrolled import Unrolled
from core.utils.errors import InputError


def load_run(workspace: Workspace, id_prefix: str) -> tuple[Spec, Unrolled]:
    with open_for_reading(workspace) as store:
        run_id = store.find_task(id_prefix)
        (spec,), state = store.get_specs([run_id]), store.get_states()[run_id]
    if spec["kind"] != Kind.TRAIN:
        raise InputError(f"{run_id} is an evaluation, which has no weights")
    if state != State.DONE:
        raise InputError(f"run {run_id} is {state}, so it has no trained weights")
    frozen_inputs.require_weights_file(workspace, run_id)
    settings = frozen_inputs.get_frozen_settings(workspace, spec)
    has_stored_maps = settings.coils == DATA_MAPS and not settings.has_scans
    coil_maps = frozen_inputs.load_patches(workspace, spec).coil_maps if has_stored_maps else None
    with frozen_inputs.plugin_context(workspace, spec):
        operator = frozen_inputs.load_trained_operator(workspace, spec, settings)
        operator = operator or frozen_inputs.load_operator(workspace, spec, settings, coil_maps)
    return spec, frozen_inputs.load_network(workspace, spec, settings, operator)


def export_run(workspace: Workspace, id_prefix: str, path: Path) -> tuple[Path, Path]:
    """Save a run's network and operator with torch.export, and return the two paths."""
    from core.inference.export import export_network

    if path.suffix != ".pt2":
        raise InputError(f"output file {path} must end in .pt2")
    output_paths = path, path.with_suffix(".operator.pt2")
    for output_path in output_paths:
        check_overwritable(workspace, output_path)
    spec, network = load_run(workspace, id_prefix)
    if network.settings.has_scans:
        raise InputError(
            f"run {spec['id']} has an operator for each slice of measured k-space, so it cannot be exported; "
            "use ablator.load or `ablator reconstruct`"
        )
    with frozen_inputs.plugin_context(workspace, spec):
        contents = export_network(network)
    for output_path, content in zip(output_paths, contents, strict=True):
        with open_user_output(output_path) as file:
            file.write(content)
    return output_paths
