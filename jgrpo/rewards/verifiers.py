"""Built-in checks of a response against its ground truth, each from 0 to 1."""

import functools
import inspect
import pickle
import re
import unicodedata
from collections.abc import Callable
from fractions import Fraction
from typing import Any

from jgrpo.errors import InputError

# A minus right after a digit, a letter or a bracket is an operator or a hyphen, not a sign.
_NUMBER = re.compile(
    r"(?:(?<![\w)\]])(?P<sign>-)(?:\\?\$)?)?"
    r"(?P<digits>(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)",
    re.ASCII,
)
_EXPONENT = re.compile(r"-?\d(\.\d{1,99})?[eE][+-]\d{1,3}", re.ASCII)  # A spreadsheet's.
_MAX_DIGITS = 1000
# The quotes and dashes that word processors put in place of the typed ones.
_AS_TYPED = str.maketrans("\u2018\u2019\u201c\u201d\u2013\u2014\u2212", "''\"\"---")
# What the scorers that evaluate or parse a response as code have in their source.
_RUNS_CODE = re.compile(r"(?<![\w.])(eval|exec)\(|\bsympy\b|\bparse_expr\b|\bsympify\b")


def _plain(text: str) -> str:
    return text.replace("\N{MINUS SIGN}", "-").replace("{,}", ",")


def _without_dollars(text: str) -> str:
    """`$x$` is `x`."""
    match = re.fullmatch(r"(\$\$?)([^$]+)\1", text.strip())
    return (match[2] if match else text).strip()


def _value(match: re.Match[str] | None) -> Fraction | None:
    if match is None or len(match["digits"]) > _MAX_DIGITS:
        return None
    return Fraction((match["sign"] or "") + match["digits"].replace(",", ""))


def as_number(answer: Any) -> Fraction | None:
    """The value of an answer that is one number, such as `1,000`, `$5` or `... #### 18`."""
    if isinstance(answer, float):  # Its text may have an exponent.
        return Fraction(str(answer)) if abs(answer) < float("inf") else None
    text = _without_dollars(_plain(str(answer)).rpartition("####")[2]).removeprefix("$")
    return Fraction(text) if _EXPONENT.fullmatch(text) else _value(_NUMBER.fullmatch(text))


def last_boxed(text: str) -> str | None:
    """What the last `\\boxed{...}` holds."""
    _, found, rest = text.replace("\\fbox", "\\boxed").rpartition("\\boxed")
    if not found:
        return None
    if not (rest := rest.lstrip()).startswith("{"):  # As in `$\boxed 2$`.
        return rest.partition("$")[0].strip() if "$" in rest else None
    rest = rest[1:]
    depth = 1
    for brace in re.finditer(r"\\.|[{}]", rest):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return rest[: brace.start()].strip()
    return None


def _last_number(response: str, ground_truth: Any) -> float:
    expected = as_number(ground_truth)
    if expected is None:
        raise InputError(f"the gsm8k verifier needs a number as the answer, not {ground_truth!r}")
    matches = list(_NUMBER.finditer(_plain(response)))
    return float(bool(matches) and _value(matches[-1]) == expected)


def _final_answer(response: str) -> str:
    """The last `<answer>` block if there is one, or else the whole response."""
    before, closed, _ = response.rpartition("</answer>")
    _, opened, answer = before.rpartition("<answer>")
    return (answer if opened and closed else response).strip()


def _normalised(text: str) -> str:
    text = unicodedata.normalize("NFC", text).translate(_AS_TYPED)
    return _without_dollars(" ".join(text.casefold().split()).removesuffix("."))


def _exact_match(response: str, ground_truth: Any) -> float:
    is_value = isinstance(ground_truth, str | int) or as_number(ground_truth) is not None
    if not is_value or not _normalised(str(ground_truth)):
        raise InputError(f"the exact_match verifier needs text as the answer, not {ground_truth!r}")
    answer = _final_answer(response)
    given = {_normalised(answer), _normalised(last_boxed(answer) or "")}
    return float(_normalised(str(ground_truth)) in given)


@functools.lru_cache(maxsize=16)
def _gym_scorer(pickled_task: bytes) -> Callable[[str, dict[str, Any]], float]:
    import reasoning_gym  # A second's import, which the other verifiers' workers are spared.

    name, options = pickle.loads(pickled_task)
    scorer = reasoning_gym.create_dataset(name, **options).score_answer
    source = inspect.getsource(inspect.getmodule(scorer) or scorer)
    if name == "composite" or _RUNS_CODE.search(source):
        raise InputError(
            f"reasoning-gym's scorer for {name} may run the model's text as code, and jgrpo has "
            "no sandbox for that; set reward.verifier to gsm8k or exact_match, or use "
            "reward.function"
        )
    return scorer


def _reasoning_gym(response: str, ground_truth: Any) -> float:
    if not isinstance(ground_truth, dict) or ground_truth.keys() != {"task", "options", "entry"}:
        raise InputError("the reasoning_gym verifier scores only the problems of a gym: task")
    scorer = _gym_scorer(pickle.dumps((ground_truth["task"], ground_truth["options"])))
    return float(scorer(_final_answer(response), ground_truth["entry"]))


VERIFIERS = {"gsm8k": _last_number, "exact_match": _exact_match, "reasoning_gym": _reasoning_gym}


def verify(name: str, response: str, ground_truth: Any) -> float:
    """Scores one response from 0 to 1. Raises `ValueError` if `ground_truth` does not suit."""
    if name not in VERIFIERS:
        raise InputError(f"unknown verifier {name!r}; there are {', '.join(VERIFIERS)}")
    return VERIFIERS[name](response, ground_truth)
