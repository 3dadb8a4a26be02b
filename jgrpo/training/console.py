"""A run's console output: log messages, the progress bar, evaluations and sample responses."""

import contextlib
import itertools
import logging
import math
import sys
import time
from collections.abc import Callable, Iterator, Sequence

from tqdm import tqdm

from jgrpo.data.problem import Problem
from jgrpo.models.hf.tokenizer import Tokenizer
from jgrpo.rollout.scored import ScoredGroup, by_source
from jgrpo.system import hosts, log

_SECONDS_BETWEEN_LINES = 60
_FROM_LOGITS = {
    "loss": "loss {:.3f}",
    "token_accuracy": "token accuracy {:.1%}",
    "teacher_kl": "KL to the teacher {:.4f}",
}


class _AboveTheBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        is_warning = record.levelno >= logging.WARNING
        stream = sys.stderr if is_warning else sys.stdout
        text, encoding = "warning: " * is_warning + record.getMessage(), stream.encoding or "utf-8"
        tqdm.write(text.encode(encoding, "backslashreplace").decode(encoding), file=stream)
        stream.flush()


def show_messages(*, quiet: bool = False) -> None:
    """Prints jgrpo's log without breaking the progress bar. `quiet` hides all but errors."""
    if not all(isinstance(handler, _AboveTheBar) for handler in log.handlers):
        return  # The user's program has installed a handler, so leave the logger alone.
    log.handlers, log.propagate = [_AboveTheBar()], False
    log.setLevel(logging.ERROR if quiet else log.level or logging.INFO)


def _is_not_orbax_error(record: logging.LogRecord) -> bool:
    return record.levelno < logging.ERROR or "orbax" not in record.pathname + record.getMessage()


@contextlib.contextmanager
def quiet_orbax() -> Iterator[None]:
    """Hides the traceback that Orbax prints for each failed array. jgrpo reports the cause once.

    Orbax closes its event loop at the first failed write, while TensorStore's threads still report
    to it. No caller can catch what they raise, so Python hands that to `sys.unraisablehook`.
    """

    def on_unraisable(event: "sys.UnraisableHookArgs") -> None:
        if event.exc_type is not RuntimeError or str(event.exc_value) != "Event loop is closed":
            usual(event)

    for name in ("absl", "asyncio"):  # Never removed: garbage collection logs failed tasks later.
        logging.getLogger(name).addFilter(_is_not_orbax_error)  # noqa: TID251
    usual, sys.unraisablehook = sys.unraisablehook, on_unraisable
    try:
        yield
    finally:
        sys.unraisablehook = usual


class ProgressBar:
    """Shows progress and the time left: a bar on a terminal, otherwise a log line per step."""

    def __init__(self, step: int, num_steps: int) -> None:
        self._is_terminal = sys.stderr.isatty() and hosts.is_leader()
        self._start, self._seconds = step, 0.0
        self._bar = tqdm(
            initial=step,
            total=num_steps,
            unit="step",
            smoothing=0,
            dynamic_ncols=True,
            disable=not self._is_terminal or step >= num_steps,
        )

    def step(self, step: int, last: int, summary: str, seconds: float) -> None:
        self._bar.set_postfix_str(summary, refresh=False)
        self._bar.total = last
        self._bar.update()
        self._seconds += seconds
        if not self._is_terminal:
            left = tqdm.format_interval(self._seconds / (step - self._start) * (last - step))
            took = f"{seconds:.1f} s, ETA {left}"
            log.info("step %d/%d: %s, %s", step, last, summary, took)

    def close(self) -> None:
        self._bar.close()


@contextlib.contextmanager
def counting_problems(total: int) -> Iterator[Callable[[int], None]]:
    """Yields a function that shows how many problems are answered, as a bar or as log lines."""
    is_terminal, logged_at = sys.stderr.isatty() and hosts.is_leader(), time.monotonic()

    def show(done: int) -> None:
        nonlocal logged_at
        bar.update(done - bar.n)
        if not is_terminal and time.monotonic() - logged_at >= _SECONDS_BETWEEN_LINES:
            logged_at = time.monotonic()
            log.info("answered %d of %d problems", done, total)

    bar = tqdm(total=total, unit="problem", smoothing=0, leave=False, disable=not is_terminal)
    with bar:
        yield show


def _excerpt(text: str, limit: int = 160) -> str:
    """Shortens `text`, and quotes it so that control characters cannot act on the terminal."""
    return repr(text if len(text) <= limit else f"{text[: limit // 2]} ... {text[-limit // 2 :]}")


def show_evaluation(
    step: int, metrics: dict[str, float], groups: Sequence[ScoredGroup], samples: int
) -> None:
    sources = by_source(groups)
    if "eval/accuracy" in metrics:
        accuracy = f"{metrics['eval/accuracy']:.1%}"
        log.info("step %d: accuracy %s on %d held-out problems", step, accuracy, len(groups))
        warn_of_unscored(metrics["eval/unscored"])
        for name, subset in sources.items() if len(sources) > 1 else ():
            accuracy = f"{metrics[f'eval/source/{name}/accuracy']:.1%}"
            log.info("  %s: %s on %d", name, accuracy, len(subset))
    if figures := _from_logits(metrics, "eval/"):
        log.info("step %d: held-out %s", step, figures)
        prefixes = {key.rpartition("/")[0] for key in metrics if key.startswith("eval/source/")}
        lines = {p: text for p in sorted(prefixes) if (text := _from_logits(metrics, f"{p}/"))}
        for prefix, text in lines.items() if len(lines) > 1 else ():
            log.info("  %s: %s", prefix.removeprefix("eval/source/"), text)
    show_samples(groups[:samples])


def _from_logits(metrics: dict[str, float], prefix: str) -> str:
    found = ((form, metrics.get(prefix + name)) for name, form in _FROM_LOGITS.items())
    return ", ".join(form.format(value) for form, value in found if value is not None)


def warn_of_unscored(count: float) -> None:
    if count:
        log.warning("%d responses got no reward, and count as wrong", count)


def show_samples(groups: Sequence[ScoredGroup]) -> None:
    for problem, responses, rewards, *_ in groups:
        prompt = (
            problem.prompt if isinstance(problem.prompt, str) else problem.prompt[-1]["content"]
        )
        log.info("  %s", _excerpt(prompt))
        reward = "no reward" if math.isnan(rewards[0]) else f"reward {rewards[0]:g}"
        log.info("    -> %s (%s)", _excerpt(responses[0].text), reward)


def show_examples(problems: Sequence[Problem], tokenizer: Tokenizer) -> None:
    """Shows which parts of these rows supervised training learns."""
    for problem in problems:
        log.info("%s, with + before what is trained on:", problem.origin)
        for example in problem.examples:
            pairs = zip(example.tokens, example.is_trained, strict=True)
            for is_trained, run in itertools.groupby(pairs, lambda pair: pair[1]):
                text = tokenizer.decode([token for token, _ in run], special_tokens=True)
                log.info("  %s %s", "+" if is_trained else " ", _excerpt(text))
