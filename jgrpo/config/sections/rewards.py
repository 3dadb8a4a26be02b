"""The keys for how responses are scored."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from jgrpo.config.functions import Function, parse_functions
from jgrpo.config.keys import key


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
        "The verifier of rows that name none: gsm8k, math, exact_match, ifeval, code and others. "
        "auto picks reasoning_gym for gym tasks, ifeval for IFEval rows, gsm8k for a numeric "
        "answer, math for other mathematics, and short_answer for words.",
    )
    remap_verifier: str = key("", "Replace verifiers that rows name: old=new,old2=new2.")
    verifier_weight: float | None = key(
        None, "Each verifier's weight; 0 runs none. If unset, 1, or 0 with a function.", at_least=0
    )
    format: Literal["off", "add", "gate"] = key(
        "off",
        "Check that a response has </think> and then an <answer> block. add rewards that format; "
        "gate gives no reward without it.",
    )
    format_weight: float = key(1.0, "The reward that reward.format=add gives.", above=0)
    non_stop_penalty: float | None = key(
        None, "Replaces the reward of a truncated response. If unset, it is scored as usual."
    )
    overlong_buffer: int = key(
        0,
        "DAPO's soft length penalty, in training only: it grows over this many last tokens of "
        "rollout.max_new_tokens. 0 turns it off.",
        at_least=0,
    )
    overlong_penalty: float = key(1.0, "That penalty at rollout.max_new_tokens.", above=0)
    progress_weight: float = key(
        0.0,
        "Also score a response after each token, and add the changes to the advantages of the "
        "tokens that caused them, with this weight. Needs ifeval_guarded. 0 turns it off.",
        at_least=0,
    )
    progress_discount: float = key(
        0.8, "Each earlier token gets this share of the next one's credit.", at_least=0, at_most=1
    )
    length_scale: int = key(
        32768, "Tokens off target at which a length verifier's score has fallen to 0.", at_least=1
    )
    timeout: float = key(30.0, "Seconds allowed for a worker to score one group.", above=0)
    workers: int | None = key(
        None,
        "Worker processes, each scoring one group at a time. If unset, 1, rising to 8 if the "
        "reward functions spend their time waiting.",
        at_least=1,
        at_most=2**10,
    )
    completions: Literal["auto", "messages", "text"] = key(
        "auto", "The form of a function's prompts and completions; auto follows the row's prompt."
    )
    max_score: float = key(1.0, "The value of a reward.function that counts as solved.")

    @property
    def functions(self) -> list[Function]:
        options = "weight", "max_score"
        return parse_functions(self.function, "reward.function", options=options, numbered=True)

    @property
    def format_bonus(self) -> float:
        """What the right format adds to a reward."""
        return self.format_weight if self.format == "add" else 0.0

    @property
    def is_absent(self) -> bool:
        """Whether nothing gives a reward, which only a teacher or supervised training allows."""
        has_terms = self.functions or self.weight_of_verifiers
        return not (has_terms or self.format == "add" or self.non_stop_penalty is not None)

    @property
    def weight_of_verifiers(self) -> float:
        return float(not self.functions) if self.verifier_weight is None else self.verifier_weight


@dataclass(frozen=True)
class CodeConfig:
    url: str = key("", "A service with /test_program. If unset, tests run in a local sandbox.")
    max_execution_time: float = key(1.0, "Seconds allowed for each test.", above=0)
    pass_rate_threshold: float = key(0.0, "A lower pass rate scores 0.", at_least=0, at_most=1)
    apply_perf_penalty: bool = key(False, "Count a passed test as 1 - its time / the time limit.")
    concurrency: int = key(32, "Concurrent requests to the service.", at_least=1)


@dataclass(frozen=True)
class SandboxConfig:
    kind: Literal["bubblewrap", "unsafe_none"] = key(
        "bubblewrap", "unsafe_none runs the model's code with your rights, files and network."
    )
    memory_mib: int = key(1024, "Address space of each process.", at_least=64)
    processes: int = key(4, "The most processes and threads in a program.", at_least=1)
    output_bytes: int = key(2**20, "Limit on printed output and on each file.", at_least=1024)
    concurrency: int | None = key(None, "Programs at once. If unset, half the cores.", at_least=1)


@dataclass(frozen=True)
class JudgeConfig:
    url: str = key("", "The base of an OpenAI-compatible API, as in https://HOST/v1.")
    model: str = key("", "The judge model's name in that API.")
    key_variable: str = key("OPENAI_API_KEY", "The environment variable that holds the API key.")
    max_tokens: int = key(2048, "The judge's longest reply.", at_least=1)
    max_context_length: int = key(
        8192, "The judge's context, in tokens. Longer texts are cut in the middle.", at_least=1
    )
    temperature: float = key(1.0, "The judge's sampling temperature.", at_least=0)
    timeout: float = key(60.0, "Seconds allowed for one reply.", above=0)
    retries: int = key(2, "Retries after a failed or malformed reply.", at_least=0)
    concurrency: int = key(16, "Concurrent requests to the judge.", at_least=1)


@dataclass(frozen=True)
class RubricsConfig:
    evolve: bool = key(
        False, "Have the judge derive rubrics from each group, for the prompt's later groups."
    )
    max_active: int = key(5, "How many of a prompt's newest rubrics are used.", at_least=1)
    cache_dir: str = key("", "A folder for a record of the responses and their new rubrics.")


class ScoringConfig(NamedTuple):
    """All the sections that verifiers and reward functions read."""

    reward: RewardConfig
    code: CodeConfig
    sandbox: SandboxConfig
    judge: JudgeConfig
    rubrics: RubricsConfig
