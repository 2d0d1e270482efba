"""The schema of each section of a grid file."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, WrapValidator

from ablator.schema.records import SlurmFlags, Values
from core.config.registry import BASELINES, METRICS, is_plugin, list_cost_metrics, list_step_metrics

AsList = BeforeValidator(lambda value: value if isinstance(value, list) else [value])
Numbers = Annotated[list[Annotated[int, Field(ge=1)]], AsList]
AxisItems = Annotated[list[Any], AsList]
Section = dict[str, Any]  # parsed TOML, before validation
Names = Annotated[list[str], AsList]
OrPlugin = WrapValidator(lambda name, validate: name if isinstance(name, str) and is_plugin(name) else validate(name))
Metric: Any = Annotated[Literal[*METRICS], OrPlugin]
StepMetric: Any = Annotated[Literal[*list_step_metrics()], OrPlugin]
CostMetric: Any = Literal[*list_cost_metrics()]
Baseline: Any = Annotated[Literal[*BASELINES], OrPlugin]
TEST_DATA_KEYS = ("data", "slice_axis", "axes", "fftshift", "low", "peak")  # the keys of a [[test]] for its own images


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid")


class _LayoutSection(_Section):
    number: Annotated[Numbers, Field(min_length=1)]
    each: Values = {}
    title: str = ""
    set: Values = {}
    panels: AxisItems = []
    test: Names = []
    baselines: Annotated[list[Baseline], AsList] | None = None


class TableSection(_LayoutSection):
    rows: AxisItems = []
    columns: AxisItems = []
    metric: Annotated[list[Metric], AsList, Field(min_length=1)] = ["psnr_db"]
    sweep: Literal["full", "one-at-a-time", "fractional"] = "full"


class FigureSection(_LayoutSection):
    lines: AxisItems = []
    kind: Literal["curves", "history", "cost", "robustness", "images", "unrolled", "memory", "projector"] = "curves"
    metric: StepMetric = "psnr_db"
    cost: CostMetric = "flop"
    image: str | None = None
    zoom: Annotated[list[Annotated[int, Field(ge=0)]], Field(min_length=3, max_length=3)] | None = None


class ClaimSection(_Section):
    name: str
    text: str = ""
    tables: Numbers = []
    test: Names = []
    where: Values = {}
    each: Values = {}
    this: Annotated[list[Annotated[Values, Field(min_length=1)]], AsList, Field(min_length=1)]
    that: Annotated[Values, Field(min_length=1)]
    expect: Literal["better", "worse", "equal"] = "better"
    margin: Annotated[float, Field(gt=0)] = 0.2
    metric: Metric = "psnr_db"


class FileSection(_Section):
    name: Annotated[str, Field(min_length=1, max_length=64)] | None = None
    title: str | None = None
    extends: str | None = None
    keep_tables: Numbers | None = None
    keep_figures: Numbers | None = None
    data_help: str | None = None
    grid: Values = {}
    tune: Values = {}
    labels: Values = {}
    reference: Annotated[list[Section], AsList] = []
    slurm: SlurmFlags = {}
    table: Annotated[list[Section], AsList] = []
    figure: Annotated[list[Section], AsList] = []
    claim: Annotated[list[Section], AsList] = []
    test: Annotated[list[Section], AsList] = []
