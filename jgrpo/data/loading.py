"""Loads the problems that the `data` keys describe, through the cache."""

import dataclasses
import functools
import hashlib
import importlib.metadata
import os
from collections.abc import Iterator, Set
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from jgrpo.config.sections.data import DataConfig, SftConfig
from jgrpo.config.sections.model import ModelConfig
from jgrpo.data.accounting import Report
from jgrpo.data.cache import Entry, Store, open_store
from jgrpo.data.mixture import Mixture, Part, take
from jgrpo.data.readers.dispatch import open_source
from jgrpo.data.readers.files import file_hash
from jgrpo.data.readers.reader import Role
from jgrpo.data.rows.checks import Checker, Choice
from jgrpo.data.rows.conversations import Conversations
from jgrpo.data.rows.formats import Formats
from jgrpo.data.rows.pipeline import Pipeline
from jgrpo.data.rows.prompts import Encoder
from jgrpo.data.rows.replies import Replies
from jgrpo.data.rows.style import style_of
from jgrpo.data.rows.transforms import Transforms, code_identity
from jgrpo.data.source import Source, parse_sources
from jgrpo.models.hf.hub import folder_of
from jgrpo.system import InputError, log
from jgrpo.system.userfiles import cache_home
from jgrpo.tools.catalogue import Catalogue

if TYPE_CHECKING:
    from jgrpo.models.hf.tokenizer import Tokenizer

_TOKENIZER_FILES = ("*.json", "*.jinja", "*.txt", "*.model", "*.py")
_CODE = (
    *("data/**/*.py", "data/**/*.toml", "models/hf/t*.py"),
    *("rewards/verifiers/**/*.py", "tools/catalogue.py"),
)
_LIBRARIES = ("transformers", "tokenizers", "jinja2", "reasoning-gym", "math-verify")


def warn_about(problems: Mixture, key: str) -> None:
    for part in problems.parts:
        for line in part.store.report.warnings():
            log.warning("%s, of %s rows: %s", key, f"{part.store.report.read:,}", line)


def _note_repeats(store: Store) -> None:
    is_repeat = np.ones(len(store), bool)
    is_repeat[np.unique(store.keys, return_index=True)[1]] = False
    if count := int(is_repeat.sum()):
        origin = store[int(is_repeat.argmax())].origin
        store.report.notes.add("rows that repeat an earlier row's prompt", origin, count)


def _experiments(given: Any) -> set[str]:
    """Returns the names of the reasoning-gym server experiments that a `data` key uses."""
    tasks = [source for source in parse_sources(given) if source.kind == "gym"] if given else []
    return {task.options["experiment"] for task in tasks if "experiment" in task.options}


class Loader:
    """Loads and tokenises sources.

    Rows need answers only if a `choice` of verifiers is given. With `sft`, the training rows need
    replies instead, and a held-out row may have either.
    """

    def __init__(
        self,
        config: DataConfig,
        model: ModelConfig,
        choice: Choice | None = None,
        catalogue: Catalogue | None = None,
        *,
        keeps_special_tokens: bool = False,
        sft: SftConfig | None = None,
    ) -> None:
        self._keeps_special_tokens = keeps_special_tokens
        self._config, self._model, self._choice = config, model, choice
        self.style = style_of(config, catalogue or Catalogue())
        self._sft = sft
        if sft:
            self.style = self.style._replace(max_tokens=sft.max_tokens, limit_key="sft.max_tokens")

    @functools.cached_property
    def folder(self) -> Path:
        """The local folder with the model's config and tokenizer."""
        return folder_of(self._model)

    @functools.cached_property
    def tokenizer(self) -> "Tokenizer":
        return self.style.open_tokenizer(
            self.folder,
            trust_remote_code=self._model.trust_remote_code,
            keeps_special_tokens=self._keeps_special_tokens,
        )

    def load_both(self) -> tuple[Mixture, Mixture]:
        """Returns the training problems and the held-out problems."""
        if both := _experiments(self._config.train) & _experiments(self._config.eval):
            raise InputError(f"data.train and data.eval must not share the experiment {both.pop()}")
        held_out = self.load(self._config.eval, "eval") if self._config.eval else Mixture([])
        taken = frozenset(held_out.keys.tolist())
        train = self.load(self._config.train, "train", taken) if self._config.train else Mixture([])
        if held_out and len(shared := np.flatnonzero(np.isin(held_out.keys, train.keys))):
            log.warning(
                "%d of the %d prompts of data.eval are in data.train too, so are not held out "
                "(first: %s)",
                len(shared),
                len(held_out),
                held_out[shared[0]].origin,
            )
        return train, held_out

    def load(self, given: Any, role: Role, held_out: Set[int] = frozenset()) -> Mixture:
        return Mixture([self._part(source, role, held_out) for source in parse_sources(given)])

    def _part(self, source: Source, role: Role, held_out: Set[int]) -> Part:
        config, sft = self._config, self._sft
        choice = None if sft and role == "train" else self._choice
        if source.verifier and choice is None:
            log.warning("%s: its verifier has no effect, since none gives the reward", source.name)
        columns = (
            source.prompt_column or config.prompt_column,
            source.answer_column or config.answer_column,
        )
        columns = ("", "") if source.has_fixed_columns else columns
        formats: Formats | Conversations = Formats(*columns)
        if sft:
            completion = "" if source.kind == "traces" else sft.completion_column
            formats = Conversations(*columns, completion, needs_replies=role == "train")
        reader = open_source(source, role, formats.known, held_out)

        def entries(report: Report) -> Iterator[list[Entry]]:
            return Pipeline(
                source,
                report,
                transforms=Transforms(config.transform),
                formats=formats,
                checker=Checker(source.verifier, choice, report) if choice else None,
                encoder=Encoder(self.tokenizer, self.style, report),
                drops_unusable=config.unusable_rows == "drop",
                replies=Replies(self.tokenizer, self.style, report) if sft else None,
            ).run(reader.rows(report))

        settings = dataclasses.replace(source, location=None, amount=1)
        is_cached = config.cache and reader.identity is not None
        identity = reader.identity, settings, columns, sft and (sft.completion_column, role)
        path = self._cache_path(*identity) if is_cached else None
        store, was_cached = open_store(path, entries)
        if not source.has_fixed_columns:  # Random problems and traces are expected to repeat.
            _note_repeats(store)
        return take(source, store, was_cached)

    def _cache_path(self, *identity: object) -> Path:
        folder = os.path.expanduser(self._config.cache_dir)
        fingerprint = hashlib.sha256(ascii((identity, self._identity)).encode()).hexdigest()
        return Path(folder or cache_home() / "data") / f"{fingerprint[:32]}.arrow"

    @functools.cached_property
    def _identity(self) -> object:
        """Everything but the source that affects a tokenised row; part of the cache key."""
        package = Path(__file__).parents[1]
        files = [
            *(path for pattern in _TOKENIZER_FILES for path in sorted(self.folder.glob(pattern))),
            *(path for pattern in _CODE for path in sorted(package.glob(pattern))),
        ]
        style = self.style if self.style.shows_date(self.folder) else self.style._replace(date=None)
        return (
            [(path.name, file_hash(path)) for path in files],
            [importlib.metadata.version(name) for name in _LIBRARIES],
            (self._config.transform, code_identity(self._config.transform)),
            (style, self._choice, self._model.trust_remote_code, self._config.unusable_rows),
        )
