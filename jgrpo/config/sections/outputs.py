"""The keys for what a run writes and shows."""

from dataclasses import dataclass
from typing import Literal

from jgrpo.config.keys import key


@dataclass(frozen=True)
class CheckpointConfig:
    every: int = key(50, "Steps between checkpoints; 0 saves only at the end.", at_least=0)
    keep: int = key(2, "How many of the newest checkpoints are kept.", at_least=1)
    dir: str = key(
        "", "A folder or gs://BUCKET/PATH for this run alone. If unset, WORKDIR/checkpoints."
    )
    take_over: bool = key(
        False, "Let a new workdir resume from checkpoint.dir although the settings have changed."
    )


@dataclass(frozen=True)
class BestConfig:
    metric: str = key(
        "", "An evaluation's metric, such as eval/accuracy, whose best checkpoints are kept too."
    )
    goal: Literal["highest", "lowest"] | None = key(
        None, "Which value is best. If unset, the lowest if the name ends in loss or kl."
    )
    keep: int = key(1, "How many of the best checkpoints are kept.", at_least=1)
    export: bool = key(True, "Export the best checkpoint, and not the last.")
    patience: int | None = key(
        None, "Stop after this many evaluations in a row without a gain.", at_least=1
    )
    min_gain: float = key(0.0, "For best.patience, a gain must exceed this.", at_least=0)

    @property
    def wanted(self) -> str:
        return self.goal or ("lowest" if self.metric.endswith(("loss", "kl")) else "highest")


@dataclass(frozen=True)
class TracesConfig:
    enabled: bool = key(True, "Write every training response to traces/.")


@dataclass(frozen=True)
class TensorboardConfig:
    enabled: bool = key(True, "Write the metrics to tensorboard/ too.")


@dataclass(frozen=True)
class WandbConfig:
    project: str = key("", "Send the metrics and the settings to this Weights & Biases project.")
    entity: str = key("", "The project's team or user. If unset, your default one.")
    name: str = key("", "The run's name in the project. If unset, the workdir's name.")


@dataclass(frozen=True)
class ConsoleConfig:
    samples: int = key(
        2, "Responses printed at each evaluation, or every 10 steps without data.eval.", at_least=0
    )


@dataclass(frozen=True)
class ExportConfig:
    dtype: Literal["float32", "bfloat16", "float16"] = key(
        "float32", "Type of the exported weights."
    )
    format: Literal["model", "adapter"] = key(
        "model", "With LoRA: the model with the adapter merged in, or the adapter alone, for PEFT."
    )


@dataclass(frozen=True)
class ProfileConfig:
    step: int | None = key(None, "Write a profiler's trace of this step to profile/.", at_least=1)
