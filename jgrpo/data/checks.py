"""Which verifiers score a row, and whether its answer suits them."""

import re
from typing import Any

from jgrpo.data.formats import Fields
from jgrpo.data.messages import parse_cell
from jgrpo.data.problem import Check, Row
from jgrpo.data.report import Report, Tally
from jgrpo.errors import InputError
from jgrpo.rewards.verifiers import VERIFIERS, as_number, verify

_CODE = re.compile(r"\s*0\d")  # 007 is not the number 7, unless the user says so.
_WRITTEN_LIST = re.compile(r"""\[\s*["']""")
_LONGEST_LIKELY_ANSWER = 200  # Characters.


class Checker:
    """`forced` goes before the verifiers that rows name, and `default` after them."""

    def __init__(self, forced: str, default: str, report: Report) -> None:
        self._forced, self._default, self._report = forced, default, report
        self._tasks: set[str] = set()
        self._text_answers = Tally()  # Where `auto` found no number.
        self._has_numbers = False

    def checks(self, fields: Fields, row: Row) -> tuple[Check, ...]:
        """`row` is as it was read, before any transform."""
        checks = tuple(self._check(name, truth, row) for name, truth in self._pairs(fields))
        if checks[0].verifier == "reasoning_gym":
            if fields.columns.get("answer") != row.values["answer"]:
                raise InputError(
                    "a transform changed the answer, but the task's scorer knows only its own; "
                    "choose another verifier"
                )
        elif fields.doubt:
            self._report.notes.add(fields.doubt, row.origin)
        self._report.verifiers.add(" + ".join(check.verifier for check in checks), row.origin)
        return checks

    def finish(self) -> None:
        """A few words among numbers are often placeholders or typing slips."""
        if self._has_numbers:
            self._report.notes.counts.update(self._text_answers.counts)
            self._report.notes.first |= self._text_answers.first

    def _pairs(self, fields: Fields) -> list[tuple[str, Any]]:
        names, answer = fields.verifiers, fields.answer
        if isinstance(names, str) and isinstance(parsed := parse_cell(names), list):
            names = parsed
        if isinstance(answer, str) and (
            isinstance(names, list) or (names and _WRITTEN_LIST.match(answer))
        ):
            answer = parse_cell(answer)
        if not names:
            answer = answer[0] if isinstance(answer, list) and len(answer) == 1 else answer
            hinted = fields.data_source.rpartition("/")[2].lower()
            return [(self._forced or (hinted if hinted in VERIFIERS else self._default), answer)]
        names = names if isinstance(names, list) else [names]
        truths = answer if isinstance(answer, list) else [answer]
        if len(names) != len(truths):
            raise InputError(
                f"'dataset' names {len(names)} verifiers and 'ground_truth' has {len(truths)} "
                "answers; each verifier needs one"
            )
        names = [self._forced or str(name).strip().lower() for name in names]
        return list(zip(names, truths, strict=True))

    def _check(self, name: str, truth: Any, row: Row) -> Check:
        if name not in (*VERIFIERS, "auto"):
            raise InputError(
                f"there is no verifier {name!r}, only {', '.join(VERIFIERS)}; add :verifier=NAME "
                "to the source, or set reward.function"
            )
        if row.task and name in ("auto", "reasoning_gym"):
            entry = {"task": row.task.name, "options": row.task.options, "entry": row.values}
            if row.task.name not in self._tasks:
                verify("reasoning_gym", "", entry)
                self._tasks.add(row.task.name)
            return Check("reasoning_gym", entry)
        if truth is None or (isinstance(truth, str) and not truth.strip()):
            raise InputError(
                "there is no answer to verify against; add one, name its column in "
                "data.answer_column, or set reward.function"
            )
        if name == "auto" and as_number(truth) is not None and not _CODE.match(str(truth)):
            name, self._has_numbers = "gsm8k", True
        elif name == "auto":
            name = "exact_match"
            self._text_answers.add("answers that are text among numbers", row.origin)
        verify(name, "", truth)
        if name == "exact_match" and len(str(truth)) > _LONGEST_LIKELY_ANSWER:
            self._report.notes.add("long answers that a response must match exactly", row.origin)
        if name == "exact_match" and _WRITTEN_LIST.match(str(truth)):
            self._report.notes.add("answers written as a list, compared as text", row.origin)
        return Check(name, truth)
