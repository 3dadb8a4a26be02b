"""Reads a row's instructions, and checks a response against them strictly or loosely."""

import itertools
from typing import Any, NamedTuple

from jgrpo.rewards.verifiers.answers.extraction import answer_text, parse_cell
from jgrpo.rewards.verifiers.ifeval.kinds import INSTRUCTIONS
from jgrpo.system import InputError

_ACCEPTED: dict[Any, Any] = {int: int | float, list[str]: list}  # Tables may store ints as floats.


class Instruction(NamedTuple):
    kind: str
    arguments: dict[str, Any]

    def is_obeyed(self, text: str) -> bool:
        """An empty text obeys no instruction, not even `no_comma`."""
        return bool(text and INSTRUCTIONS[self.kind](text, **self.arguments))

    def is_loosely_obeyed(self, text: str) -> bool:
        """Whether the text obeys, with or without its first line, its last and its asterisks."""
        lines = text.split("\n")
        cuts = ("\n".join(lines[a:b]) for a, b in itertools.product([0, 1], [None, -1]))
        return any(self.is_obeyed(x.strip()) for cut in cuts for x in (cut, cut.replace("*", "")))


def _instruction(name: str, arguments: dict[str, Any] | None) -> Instruction:
    if name not in INSTRUCTIONS:
        raise InputError(f"knows no instruction {name!r}; it has IFEval's {len(INSTRUCTIONS)}")
    try:
        # A table gives all instructions the same fields, with None in those that do not apply.
        given = {key: value for key, value in (arguments or {}).items() if value is not None}
        for key, value in given.items():
            kind = INSTRUCTIONS[name].__annotations__.get(key, object)
            if not isinstance(value, _ACCEPTED.get(kind) or kind) or value in ("", []):
                raise ValueError(f"{key} is {value!r}")
        (instruction := Instruction(name, given)).is_obeyed("1")
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise InputError(f"cannot use {name} with {arguments!r:.200}: {error}") from error
    return instruction


def read_instructions(ground_truth: Any) -> list[Instruction]:
    """Parses `{"instruction_id_list": [...], "kwargs": [...]}`, or open-instruct's variant."""
    label = parse_cell(ground_truth)
    label = parse_cell(label[0]) if isinstance(label, list) and len(label) == 1 else label
    if isinstance(label, dict):
        names = parse_cell(label.get("instruction_id_list", label.get("instruction_id")))
        arguments = parse_cell(label.get("kwargs"))
        are_lists = isinstance(names, list) and isinstance(arguments, list)
        if are_lists and 0 < len(names) == len(arguments):
            return list(map(_instruction, map(str, names), arguments))
    raise InputError(f"needs an instruction_id_list and as many kwargs, not {ground_truth!r:.200}")


def share_obeyed(response: str, instructions: list[Instruction]) -> float:
    text = answer_text(response)
    return sum(instruction.is_obeyed(text) for instruction in instructions) / len(instructions)
