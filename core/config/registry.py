"""The registry of built-in components: algorithms, projectors, distances, operators, recipes and metrics.

Each entry gives a component's metadata and the import path of its class or function. The implementation imports torch,
which takes seconds, so it is imported only by `Registry.load`.
"""

import pkgutil
import re
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar


@dataclass(frozen=True)
class ComponentMetadata:
    name: str  # the value in a grid file
    label: str  # in tables and figures
    target: str  # "module:Name"
    version: int = 1  # part of the run id: increment it whenever the component's results change
    argument_defaults: dict[str, Any] = field(default_factory=dict)  # constructor arguments that a grid may set
    needs_scans: bool = False  # whether it works only on measured k-space


@dataclass(frozen=True)
class AlgorithmMetadata(ComponentMetadata):
    projector_passes: int = 1  # projector calls per step
    uses_backprojection: bool = True


@dataclass(frozen=True)
class OperatorMetadata(ComponentMetadata):
    sampling_unit: Literal["pixels", "lines", "views"] = "pixels"  # what the sampling rate is a fraction of
    storage: Literal["none", "dense"] = "none"


@dataclass(frozen=True)
class RecipeMetadata(ComponentMetadata):
    """The recipe's default hyperparameters, which a grid may override."""

    lr: float = 0
    batch_size: int = 0
    updates: int | None = None
    epochs: int | None = None
    denoising_updates: int = 0  # maximum number of pre-training updates


@dataclass(frozen=True)
class MetricMetadata(ComponentMetadata):
    """The function takes (estimate, truth) and returns one value per patch, unless a flag says otherwise."""

    format: str = ".2f"
    lower_is_better: bool = False
    needs_training: bool = True  # if False, it takes (noiseless measurements, sigma)
    is_cost: bool = False  # if True, it takes (network, measurements)
    needs_shape: bool = False  # if True, it takes the patch shape as a third argument
    is_recorded: bool = False  # if True, training records it, and it has no function

    @property
    def uses_test_set(self) -> bool:
        """False for a metric that has one value per run, whatever the test or image."""
        return not (self.is_cost or self.is_recorded)

    @property
    def short_label(self) -> str:
        return self.label.removeprefix("Test ")


MetadataT = TypeVar("MetadataT", bound=ComponentMetadata)


class Registry(dict[str, MetadataT]):
    """The built-in components of one kind, by name."""

    def __init__(self, *entries: MetadataT) -> None:
        super().__init__({entry.name: entry for entry in entries})
        self._metadata_type = type(entries[0])

    def get_metadata(self, name: str) -> MetadataT:
        """Return the entry for `name`. A plugin or file gets defaults and version 0, as its hash identifies it."""
        return self.get(name) or self._metadata_type(name, name, name, version=0)

    def list_general_names(self) -> list[str]:
        """Return the components that work with every operator."""
        return [name for name, entry in self.items() if not entry.needs_scans]

    def load(self, name: str) -> Any:
        """Import the class or function of a built-in name, or of a plugin given as "module:Name"."""
        return pkgutil.resolve_name(name if is_plugin(name) else self[name].target)


class _MetricRegistry(Registry[MetricMetadata]):
    """Indexing also accepts a plugin. Its direction is not in its metadata: see `studies.is_lower_better`."""

    def __missing__(self, name: str) -> MetricMetadata:
        if not is_plugin(name):
            raise KeyError(name)
        return MetricMetadata(name, f"Test {name.partition(':')[2]}", name, version=0, format="#.4g")


LEARNED_SUFFIX = ", learned matrix"  # of a baseline that uses a run's operator, beside that of the fixed one


class _BaselineLabels(dict[str, str]):
    """Indexing also accepts a plugin, whose label is its function's name, and a name with LEARNED_SUFFIX."""

    def __missing__(self, name: str) -> str:
        if name.endswith(LEARNED_SUFFIX):
            return self[name.removesuffix(LEARNED_SUFFIX)] + LEARNED_SUFFIX
        if not is_plugin(name):
            raise KeyError(name)
        return name.partition(":")[2]


ALGORITHMS = Registry(
    AlgorithmMetadata("pgd", "PGD", "core.models.algorithms:PGD"),
    AlgorithmMetadata("nesterov", "Nesterov", "core.models.algorithms:Nesterov"),
    AlgorithmMetadata("demun", "DeMUN", "core.models.algorithms:DeMUN"),
    AlgorithmMetadata("amp", "AMP", "core.models.algorithms:AMP", projector_passes=2),
    AlgorithmMetadata("admm", "ADMM", "core.models.algorithms:ADMM", uses_backprojection=False),
    AlgorithmMetadata(
        "varnet",
        "E2E-VarNet",
        "core.models.varnet:VarNet",
        argument_defaults={"map_layers": 4, "map_channels": 8},
        needs_scans=True,
        uses_backprojection=False,
    ),
)
PROJECTORS = Registry(
    ComponentMetadata("dncnn", "DnCNN", "core.models.projectors:DnCNN"),
    ComponentMetadata("resnet", "ResNet", "core.models.projectors:ResNet", version=2),
    ComponentMetadata("gated", "gated ResNet", "core.models.projectors:GatedResNet"),
    ComponentMetadata(
        "unet", "U-Net", "core.models.projectors:UNet", version=2, argument_defaults={"depth": 2, "growth": 1.5}
    ),
    ComponentMetadata("varnet", "VarNet U-Net", "core.models.varnet:VarNetProjector", needs_scans=True),
)
DISTANCES = Registry(
    ComponentMetadata("mse", "MSE", "core.training.losses:MSE"),
    ComponentMetadata("l1", "L1", "core.training.losses:L1"),
    ComponentMetadata("log-mse", "log-MSE", "core.training.losses:LogMSE", argument_defaults={"floor": 1e-4}),
)
OPERATORS = Registry(
    OperatorMetadata("gaussian", "Gaussian", "core.measurement.operators:Gaussian", storage="dense"),
    OperatorMetadata(
        "radon",
        "Radon",
        "core.measurement.operators:Radon",
        version=2,
        argument_defaults={"offset": 0.0, "attenuation": 4.0},
        sampling_unit="views",
    ),
    OperatorMetadata("inpainting", "inpainting", "core.measurement.operators:Inpainting"),
    OperatorMetadata("dct", "DCT", "core.measurement.operators:DCT"),
    OperatorMetadata("fourier", "Fourier", "core.measurement.operators:Fourier", sampling_unit="lines"),
    OperatorMetadata("pca", "PCA", "core.measurement.principal_components:PrincipalComponents", storage="dense"),
    OperatorMetadata(
        "blur", "blur", "core.measurement.operators:Blur", argument_defaults={"sigma": 1.6, "kernel": None}
    ),
    OperatorMetadata(
        "downsample", "downsampling", "core.measurement.operators:Downsample", argument_defaults={"factor": 2}
    ),
)
RECIPES = Registry(
    RecipeMetadata("paper", "paper", "core.training.recipes:Paper", lr=1e-4, batch_size=32, epochs=300),
    RecipeMetadata(
        "fast", "fast", "core.training.recipes:Fast", version=3,
        lr=2e-3, batch_size=16, updates=1600, denoising_updates=1000,
    ),
)  # fmt: skip
METRICS = _MetricRegistry(
    MetricMetadata("psnr_db", "Test PSNR (dB)", "core.evaluation.metrics:compute_psnr_db"),
    MetricMetadata("mse", "Test MSE", "core.utils.psnr:compute_mse", format=".2e", lower_is_better=True),
    MetricMetadata("ssim", "Test SSIM", "core.evaluation.metrics:compute_ssim", format=".4f", needs_shape=True),
    MetricMetadata("psnr_y", "Test PSNR of luma (dB)", "core.evaluation.metrics:compute_psnr_y", needs_shape=True),
    MetricMetadata("nmse", "Test NMSE", "core.evaluation.metrics:compute_nmse", format="#.3g", lower_is_better=True),
    MetricMetadata(
        "input_snr_db", "Input SNR (dB)", "core.evaluation.metrics:compute_input_snr_db", needs_training=False,
    ),
    MetricMetadata(
        "parameters", "Parameters", "core.evaluation.inference_cost:count_parameters",
        format=",.0f", lower_is_better=True, is_cost=True,
    ),
    MetricMetadata(
        "flop", "FLOP a patch", "core.evaluation.inference_cost:count_flops",
        format=".2e", lower_is_better=True, is_cost=True,
    ),
    MetricMetadata(
        "inference_ms", "ms a patch", "core.evaluation.inference_cost:measure_inference_ms",
        format=".3g", lower_is_better=True, is_cost=True,
    ),
    MetricMetadata("val_psnr_db", "Validation PSNR (dB)", "", is_recorded=True),
    MetricMetadata("train_seconds", "Training time (s)", "", format=",.1f", lower_is_better=True, is_recorded=True),
)  # fmt: skip

BASELINES = _BaselineLabels(linear="linear", adjoint="Aᵀy", tv="TV", cg="CG", bicubic="bicubic", fbp="FBP")
USE_MASK = 'If it marks what is sampled, give it as `mask`, with matrix = "fourier" or "inpainting"'


def list_step_metrics() -> list[str]:
    """Return the metrics by which every step of a trained run is scored."""
    return [name for name, metric in METRICS.items() if metric.needs_training and metric.uses_test_set]


def list_cost_metrics() -> list[str]:
    return [name for name, metric in METRICS.items() if metric.is_cost]


def is_matrix_file(name: str) -> bool:
    """Return whether `name` is an array file, with or without a "#array" suffix."""
    return re.search(r"\.(np[yz]|mat|h5|hdf5?)(#.+)?$", name, re.IGNORECASE) is not None


def is_plugin(name: str) -> bool:
    """Return whether `name` has the form "module:Name"."""
    return re.fullmatch(r"\w+(\.\w+)*:\w+", name) is not None and not is_matrix_file(name)
