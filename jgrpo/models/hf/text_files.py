"""Writing an export's tokenizer files, chat template and generation config.

The tokenizer files are copies of the source's, with only the run's changes. The installed
transformers would write a form that older releases, and engines built on those, cannot read.
"""

import json
import shutil
from pathlib import Path
from typing import Any

from jgrpo.models.hf.tokenizer import PROCESSOR_TEMPLATE, Tokenizer, config_fields
from jgrpo.system.userfiles import read_json

_CONFIG, _TEMPLATE = "tokenizer_config.json", "chat_template.jinja"
_MORE_TEMPLATES = "additional_chat_templates"
_COPIED = (
    *("tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt", "added_tokens.json"),
    *("special_tokens_map.json", _CONFIG, _TEMPLATE, f"{_MORE_TEMPLATES}/*.jinja"),
    *(PROCESSOR_TEMPLATE, "*processor_config.json"),  # These come with a vision tower.
)


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


def write_text_files(tokenizer: Tokenizer, folder: Path, *, with_defaults: bool = True) -> None:
    """Writes the files. `with_defaults` adds the run's system prompt and template keywords."""
    source = tokenizer.folder
    config = config_fields(source / _CONFIG)
    for pattern in _COPIED + ("*.py",) * ("auto_map" in config):
        for path in source.glob(pattern):
            (copy := folder / path.relative_to(source)).parent.mkdir(exist_ok=True)
            shutil.copyfile(path, copy)

    changes: dict[str, Any] = {}
    template = tokenizer.template_defaults * with_defaults + (tokenizer.template or "")
    if tokenizer.template and template != tokenizer.chat_template:
        shutil.rmtree(folder / _MORE_TEMPLATES, ignore_errors=True)
        (folder / PROCESSOR_TEMPLATE).unlink(missing_ok=True)
        (folder / _TEMPLATE).write_text(template, encoding="utf-8")
        changes["chat_template"] = template
    if tokenizer.is_extended:
        tokenizer.inner.backend_tokenizer.save(str(folder / "tokenizer.json"))
        added = read_json(folder / "tokenizer.json")["added_tokens"]
        changes["added_tokens_decoder"] = {str(token.pop("id")): token for token in added}
    if config.get("clean_up_tokenization_spaces"):  # It would alter the text that rewards saw.
        changes["clean_up_tokenization_spaces"] = False
    if changes:
        write_json(folder / _CONFIG, config | changes)
    write_json(folder / "generation_config.json", _generation_config(tokenizer))


def _generation_config(tokenizer: Tokenizer) -> dict[str, Any]:
    """Only special token ids: a run uses none of the source's sampling settings or penalties."""
    theirs = config_fields(tokenizer.folder / "config.json")
    theirs |= config_fields(tokenizer.folder / "generation_config.json")
    ids = {name: theirs.get(name) for name in ("bos_token_id", "pad_token_id")}
    # The end of turn goes first, since transformers pads with the first EOS if it has no pad token.
    ends = sorted(tokenizer.eos_ids, key=lambda i: i != tokenizer.end_of_turn)
    ids["eos_token_id"] = ends[0] if len(ends) == 1 else ends or None
    return {name: value for name, value in ids.items() if value is not None}


def differences_from_source(tokenizer: Tokenizer) -> list[str]:
    """Names the source's generation settings that would make greedy text differ from the run's."""
    theirs = config_fields(tokenizer.folder / "generation_config.json")
    theirs = theirs or config_fields(tokenizer.folder / "config.json")
    ends = theirs.get("eos_token_id")
    is_same = {
        "eos_token_id": set(ends if isinstance(ends, list) else [ends]) == set(tokenizer.eos_ids),
        "repetition_penalty": theirs.get("repetition_penalty") in (None, 1),
    }
    return [name for name, same in is_same.items() if not same]
