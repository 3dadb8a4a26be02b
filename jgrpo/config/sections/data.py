"""The keys for where the prompts come from, and how they are formatted for the model."""

from dataclasses import dataclass
from typing import Literal

from jgrpo.config.keys import key


@dataclass(frozen=True)
class DataConfig:
    train: object = key(
        "",
        "A file, pattern or folder of JSONL, JSON, CSV, TSV or Parquet; hf:OWNER/NAME; "
        "gym:TASK; generated:instructions; or traces:WORKDIR. Options follow a colon, and ' + ' "
        "mixes sources: 'a.csv:fraction=0.5 + hf:openai/gsm8k:subset=main,count=1000'.",
    )
    eval: object = key("", "Held-out problems, given like data.train. Empty turns evaluation off.")
    prompt_column: str = key("", "If unset, the column prompt, question, problem or messages.")
    answer_column: str = key(
        "", "If unset, the column reward_model.ground_truth, ground_truth, answer or solution."
    )
    unusable_rows: Literal["error", "drop"] = key(
        "error", "A row with no usable prompt or answer stops the run, or is dropped and counted."
    )
    transform: tuple = key(
        (), "file.py:name of f(row), which returns the row or None to drop it. Repeat for several."
    )
    chat_template: str = key(
        "", "A Jinja file or text that replaces the model's template; none for plain text."
    )
    chat_template_kwargs: str = key("", "The template's variables, like enable_thinking=false.")
    templated: Literal["keep", "wrap"] | None = key(
        None,
        "What to do with a prompt that is already templated: keep it as it is, or wrap it in a "
        "user turn like any other. If unset, keep; a resumed run keeps its earlier behaviour.",
    )
    date: str = key(
        "", "YYYY-MM-DD, for a chat template that shows the date. If unset, the run's first day."
    )
    system_prompt: str = key("", "A system message for the prompts that have none.")
    system_prompt_file: str = key("", "A file with the text of data.system_prompt.")
    system_role: Literal["system", "developer", "user"] = key(
        "system", "The system prompt's role; user prepends it to the first user message."
    )
    replace_system_prompt: bool = key(False, "Also replace a row's own system message.")
    max_prompt_tokens: int = key(512, "The longest prompt, template included.", at_least=1)
    overlong: Literal["drop", "truncate_left", "truncate_right", "error"] = key(
        "drop", "What happens to a longer prompt. Truncation cuts its text, never the template."
    )
    cache: bool = key(True, "Cache the tokenised data, and reuse it while nothing has changed.")
    cache_dir: str = key("", "The folder of that cache. If unset, ~/.cache/jgrpo/data.")


@dataclass(frozen=True)
class CurriculumConfig:
    window: int = key(32, "Groups over which a level's pass rate is measured.", at_least=1)
    rise_at: float = key(0.7, "A pass rate this high raises the level.", above=0, at_most=1)
    fall_below: float = key(0.1, "A pass rate below this lowers the level.", at_least=0, at_most=1)


@dataclass(frozen=True)
class AtroposConfig:
    url: str = key("", "http://HOST:PORT of an Atropos API, whose batches replace data.train.")
    timeout: float = key(1800.0, "Seconds to wait for a batch.", above=0)
    serve: bool = key(True, "Serve the policy's completions to the environments.")
    host: str = key(
        "127.0.0.1", "The address to serve on. If JGRPO_API_KEY is set, requests must send it."
    )
    port: int = key(9004, "The port to serve completions on.", at_least=1, below=2**16)
    max_request_bytes: int = key(2**22, "The largest request that is accepted.", at_least=1024)


@dataclass(frozen=True)
class SftConfig:
    completion_column: str = key(
        "", "The reply to each prompt. If unset, the column completion, or else messages."
    )
    max_tokens: int = key(
        2048, "The longest conversation; see data.overlong.", at_least=2, at_most=2**19
    )
    batch_size: int = key(32, "Rows in a step.", at_least=1, at_most=2**16)


@dataclass(frozen=True)
class JetonConfig:
    reasoning: Literal["jetons", "written", "none"] = key(
        "jetons",
        "What jgrpo.jeton.train puts before the answer: jetons (copies of one placeholder token), "
        "or as baselines the written reasoning or nothing.",
    )
    mode: Literal["span_only", "span_and_answer"] = key(
        "span_and_answer", "What answer tokens attend to: the think span, or the answer so far too."
    )
    solution_column: str = key("generated_solution", "Column with <think>reasoning</think>answer.")
    prompt_template: str = key("{problem}", "The user message; only {problem} is substituted.")
    jeton_token: str = key("<jeton>", "The jeton's text. It is added if the tokenizer lacks it.")
    tokens_per_jeton: int = key(64, "Tokens of reasoning that a jeton stands for.", at_least=1)
    effort_base: int = key(768, "Tokens of reasoning per effort level (1 to 10).", at_least=1)
    effort: int = key(1, "The effort level used in evaluation.", at_least=1, at_most=10)
    max_seq_len: int = key(
        2048, "Skip a row whose teacher or student sequence is longer.", at_least=8, at_most=2**19
    )
    alignment_weight: float = key(
        1.0, "Weight of the distance to the teacher's hidden states; 0 runs no teacher.", at_least=0
    )
    layers: str = key("all", "The layers to align: all, or numbers such as 10,20,-1.")
    distance: Literal["smooth_l1", "mse", "cosine"] = key(
        "smooth_l1", "How the student's hidden states are compared with the teacher's."
    )
    normalize: bool = key(True, "Divide both hidden states by the teacher's standard deviation.")
    batch_size: int = key(32, "Examples in a step.", at_least=1, at_most=2**16)
    shuffle_buffer: int = key(
        4096, "Rows that are shuffled together; 1 keeps their order.", at_least=1, at_most=2**24
    )
    workers: int = key(
        0, "Processes that encode rows; with 0, the trainer does.", at_least=0, at_most=2**10
    )
