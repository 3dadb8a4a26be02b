"""`Config`, the settings of a run. Only `training` and the commands receive all of it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ml_collections import ConfigDict

from jgrpo.config.functions import Function, parse_functions
from jgrpo.config.keys import flatten, freeze, key, keys_of, to_config_dict
from jgrpo.config.sections.data import (
    AtroposConfig,
    CurriculumConfig,
    DataConfig,
    JetonConfig,
    SftConfig,
)
from jgrpo.config.sections.model import (
    BranchConfig,
    HostsConfig,
    LoraConfig,
    MeshConfig,
    ModelConfig,
    TeacherConfig,
)
from jgrpo.config.sections.outputs import (
    BestConfig,
    CheckpointConfig,
    ConsoleConfig,
    ExportConfig,
    ProfileConfig,
    TensorboardConfig,
    TracesConfig,
    WandbConfig,
)
from jgrpo.config.sections.rewards import (
    CodeConfig,
    JudgeConfig,
    RewardConfig,
    RubricsConfig,
    SandboxConfig,
    ScoringConfig,
)
from jgrpo.config.sections.rollout import (
    EvalConfig,
    RolloutConfig,
    StreamConfig,
    ToolsConfig,
    VllmConfig,
)
from jgrpo.config.sections.update import LossConfig, OptimizerConfig, TrainerConfig


@dataclass(frozen=True, kw_only=True)
class Config:
    seed: int = key(0, "Seeds the prompt order and the sampling.", at_least=0, below=2**32)
    num_steps: int | None = key(None, "The run's length in steps; 0 only evaluates.", at_least=0)
    num_epochs: int | None = key(
        None, "The run's length in passes over the data. 1 if num_steps is also unset.", at_least=1
    )
    deterministic: bool = key(
        False,
        "Use XLA's deterministic GPU ops, and wait for each tool call. Slower, but a resumed run "
        "is then bitwise identical to an uninterrupted one.",
    )
    callbacks: object = key(
        "",
        "file.py:name of f(step, metrics, groups, **more), called after each step and each "
        "evaluation. It can log metrics and stop the run. Repeat the flag for several.",
    )
    model: ModelConfig
    lora: LoraConfig
    teacher: TeacherConfig
    branch: BranchConfig
    mesh: MeshConfig
    hosts: HostsConfig
    data: DataConfig
    rollout: RolloutConfig
    vllm: VllmConfig
    stream: StreamConfig
    curriculum: CurriculumConfig
    atropos: AtroposConfig
    sft: SftConfig
    jeton: JetonConfig
    reward: RewardConfig
    code: CodeConfig
    sandbox: SandboxConfig
    judge: JudgeConfig
    rubrics: RubricsConfig
    tools: ToolsConfig
    loss: LossConfig
    optimizer: OptimizerConfig
    trainer: TrainerConfig
    eval: EvalConfig
    checkpoint: CheckpointConfig
    best: BestConfig
    traces: TracesConfig
    tensorboard: TensorboardConfig
    wandb: WandbConfig
    console: ConsoleConfig
    export: ExportConfig
    profile: ProfileConfig

    @property
    def callback_functions(self) -> list[Function]:
        return parse_functions(self.callbacks, "callbacks", options=None, numbered=True)

    @property
    def scoring(self) -> ScoringConfig:
        return ScoringConfig(self.reward, self.code, self.sandbox, self.judge, self.rubrics)

    @property
    def drops_equal_rewards(self) -> bool:
        """With a teacher, a group of equal rewards still has something to teach."""
        return self.stream.filter_equal_rewards and not self.teacher.name

    @property
    def starts_vllm(self) -> bool:
        return self.rollout.engine == "vllm" and not self.vllm.urls

    @property
    def serves(self) -> bool:
        """Whether the run serves completions to Atropos environments."""
        return bool(self.atropos.url) and self.atropos.serve

    @property
    def sync_every(self) -> int:
        """Steps between weight syncs to the sampling engine."""
        return self.vllm.sync_every if self.rollout.engine == "vllm" else 1

    @property
    def lag(self) -> int:
        """The most steps by which the weights that sampled a token can trail the trainer's."""
        return self.stream.async_steps + self.sync_every - 1


KEYS = {leaf.path: leaf for leaf in keys_of(Config)}


def make_config(values: Mapping[str, Any] | ConfigDict) -> Config:
    """Returns the defaults overridden by `values` (dotted or nested). No cross-key checks."""
    return freeze(Config, to_config_dict(Config, flatten(values)))
