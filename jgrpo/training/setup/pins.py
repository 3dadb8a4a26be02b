"""Settings that a run decides once, at its start, so that a resume computes the same."""

import dataclasses
import functools
from pathlib import Path

from jgrpo.config.keys import replace_keys
from jgrpo.config.recorded import settings_in, settings_of
from jgrpo.config.schema import Config
from jgrpo.data.rows.style import style_of
from jgrpo.models.hf.hub import commit_of, folder_of
from jgrpo.system import hosts, log
from jgrpo.system.runtime import devices_at_hand
from jgrpo.tools.catalogue import Catalogue
from jgrpo.training.setup.sizes import unset_sizes
from jgrpo.workdir.checkpoint_dir import checkpoint_folder
from jgrpo.workdir.checkpoints import Progress, newest_progress_in
from jgrpo.workdir.kept import parent_of
from jgrpo.workdir.resume import changed_settings

# Prefixes of the keys that a resume may change, and that change how much memory the sizes need.
_OF_MEMORY = (
    *("mesh.", "model.dtype", "trainer.pack_length", "rollout.max_new_tokens", "rollout.engine"),
    *("rollout.cache_gib", "teacher.name"),
)


def pinned(config: Config, workdir: Path) -> Config:
    """Fills the models' revisions, `data.date` and `data.templated`.

    They come from the run's checkpoint if it has one, and otherwise from that of a branch's parent.
    The sizes that are unset come from the run's own checkpoint alone.
    """
    folder = hosts.together(lambda: checkpoint_folder(workdir, config.checkpoint.dir))
    progress = newest_progress_in(folder)
    if progress:
        config = _with_sizes_of(progress, config)
    if not progress and config.branch.workdir:
        progress = parent_of(config.branch).progress
    saved = settings_in(progress) if progress else {}

    for key, (name, revision) in {
        "model": (config.model.name, config.model.revision),
        "teacher": (config.teacher.name, config.teacher.revision),
    }.items():
        if name and not revision:
            revision = saved[f"{key}.revision"] if saved.get(f"{key}.name") == name else ""
            revision = revision or hosts.from_leader(functools.partial(commit_of, name, key))
            config = replace_keys(config, {f"{key}.revision": revision})
    data = config.data
    templated = data.templated or saved.get("data.templated")
    data = dataclasses.replace(data, date=data.date or saved.get("data.date", ""))

    def date_shown() -> str:
        style = style_of(data, Catalogue())
        return str(style.date) if style.shows_date(folder_of(config.model)) else ""

    date = hosts.from_leader(date_shown)
    if config.data.date and not date:
        log.warning("data.date has no effect, because the chat template does not show the date")
    data = dataclasses.replace(data, date=data.date or date, templated=templated)
    return dataclasses.replace(config, data=data)


def _with_sizes_of(progress: Progress, config: Config) -> Config:
    """Other sizes would round differently. They are chosen anew only if they may no longer fit."""
    changes = changed_settings(progress, settings_of(config))
    is_elsewhere = progress.get("devices", devices_at_hand()) != devices_at_hand()
    if is_elsewhere or any(key.startswith(_OF_MEMORY) for key in changes):
        return config
    saved = settings_in(progress)
    return replace_keys(config, {key: saved[key] for key in unset_sizes(config)})
