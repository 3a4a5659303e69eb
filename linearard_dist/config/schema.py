"""The resolved recipe, and its small sections. docs/recipes.md is the reference for users."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from linearard_dist.config.data import Data
from linearard_dist.config.evaluation import Eval
from linearard_dist.config.rope import KEEP, Rope
from linearard_dist.config.stages import Stages, count_tokens
from linearard_dist.config.values import Count, CountOrZero, Location, Positive, Section, Weight, one_of
from linearard_dist.errors import suggest


def _parse_recompute(value: Any) -> Any:
    word = str(value).strip().lower()
    word = {"true": "all", "false": "0", "none": "0"}.get(word, word)
    if word.isdecimal():
        return int(word)
    if word not in ("auto", "all"):
        raise ValueError(f"'{value}' is no number of layers: {suggest(word, ('auto', 'all', 'none'))}")
    return word


TuneMethod = Annotated[str, one_of("qkv", "lora", "full")]
LoraRank = Annotated[Count, Field(le=65536)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Betas = tuple[Fraction, Fraction]


class TuneKeys(Section):
    """Every key of `tune`, each of them optional."""

    method: TuneMethod | None = None
    """`qkv` trains the Q/K/V projections, `lora` adapters on them, and `full` every weight."""
    rank: LoraRank | None = None
    """LoRA's rank."""
    alpha: Positive | None = None
    """LoRA's alpha. By default, twice the rank."""
    dropout: Fraction | None = None
    """LoRA's dropout."""


class Tune(TuneKeys):
    """Which weights are trained."""

    method: TuneMethod = "qkv"
    rank: LoraRank = 64
    dropout: Fraction = 0.0


class Parallel(Section):
    """The ranks of a job. The planner derives the counts that are not set."""

    teachers: CountOrZero | None = None
    """Ranks that run the teacher. With 0, each student runs it itself."""
    students: Count | None = None
    """Ranks that train."""
    sequence: Count | None = None
    """How many students share one sequence."""
    queue: Count = 2
    """The fewest sequences that a teacher runs ahead."""
    timeout: Annotated[float, Field(gt=0, le=1e9)] = 1800.0
    """Seconds to wait for a peer."""
    restarts: CountOrZero = 3
    """How often Ray restarts a job that lost a rank."""


class Memory(Section):
    """How a student uses its device's memory."""

    gib: Positive | None = None
    """What a rank may plan for. By default, 85% of the device."""
    recompute: Annotated[Literal["auto", "all"] | int, BeforeValidator(_parse_recompute)] = "auto"
    """Layers with activation checkpointing. `auto` is as few as fit."""
    frozen: Annotated[str, one_of("auto", "sharded", "resident")] = "auto"
    """Whether ZeRO-3 shards the weights, or each student keeps them whole."""


class Optimizer(Section):
    """AdamW. Its moments restart with each stage."""

    clip: Weight = 5.0
    """The largest gradient norm, or 0 for no clipping."""
    betas: Betas = (0.9, 0.999)
    """The decay rates of the two moments."""
    eps: Positive = 1e-8
    """Added to the denominator of the update."""
    weight_decay: Weight = 0.0
    """Decoupled weight decay."""


class Checkpointing(Section):
    """When checkpoints are written, and how many are kept."""

    every: CountOrZero = 50
    """Steps between checkpoints. With 0, one is written only at the end and on a stop."""
    minutes: Positive = 5.0
    """Unless `every` is 0, one is also written after so many minutes of steps without one."""
    keep: Count = 2
    """How many of the newest are kept."""


class Wandb(Section):
    """Logging to Weights & Biases."""

    project: str
    """The project to log to."""
    name: str | None = None
    """The run's name there."""


class RunSettings(Section):
    """The keys that a request and its resolved recipe have in common."""

    model: Location
    """The base model: a Hub id or a Hugging Face folder."""
    teacher: Location | None = None
    """A separate teacher with the same vocabulary. By default, the teacher is the base model itself."""
    output: Location
    """The run folder, or its URL in a bucket."""
    seed: Annotated[CountOrZero, Field(lt=2**63)] = 0
    """Seeds the samples, the drills, LoRA's initial weights and dropout."""
    precision: Annotated[str, one_of("auto", "bf16", "fp32")] = "auto"
    """`auto` is bf16 on Ampere and later. Master weights are always fp32."""
    attention: Annotated[str, one_of("auto", "sdpa", "flash")] = "auto"
    """`auto` is flash-attn 4 on Hopper if it is installed, and otherwise SDPA."""
    fp8_gradients: bool = True
    """On Hopper in bf16, pass gradients through large frozen projections in FP8. The forward pass stays in bf16."""
    sliding_window: Annotated[str, one_of("keep", "remove")] = "keep"
    """`remove` drops the model's sliding window, in training and in the export."""
    trust_remote_code: bool = False
    """Let the model's repository run its own code."""
    data: Data = Data()
    """The text to train on."""
    optimizer: Optimizer = Optimizer()
    """AdamW's settings."""
    parallel: Parallel = Parallel()
    """The ranks of the job."""
    memory: Memory = Memory()
    """How a student uses its device's memory."""
    deepspeed: Location | None = None
    """A DeepSpeed config of stage 3. By default, ds_configs/zero3.json."""
    checkpoint: Checkpointing = Checkpointing()
    """When checkpoints are written."""
    eval: Eval = Eval()
    """How the result is evaluated."""
    wandb: Wandb | None = None
    """Also log to Weights & Biases."""


class Recipe(RunSettings):
    """Everything that a job trains by, with nothing left to choose. `extend.resolve` makes one from a request."""

    rope: Rope
    """The student's RoPE scaling."""
    tune: Tune = Tune()
    """Which weights are trained."""
    stages: Stages
    """The stages, in the order of training."""

    @model_validator(mode="after")
    def _repair_has_a_teacher(self) -> Self:
        if self.is_repair and not self.teacher:
            raise ValueError(f"rope.type={KEEP} repairs a model from its original: name that as `teacher`")
        return self

    @property
    def is_repair(self) -> bool:
        """Whether the model keeps its own scaling, and `teacher` is the original that it was made from."""
        return self.rope.type == KEEP

    @property
    def teacher_source(self) -> str:
        """The folder or the Hub id that the teacher's weights come from."""
        return self.teacher or self.model

    @property
    def steps(self) -> int:
        """Optimizer steps over all stages."""
        return sum(stage.steps for stage in self.stages)

    @property
    def tokens(self) -> int:
        """Training tokens over all stages."""
        return count_tokens(self.stages)
