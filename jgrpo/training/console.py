"""What a run shows while it goes."""

import logging
import sys
from collections.abc import Sequence

from tqdm import tqdm

from jgrpo.rollout.scoring import ScoredGroup

log = logging.getLogger(__name__)


class _AboveTheBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        is_warning = record.levelno >= logging.WARNING
        stream = sys.stderr if is_warning else sys.stdout
        text, encoding = "warning: " * is_warning + record.getMessage(), stream.encoding or "utf-8"
        tqdm.write(text.encode(encoding, "backslashreplace").decode(encoding), file=stream)
        stream.flush()


def show_messages() -> None:
    """Prints jgrpo's log without breaking the progress bar."""
    logger = logging.getLogger("jgrpo")
    logger.handlers, logger.propagate = [_AboveTheBar()], False
    logger.setLevel(logging.INFO)


class Progress:
    """A bar with the time left on a terminal; elsewhere, the same as a line for each step."""

    def __init__(self, step: int, num_steps: int) -> None:
        self._is_terminal = sys.stderr.isatty()
        self._start, self._total, self._seconds = step, num_steps, 0.0
        self._bar = tqdm(
            initial=step,
            total=num_steps,
            unit="step",
            smoothing=0,
            dynamic_ncols=True,
            disable=not self._is_terminal or step >= num_steps,
        )

    def step(self, step: int, metrics: dict[str, float]) -> None:
        summary = (
            f"reward {metrics['reward/mean']:.3f}, length {metrics['response/mean_length']:.1f}, "
            f"grad norm {metrics['grad_norm']:.2f}"
        )
        self._bar.set_postfix_str(summary, refresh=False)
        self._bar.update()
        self._seconds += metrics["time/step"]
        if not self._is_terminal:
            left = tqdm.format_interval(self._seconds / (step - self._start) * (self._total - step))
            took = f"{metrics['time/step']:.1f} s, ETA {left}"
            log.info("step %d/%d: %s, %s", step, self._total, summary, took)

    def close(self) -> None:
        self._bar.close()


def _excerpt(text: str, limit: int = 160) -> str:
    """Quoted, so that a model's control characters cannot act on the terminal."""
    return repr(text if len(text) <= limit else f"{text[: limit // 2]} ... {text[-limit // 2 :]}")


def show_samples(groups: Sequence[ScoredGroup]) -> None:
    for problem, responses, rewards, _ in groups:
        prompt = (
            problem.prompt if isinstance(problem.prompt, str) else problem.prompt[-1]["content"]
        )
        log.info("  %s", _excerpt(prompt))
        log.info("    -> %s (reward %g)", _excerpt(responses[0].text), rewards[0])
