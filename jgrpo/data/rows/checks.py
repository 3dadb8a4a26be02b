"""Which verifiers score a row, and whether its answer suits them."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from jgrpo.config.sections.rewards import RewardConfig
from jgrpo.data.accounting import Report, Tally
from jgrpo.data.problem import Check, Row, as_messages
from jgrpo.data.rows.formats import Fields
from jgrpo.rewards.verifiers import table
from jgrpo.rewards.verifiers.answers.extraction import alternatives, parse_cell
from jgrpo.rewards.verifiers.answers.numbers import as_number
from jgrpo.rewards.verifiers.answers.values import choose_verifier
from jgrpo.rewards.verifiers.table import VERIFIERS
from jgrpo.system import InputError

_VALUES = re.compile(r"-?[\d.]+(?:, *-?[\d.]+)+")
_LONGEST_LIKELY_ANSWER = 200  # Characters.
_GUARDED = "ifeval_guarded"


class Choice(NamedTuple):
    """The run's verifier settings: `reward.verifier` and `reward.remap_verifier`."""

    default: str
    remap: dict[str, str]

    @classmethod
    def of(cls, config: RewardConfig) -> "Choice | None":
        """Reads and checks the settings. Returns None if no verifier runs."""
        pairs = re.findall(r"([^=,\s]+)\s*=\s*([^=,\s]+)", config.remap_verifier.lower())
        for name in {config.verifier, *dict(pairs).values()} - {"auto"}:
            table.named(name)
        return cls(config.verifier, dict(pairs)) if config.weight_of_verifiers else None


class Checker:
    """Picks each row's verifiers: `forced` if set, or those the row names, or the default."""

    def __init__(self, forced: str, choice: Choice, report: Report) -> None:
        self._forced, self._report = forced, report
        self._default, self._remap = choice
        self._tasks: dict[str, str] = {}  # The verifier of each gym task.
        self._text_answers = Tally()  # Rows for which `auto` chose `short_answer`.
        self._has_numbers = False

    def checks(self, fields: Fields, row: Row) -> tuple[Check, ...]:
        """Returns a row's verifiers with their ground truths. `row` is the untransformed row."""
        checks = tuple(self._check(name, truth, row) for name, truth in self._pairs(fields))
        if checks[0].verifier.startswith("reasoning_gym"):
            if fields.columns.get("answer") != row.values["answer"]:
                raise InputError(
                    "a transform changed the answer, but the task's scorer knows only its own; "
                    "choose another verifier"
                )
        elif fields.doubt and not VERIFIERS[checks[0].verifier].takes_whole:
            self._report.notes.add(fields.doubt, row.origin)
        self._report.verifiers.add(" + ".join(check.verifier for check in checks), row.origin)
        return checks

    def finish(self) -> None:
        """Warns of text answers among numeric ones, which are often placeholders or typos."""
        if self._has_numbers:
            self._report.notes.counts.update(self._text_answers.counts)
            self._report.notes.first |= self._text_answers.first

    def _pairs(self, fields: Fields) -> list[tuple[str, Any]]:
        names = parse_cell(fields.verifiers)
        if isinstance(names, list) and names:
            answer = parse_cell(fields.whole_answer)
            truths = answer if isinstance(answer, list) else [answer]
            names = [self._named(name) for name in names]
            if len(names) == 1 and (len(truths) != 1 or not isinstance(answer, list)):
                return [(names[0], self._truth(names[0], fields, is_named=True))]
            if len(names) != len(truths):
                raise InputError(
                    f"'dataset' names {len(names)} verifiers and 'ground_truth' has {len(truths)} "
                    "answers; each verifier needs one"
                )
            return list(zip(names, truths, strict=True))
        if names:
            name = self._named(fields.verifiers)
        else:
            hint = self._named(fields.data_source.rpartition("/")[2])
            name = hint if self._forced or hint in VERIFIERS else self._default
        if name in ("auto", "ifeval", _GUARDED) and fields.columns.get("instruction_id_list"):
            return [_instructions(name, fields)]
        return [(name, self._truth(name, fields, is_named=bool(names)))]

    def _named(self, name: Any) -> str:
        name = str(name).strip().lower()
        return self._forced or self._remap.get(name, name)

    def _truth(self, name: str, fields: Fields, *, is_named: bool) -> Any:
        if name in VERIFIERS and VERIFIERS[name].takes_whole:
            return fields.whole_answer
        if isinstance(fields.answer, str) and not is_named:
            return fields.answer
        answers = alternatives(fields.answer)
        return answers if len(answers) > 1 else answers[0]

    def _check(self, name: str, truth: Any, row: Row) -> Check:
        if name not in (*VERIFIERS, "auto"):
            raise InputError(
                f"there is no verifier {name!r}, only {', '.join(VERIFIERS)}; set "
                "reward.remap_verifier, add :verifier=NAME to the source, or set reward.function"
            )
        if row.task and name in ("auto", "reasoning_gym"):
            if row.task.experiment:
                entry = {"experiment": row.task.experiment, "entry_id": row.values["entry_id"]}
                return Check(table.REMOTE_GYM, entry)
            entry = {"task": row.task.name, "options": row.task.options, "entry": row.values}
            if row.task.name not in self._tasks:
                self._tasks[row.task.name] = table.contained("reasoning_gym", entry)
            return Check(self._tasks[row.task.name], entry)
        is_missing = truth is None or (isinstance(truth, str) and not truth.strip())
        if is_missing and not (name in VERIFIERS and VERIFIERS[name].takes_whole):
            raise InputError(
                "there is no answer to verify against; add one, name its column in "
                "data.answer_column, or set reward.function"
            )
        if is_auto := name == "auto":
            name = choose_verifier(truth)
        table.read(name, truth)
        if is_auto:
            self._has_numbers |= name == "gsm8k"
            if name == "short_answer":
                self._text_answers.add("answers that are text among numbers", row.origin)
        for note in _doubts(name, truth):
            self._report.notes.add(note, row.origin)
        return Check(name, truth)


def _instructions(name: str, fields: Fields) -> tuple[str, Any]:
    """Returns the verifier and the ground truth of a row that has IFEval's columns."""
    truth = {column: fields.columns.get(column) for column in ("instruction_id_list", "kwargs")}
    if name != _GUARDED:
        return "ifeval", truth
    prompt = as_messages(fields.prompt)[-1]["content"]
    return name, truth | {"prompt": prompt, "topic": fields.columns.get("topic")}


def _doubts(name: str, truth: Any) -> Iterator[str]:
    """Yields a warning if the verifier may read this answer differently than the user intends."""
    if name not in ("gsm8k", "math", "short_answer", "exact_match"):
        return
    answers = alternatives(truth)
    if name == "exact_match" and isinstance(truth, str) and answers != [truth]:
        yield "answers written as a list, compared as text"
    elif len(answers) > 1:
        yield "answers that are lists, of which any one entry is right"
    elif name == "math" and _VALUES.fullmatch(str(truth)) and as_number(truth) is None:
        yield "answers with several numbers, right in any order unless the verifier is exact_match"
    elif len(str(truth)) > _LONGEST_LIKELY_ANSWER:
        yield "long answers that a response must match as a whole"
