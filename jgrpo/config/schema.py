"""Every key of a run, with its default, its limits and its help."""

from dataclasses import dataclass
from typing import Literal

from jgrpo.config.functions import Function, parse_functions
from jgrpo.config.keys import key


@dataclass(frozen=True)
class ModelConfig:
    name: str = key("", "A Hugging Face hub id, or a folder with config.json and safetensors.")
    revision: str = key(
        "", "A branch, tag or commit of the hub's model. Unset, the newest when the run starts."
    )
    dtype: Literal["auto", "bfloat16", "float32"] = key(
        "auto",
        "Input type of matrix products; auto is bfloat16 where the hardware has it. "
        "The trained weights are float32 either way.",
    )
    attention: Literal["auto", "xla"] = key(
        "auto", "auto is a fused kernel on a TPU, or in bfloat16 on an NVIDIA GPU; and else xla."
    )
    trust_remote_code: bool = key(False, "Let the tokenizer run code that comes with the model.")


LORA_TARGETS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")


@dataclass(frozen=True)
class LoraConfig:
    rank: int = key(
        0,
        "Train adapters of this rank and freeze the model; 0 trains it.",
        at_least=0,
        at_most=2**12,
    )
    alpha: float | None = key(
        None, "An adapter's output is scaled by alpha / rank. Unset, twice the rank.", above=0
    )
    targets: tuple = key(
        (), f"Matrices to adapt. Repeat for several. Unset, all of {', '.join(LORA_TARGETS)}."
    )
    adapter: str = key(
        "", "A PEFT adapter's folder or hub id to go on from. It sets rank, alpha and targets."
    )
    base_dtype: Literal["bfloat16", "float32"] = key("bfloat16", "Type of the frozen matrices.")


@dataclass(frozen=True)
class MeshConfig:
    data: int | None = key(
        None, "Copies of the model. Unset, the devices that the other axes leave.", at_least=1
    )
    fsdp: int | None = key(
        None,
        "Devices that share a copy, each with its own packs. Unset, as many as divide the model.",
        at_least=1,
    )
    tensor: int | None = key(
        None, "Devices that divide the heads and the MLP of each pack. Unset, 1.", at_least=1
    )


@dataclass(frozen=True)
class HostsConfig:
    coordinator: str = key(
        "",
        "HOST:PORT of process 0; or auto, for any cluster that JAX knows. Cloud TPU and Slurm "
        "need neither.",
    )
    count: int | None = key(
        None, "Processes, with a HOST:PORT. 1 runs alone, even in a cluster.", at_least=1
    )
    index: int | None = key(None, "This process's number, with a HOST:PORT.", at_least=0)
    timeout: int = key(100, "Seconds of silence after which a process counts as dead.", at_least=5)


@dataclass(frozen=True)
class DataConfig:
    train: object = key(
        "",
        "A file, pattern or folder of JSONL, JSON, CSV, TSV or Parquet; hf:OWNER/NAME; or "
        "gym:TASK. Options follow a colon, and ' + ' mixes sources: "
        "'a.csv:fraction=0.5 + hf:openai/gsm8k:subset=main,count=1000'.",
    )
    eval: object = key("", "Held-out problems, given like data.train. Empty turns evaluation off.")
    prompt_column: str = key("", "Unset: prompt, question, problem or messages.")
    answer_column: str = key(
        "", "Unset: reward_model.ground_truth, ground_truth, answer or solution."
    )
    unusable_rows: Literal["error", "drop"] = key(
        "error", "What happens to a row without a usable prompt or answer. drop counts them."
    )
    transform: tuple = key(
        (), "file.py:name of f(row), which returns the row or None to drop it. Repeat for several."
    )
    chat_template: str = key(
        "", "A Jinja file or text in place of the model's template; none for plain text."
    )
    chat_template_kwargs: str = key("", "For the template, such as enable_thinking=false.")
    templated: Literal["keep", "wrap"] | None = key(
        None,
        "A prompt that already holds the chat template is used as it is, or becomes a user's turn "
        "like any other. Unset, keep; a resumed run does as it did before.",
    )
    date: str = key(
        "", "YYYY-MM-DD, for a chat template that shows the date. Unset, the day the run starts."
    )
    system_prompt: str = key("", "A system message for the prompts that have none.")
    system_prompt_file: str = key("", "A file with the text of data.system_prompt.")
    system_role: Literal["system", "developer", "user"] = key(
        "system", "The system prompt's role; user puts it before the first user's text."
    )
    replace_system_prompt: bool = key(False, "Use the system prompt in place of a row's own, too.")
    max_prompt_tokens: int = key(512, "The longest prompt, with its template.", at_least=1)
    overlong: Literal["drop", "truncate_left", "truncate_right", "error"] = key(
        "drop", "What happens to a longer prompt. Truncation cuts its text, never the template."
    )
    cache: bool = key(True, "Keep the tokenised data, and use it while nothing has changed.")
    cache_dir: str = key("", "Where it is kept. Unset, ~/.cache/jgrpo/data.")


@dataclass(frozen=True)
class RolloutConfig:
    engine: Literal["native", "vllm"] = key(
        "native", "What samples the responses: the trainer's own devices, or vLLM."
    )
    prompts_per_step: int = key(8, "Prompts in one step.", at_least=1)
    group_size: int = key(8, "Responses to each prompt; 1 is REINFORCE.", at_least=1, at_most=2**14)
    max_new_tokens: int = key(256, "The longest response, its EOS included.", at_least=1)
    temperature: float = key(1.0, "Divides the logits, in sampler and trainer alike.", above=0)
    top_p: float = key(1.0, "Keep the likeliest tokens up to this mass.", above=0, at_most=1)
    top_k: int = key(0, "Keep this many of the likeliest tokens; 0 keeps all.", at_least=0)
    stop: tuple = key((), "Strings that end a response, and stay in it. Repeat for several.")
    keep_special_tokens: bool = key(
        False, "Leave special tokens in a response's text, apart from the one that ends it."
    )
    slots: int = key(
        64, "Responses sampled at once, on all devices. Sets the KV cache's size.", at_least=1
    )


@dataclass(frozen=True)
class VllmConfig:
    urls: tuple = key(
        (), "http://HOST:PORT of a vllm serve. Repeat for several. Unset, jgrpo starts engines."
    )
    sync_dir: str = key(
        "", "A folder that the servers see at the same path, for the weights. Unset, WORKDIR/vllm."
    )
    sync_every: int = key(1, "Steps between sending the weights.", at_least=1)
    slots: int = key(512, "Responses that a server is given at once.", at_least=1)
    timeout: float = key(
        1800.0, "Seconds allowed for a group, for loading weights, or for starting.", above=0
    )
    retries: int = key(8, "The run stops if a request still fails after this many.", at_least=0)
    patience: float = key(300.0, "Seconds to wait for a server while there is none.", at_least=0)
    max_mismatch: float | None = key(
        None,
        "The mean difference of logprobs that the start-up check allows. Unset, 0.002 in float32 "
        "and else 0.1, over the temperature if that is below 1.",
        above=0,
    )
    executable: str = key("", "Path of vllm. Unset, the one beside this Python or on the PATH.")
    engines: int = key(1, "Engines to start.", at_least=1, at_most=2**8)
    tensor_parallel_size: int = key(1, "GPUs of each engine.", at_least=1)
    devices: str = key(
        "",
        "The engines' GPUs among the visible ones, such as 2,3. Unset, the last. The trainer gets "
        "the others, or shares these if there is no other.",
    )
    gpu_memory_utilization: float | None = key(
        None, "An engine's part of its GPUs. Unset, 0.9, or 0.3 if shared.", above=0, at_most=1
    )
    enforce_eager: bool = key(False, "No compiling or CUDA graphs: a quicker start, slower steps.")
    enable_prefix_caching: bool = key(True, "Compute a prompt once for its group.")
    args: str = key("", "More arguments for vllm serve, as a shell would split them.")


@dataclass(frozen=True)
class StreamConfig:
    async_steps: int = key(
        0, "How many steps ahead prompts may be sampled; 0 is synchronous.", at_least=0
    )
    inflight_updates: bool = key(
        False, "Let unfinished responses go on under new weights, and not wait for them to end."
    )
    max_staleness: int | None = key(
        None,
        "A response with a token that is more steps old starts again. Unset, none is too old.",
        at_least=0,
    )
    filter_equal_rewards: bool = key(
        True, "Leave out the groups whose rewards are all equal: their advantages are zero."
    )
    active_sampling: bool = key(
        False, "Draw more prompts in place of the groups that are left out."
    )
    max_refills: int = key(
        9, "Active sampling gives up after this many more steps' prompts.", at_least=1
    )
    no_resampling_pass_rate: float | None = key(
        None,
        "Leave a prompt out of later epochs once its mean reward is this share of the maximum.",
        above=0,
        at_most=1,
    )
    mask_truncated_completions: bool = key(
        False, "Do not train on responses that reach the limit. They stay in the baseline."
    )


@dataclass(frozen=True)
class CurriculumConfig:
    window: int = key(32, "Groups of a level from which its pass rate is measured.", at_least=1)
    rise_at: float = key(0.7, "A pass rate this high raises the level.", above=0, at_most=1)
    fall_below: float = key(0.1, "A lower pass rate lowers the level.", at_least=0, at_most=1)


@dataclass(frozen=True)
class AtroposConfig:
    url: str = key("", "http://HOST:PORT of an Atropos API, whose batches replace data.train.")
    timeout: float = key(1800.0, "Seconds to wait for a batch.", above=0)
    serve: bool = key(True, "Answer the environments' requests for completions, from the policy.")
    host: str = key("127.0.0.1", "Where. If JGRPO_API_KEY is set, requests must bring that key.")
    port: int = key(9004, "The port of those routes.", at_least=1, below=2**16)
    max_request_bytes: int = key(2**22, "The largest request that they take.", at_least=1024)


@dataclass(frozen=True)
class JetonConfig:
    reasoning: Literal["jetons", "written", "none"] = key(
        "jetons", "What jgrpo.jeton.train puts before the answer. The last two are baselines."
    )
    mode: Literal["span_only", "span_and_answer"] = key(
        "span_and_answer", "What an answer's tokens see: the think span, or the answer so far too."
    )
    solution_column: str = key("generated_solution", "It holds <think>reasoning</think>answer.")
    prompt_template: str = key("{problem}", "The user's message. Other braces stay as they are.")
    jeton_token: str = key("<jeton>", "It is added if the tokenizer lacks it.")
    tokens_per_jeton: int = key(64, "Tokens of reasoning that a jeton stands for.", at_least=1)
    effort_base: int = key(768, "Tokens of reasoning in each of the ten efforts.", at_least=1)
    effort: int = key(1, "The effort in evaluation.", at_least=1, at_most=10)
    max_seq_len: int = key(
        2048, "A row with a longer teacher or student is skipped.", at_least=8, at_most=2**19
    )
    alignment_weight: float = key(
        1.0, "Of the distance to the teacher's hidden states; 0 runs no teacher.", at_least=0
    )
    layers: str = key("all", "Those that are aligned: all, or numbers such as 10,20,-1.")
    distance: Literal["smooth_l1", "mse", "cosine"] = key("smooth_l1", "Between hidden states.")
    normalize: bool = key(True, "First divide both by the teacher's standard deviation.")
    batch_size: int = key(32, "Examples in a step.", at_least=1, at_most=2**16)
    shuffle_buffer: int = key(
        4096, "Rows that are shuffled together; 1 keeps order.", at_least=1, at_most=2**24
    )
    workers: int = key(
        0, "Processes that encode rows; 0 leaves it to the trainer.", at_least=0, at_most=2**10
    )


@dataclass(frozen=True)
class RewardConfig:
    function: object = key(
        "",
        "file.py:name of f(prompts, completions, completion_ids, **columns), which returns a "
        "number or None for each completion. Replaces the verifiers. Several add up: repeat the "
        "flag, or write 'a.py:right + a.py:short:weight=0.1,max_score=0'.",
    )
    verifier: str = key(
        "auto",
        "For the rows that name none: gsm8k, math, exact_match, ifeval, code and others. auto "
        "picks reasoning_gym for a task, ifeval for its rows, gsm8k for an answer that is a "
        "number, math for other mathematics, and short_answer for words.",
    )
    remap_verifier: str = key("", "old=new, for a verifier that rows name. Commas part several.")
    verifier_weight: float | None = key(
        None, "Weight of each verifier; 0 runs none. Unset, 1, or 0 with a function.", at_least=0
    )
    format: Literal["off", "add", "gate"] = key(
        "off", "For </think> and then an <answer> block: add a reward, or give none without."
    )
    format_weight: float = key(1.0, "What the format adds.", above=0)
    non_stop_penalty: float | None = key(
        None, "The whole reward of a response that reaches a limit. Unset, it is scored as usual."
    )
    length_scale: int = key(
        32768, "Tokens over which the verifiers of lengths fall from 1 to 0.", at_least=1
    )
    timeout: float = key(30.0, "Seconds allowed for a worker to score one group.", above=0)
    workers: int | None = key(
        None,
        "Groups that are scored at once, each in a process. Unset, 1; or 8 once the functions "
        "turn out to spend their time waiting.",
        at_least=1,
        at_most=2**10,
    )
    completions: Literal["auto", "messages", "text"] = key(
        "auto", "How a function is given prompts and completions; auto is as the row's prompt is."
    )
    max_score: float = key(1.0, "The value of a reward.function that counts as solved.")

    @property
    def functions(self) -> list[Function]:
        options = "weight", "max_score"
        return parse_functions(self.function, "reward.function", options=options, numbered=True)

    @property
    def weight_of_verifiers(self) -> float:
        return float(not self.functions) if self.verifier_weight is None else self.verifier_weight


@dataclass(frozen=True)
class CodeConfig:
    url: str = key("", "A service with /test_program. Unset, tests run in a sandbox here.")
    max_execution_time: float = key(1.0, "Seconds allowed for each test.", above=0)
    pass_rate_threshold: float = key(0.0, "A lower pass rate scores 0.", at_least=0, at_most=1)
    apply_perf_penalty: bool = key(False, "A pass counts as the share of its time that is left.")
    concurrency: int = key(32, "Requests to the service at once.", at_least=1)


@dataclass(frozen=True)
class SandboxConfig:
    kind: Literal["bubblewrap", "unsafe_none"] = key(
        "bubblewrap", "unsafe_none runs the model's code with your rights, files and network."
    )
    memory_mib: int = key(1024, "Address space of each process.", at_least=64)
    processes: int = key(4, "Processes and threads of a program.", at_least=1)
    output_bytes: int = key(2**20, "The most that it may print, or write to a file.", at_least=1024)
    concurrency: int | None = key(None, "Programs at once. Unset, half the cores.", at_least=1)


@dataclass(frozen=True)
class JudgeConfig:
    url: str = key("", "The base of an OpenAI-compatible API, as in https://HOST/v1.")
    model: str = key("", "The judge's name there.")
    key_variable: str = key("OPENAI_API_KEY", "The environment variable that holds the API key.")
    max_tokens: int = key(2048, "The judge's longest reply.", at_least=1)
    max_context_length: int = key(8192, "Its context. Longer texts lose their middles.", at_least=1)
    temperature: float = key(1.0, "The judge's.", at_least=0)
    timeout: float = key(60.0, "Seconds allowed for one reply.", above=0)
    retries: int = key(2, "Further tries after a failed or malformed reply.", at_least=0)
    concurrency: int = key(16, "Requests at once.", at_least=1)


@dataclass(frozen=True)
class RubricsConfig:
    evolve: bool = key(False, "Have the judge draw new rubrics from each group, for later visits.")
    max_active: int = key(5, "How many of a query's newest rubrics count.", at_least=1)
    cache_dir: str = key("", "A folder for a record of the responses and their new rubrics.")


PYTHON_TOOL = "python"


@dataclass(frozen=True)
class ToolsConfig:
    functions: object = key(
        "", "What the model may call: python, which is sandboxed, or file.py:name. ' + ' adds more."
    )
    syntax: Literal["template", "tags"] = key(
        "template", "Calls as the chat template writes them, or as <name>argument</name>."
    )
    max_calls: int = key(5, "Calls in a response. One more ends it, as truncated.", at_least=1)
    timeout: float = key(10.0, "Seconds allowed for a call.", above=0)
    workers: int = key(
        8, "Calls of your functions at once, each in a process.", at_least=1, at_most=2**10
    )
    mask_output: bool = key(
        True, "Do not train on the tools' output. It is attended to either way."
    )

    @property
    def parsed(self) -> list[Function]:
        return parse_functions(self.functions, "tools.functions", built_in=(PYTHON_TOOL,))


@dataclass(frozen=True)
class LossConfig:
    kind: Literal["grpo", "dapo", "dr_grpo", "gspo", "cispo"] = key(
        "dapo", "The method. It supplies the next four keys where they are unset."
    )
    clip_low: float | None = key(None, "Clip the ratio at 1 - clip_low.", at_least=0, at_most=1)
    clip_high: float | None = key(None, "Clip the ratio at 1 + clip_high.", at_least=0)
    denominator: Literal["token", "sequence", "constant"] | None = key(
        None,
        "Average over all tokens; within each response and then over responses; or over "
        "responses x rollout.max_new_tokens.",
    )
    advantages: Literal["standard", "centered"] | None = key(
        None, "Reward less the group's mean; standard also divides by the group's deviation."
    )
    advantage_eps: float = key(
        1e-8, "Added to that deviation. TRL's 1e-4 lets tiny differences count less.", above=0
    )
    kl_coef: float = key(
        0.0, "Weight of the KL term against the initial model, loaded only above 0.", at_least=0
    )
    kl_estimator: Literal["k1", "k2", "k3", "ratio_k1"] = key(
        "k3", "With d = log(policy / reference): d; d^2 / 2; exp(-d) - 1 + d; ratio x d."
    )
    importance_cap: float | None = key(
        None,
        "Weigh each token by min(trainer's / sampler's probability, cap); 0 does not. Unset, it "
        "is 2 with stream.async_steps or vLLM, and else 0.",
        at_least=0,
    )


@dataclass(frozen=True)
class OptimizerConfig:
    learning_rate: float = key(1e-6, "AdamW's peak learning rate.", at_least=0)
    schedule: Literal["constant", "linear", "cosine"] = key(
        "constant", "After the warm-up: stay, or fall to reach 0 after the last step."
    )
    warmup_steps: int = key(0, "Steps over which the rate rises to its peak.", at_least=0)
    weight_decay: float = key(0.0, "Decoupled decay of the weight matrices.", at_least=0)
    b1: float = key(0.9, "Decay of Adam's first moment.", at_least=0, below=1)
    b2: float = key(0.999, "Decay of Adam's second moment.", at_least=0, below=1)
    eps: float = key(1e-8, "Added to the root of Adam's second moment.", above=0)
    max_grad_norm: float = key(1.0, "Clip the gradient to this norm; 0 does not.", at_least=0)


@dataclass(frozen=True)
class TrainerConfig:
    minibatches: int = key(1, "Optimizer updates that a step's groups are dealt to.", at_least=1)
    epochs: int = key(1, "Passes over a step's mini-batches.", at_least=1)
    pack_length: int | None = key(
        None,
        "Tokens in a pack. Unset, it is chosen from the longest prompt and response.",
        at_least=2,
        at_most=2**19,
    )
    microbatch_size: int = key(
        1,
        "Packs on a device at once. Gradients accumulate over micro-batches.",
        at_least=1,
        at_most=2**12,
    )
    logit_chunk: int = key(256, "Tokens of a pack whose logits are held at once.", at_least=1)
    remat: bool = key(False, "Save memory by computing each layer again in the backward pass.")

    @property
    def is_on_policy(self) -> bool:
        """With one update a step, the policy that is trained is also the old one."""
        return self.minibatches * self.epochs == 1


@dataclass(frozen=True)
class EvalConfig:
    every: int = key(
        50, "Steps between evaluations, besides the first and the last; 0 for none.", at_least=0
    )
    max_new_tokens: int | None = key(
        None, "The longest response. Unset, rollout.max_new_tokens.", at_least=1
    )
    temperature: float = key(0.0, "0 is greedy.", at_least=0)
    top_p: float = key(1.0, "As rollout.top_p.", above=0, at_most=1)
    top_k: int = key(0, "As rollout.top_k.", at_least=0)
    samples: int = key(
        1, "Responses to each problem; the accuracy is their mean.", at_least=1, at_most=2**14
    )
    shuffle: bool = key(False, "A new order for each evaluation, and so other responses shown.")


@dataclass(frozen=True)
class CheckpointConfig:
    every: int = key(50, "Steps between checkpoints, besides the last; 0 for none.", at_least=0)
    keep: int = key(2, "How many of the newest checkpoints stay.", at_least=1)
    dir: str = key(
        "", "A folder or gs://BUCKET/PATH of this run's own. Unset, WORKDIR/checkpoints."
    )
    take_over: bool = key(
        False, "In a new workdir, go on in checkpoint.dir although the run's settings have changed."
    )


@dataclass(frozen=True)
class TracesConfig:
    enabled: bool = key(True, "Write every training response to traces/.")


@dataclass(frozen=True)
class TensorboardConfig:
    enabled: bool = key(True, "Write the metrics to tensorboard/ too.")


@dataclass(frozen=True)
class WandbConfig:
    project: str = key("", "Send the metrics and the settings to this Weights & Biases project.")
    entity: str = key("", "Its team or user. Unset, your default one.")
    name: str = key("", "The run's name there. Unset, the workdir's.")


@dataclass(frozen=True)
class ConsoleConfig:
    samples: int = key(
        2, "Responses shown at each evaluation; without one, every 10 steps.", at_least=0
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


@dataclass(frozen=True, kw_only=True)
class Config:
    seed: int = key(0, "Seeds the prompt order and the sampling.", at_least=0, below=2**32)
    num_steps: int | None = key(None, "The run's length in steps; 0 only evaluates.", at_least=0)
    num_epochs: int | None = key(
        None, "The run's length in passes over the data. With neither length set, 1.", at_least=1
    )
    deterministic: bool = key(
        False,
        "On a GPU, use XLA's deterministic ops; with tools, wait for each call. Slower, but a "
        "resume is exact to the bit.",
    )
    model: ModelConfig
    lora: LoraConfig
    mesh: MeshConfig
    hosts: HostsConfig
    data: DataConfig
    rollout: RolloutConfig
    vllm: VllmConfig
    stream: StreamConfig
    curriculum: CurriculumConfig
    atropos: AtroposConfig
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
    traces: TracesConfig
    tensorboard: TensorboardConfig
    wandb: WandbConfig
    console: ConsoleConfig
    export: ExportConfig
    profile: ProfileConfig

    @property
    def starts_vllm(self) -> bool:
        return self.rollout.engine == "vllm" and not self.vllm.urls

    @property
    def serves(self) -> bool:
        """Whether environments sample from the engine."""
        return bool(self.atropos.url) and self.atropos.serve

    @property
    def sync_every(self) -> int:
        """Steps between the engine's new weights."""
        return self.vllm.sync_every if self.rollout.engine == "vllm" else 1

    @property
    def lag(self) -> int:
        """The most steps by which a token can be behind the weights that are trained on it."""
        return self.stream.async_steps + self.sync_every - 1
