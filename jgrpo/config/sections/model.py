"""The keys for a run's models, and for the devices and hosts that they are sharded over."""

from dataclasses import dataclass
from typing import Literal

from jgrpo.config.keys import key


@dataclass(frozen=True)
class ModelConfig:
    name: str = key("", "A Hugging Face hub id, or a folder with config.json and safetensors.")
    revision: str = key(
        "", "A branch, tag or commit of the hub's model. If unset, the newest when the run starts."
    )
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = key(
        "auto",
        "Input type of matrix products; auto is bfloat16 where the hardware has it, float16 "
        "on other GPUs, such as a T4, and float32 on other CPUs. The trained "
        "weights are float32 either way.",
    )
    attention: Literal["auto", "xla"] = key(
        "auto", "auto uses fused kernels on a TPU, or in 16 bits on an NVIDIA GPU from Ampere on."
    )
    trust_remote_code: bool = key(False, "Let the tokenizer run code that comes with the model.")


@dataclass(frozen=True)
class TeacherConfig:
    name: str = key(
        "",
        "A model with the same tokenizer, given like model.name. It scores the sampled tokens, and "
        "each token's reverse KL to it is subtracted from that token's advantage.",
    )
    revision: str = key("", "Like model.revision, for the teacher.")
    weight: float = key(1.0, "Weight of the reverse KL in the advantage.", above=0)
    reward_weight: float = key(
        1.0, "Weight of the reward's advantage. With 0, rewards are only reported.", at_least=0
    )


@dataclass(frozen=True)
class BranchConfig:
    workdir: str = key("", "Another run, whose weights this one starts from. It is only read.")
    step: str = key("", "A step that it has kept, or best. If unset, its newest.")
    optimizer: bool = key(False, "Take its optimizer's state too.")
    data: bool = key(False, "Take its place in the data too, and go on counting its steps.")


LORA_TARGETS = (
    *("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"),
    *("qkv_proj", "gate_up_proj"),  # Phi-3's fused matrices.
    *("in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj"),  # Of linear attention.
)


@dataclass(frozen=True)
class LoraConfig:
    rank: int = key(
        0, "The adapters' rank; 0 trains the whole model instead.", at_least=0, at_most=2**12
    )
    alpha: float | None = key(
        None, "An adapter's output is scaled by alpha / rank. If unset, twice the rank.", above=0
    )
    targets: tuple = key(
        (),
        f"Matrices to adapt, of {', '.join(LORA_TARGETS)}. Repeat for several. If unset, all "
        "that the model has.",
    )
    adapter: str = key(
        "", "A PEFT adapter's folder or hub id to continue from. It sets rank, alpha and targets."
    )
    base_dtype: Literal["bfloat16", "float32"] = key("bfloat16", "Type of the frozen matrices.")


@dataclass(frozen=True)
class MeshConfig:
    data: int | None = key(
        None, "Data-parallel copies of the model. If unset, uses all remaining devices.", at_least=1
    )
    fsdp: int | None = key(
        None,
        "Devices that shard one copy's weights, each training on different packs. If unset, the "
        "most that the model's hidden size allows.",
        at_least=1,
    )
    tensor: int | None = key(
        None, "Devices that split the attention heads and the MLP. If unset, 1.", at_least=1
    )


@dataclass(frozen=True)
class HostsConfig:
    coordinator: str = key(
        "",
        "HOST:PORT of process 0; or auto, for any cluster that JAX detects. Leave it unset on "
        "Cloud TPU and Slurm.",
    )
    count: int | None = key(
        None,
        "The number of processes, if coordinator is HOST:PORT. 1 runs alone, even in a cluster.",
        at_least=1,
    )
    index: int | None = key(None, "This process's index, if coordinator is HOST:PORT.", at_least=0)
    timeout: int = key(100, "Seconds of silence after which a process counts as dead.", at_least=5)
