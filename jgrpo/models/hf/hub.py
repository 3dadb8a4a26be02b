"""Finding a model's files, in a folder or on the Hugging Face hub."""

import functools
from pathlib import Path
from typing import Any

import huggingface_hub
from tqdm import tqdm

from jgrpo.config.sections.model import ModelConfig
from jgrpo.system import InputError

JETON_FIELD = "jgrpo_jeton"  # The config.json field that marks an export of jeton training.

_TEXT_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]
WEIGHT_FILES = "model*.safetensors"
ADAPTER_CONFIG, ADAPTER_TENSORS = "adapter_config.json", "adapter_model.safetensors"


class _NoBar(tqdm):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"disable": True})


def model_folder(
    name: str, *, revision: str = "", weights: bool = False, code: bool = False, key: str = "model"
) -> Path:
    """A local folder with the model's config and tokenizer, and its weights and code if asked.

    Errors name `key` as the section of the settings.
    """
    folder = Path(name).expanduser()
    if folder.is_dir():
        if revision:
            raise InputError(f"{key}.revision is for the hub, and {name} is a folder; unset it")
        return folder
    download = functools.partial(huggingface_hub.snapshot_download, name, revision=revision or None)
    try:
        folder = Path(download(allow_patterns=_TEXT_FILES + ["*.py"] * code, tqdm_class=_NoBar))
        if weights:
            bar = _NoBar if any(folder.glob(WEIGHT_FILES)) else None
            patterns = [*_TEXT_FILES, WEIGHT_FILES]
            folder = Path(download(allow_patterns=patterns, tqdm_class=bar))
        return folder
    except Exception as error:  # Bad ids and HTTP, network and disk errors share no base class.
        at = f" at {key}.revision {revision!r}" * bool(revision)
        raise not_supplied(f"{key}.name {name!r}{at} is not a folder", error) from error


def folder_of(model: ModelConfig, *, weights: bool = False) -> Path:
    return model_folder(
        model.name, revision=model.revision, weights=weights, code=model.trust_remote_code
    )


def is_folder(name: str) -> bool:
    return Path(name).expanduser().is_dir()


def commit_of(name: str, key: str) -> str:
    """The newest commit of a hub model. Empty for a local folder."""
    return "" if is_folder(name) else model_folder(name, key=key).name


def lasting_name(name: str) -> str:
    """A model name that works from any directory: a folder's absolute path, or the hub id."""
    return str(folder.resolve()) if (folder := Path(name).expanduser()).is_dir() else name


def adapter_folder(name: str) -> Path:
    """A local folder with the PEFT adapter, which is downloaded if `name` is a hub id."""
    if (folder := Path(name).expanduser()).is_dir():
        return folder
    try:
        patterns = [ADAPTER_CONFIG, ADAPTER_TENSORS]
        return Path(
            huggingface_hub.snapshot_download(name, allow_patterns=patterns, tqdm_class=_NoBar)
        )
    except Exception as error:
        raise not_supplied(f"lora.adapter {name!r} is not a folder", error) from error


def not_supplied(what: str, error: BaseException) -> InputError:
    """The error for a failed download. It quotes past the first line, which is only a status."""
    cause = " ".join(str(error).split())[:1000] or type(error).__name__
    status = getattr(getattr(error, "response", None), "status_code", None)
    remedy = (
        "\nIf it is gated or private, ask for access on its page, and then run `hf auth login` or "
        "set HF_TOKEN"
    ) * (status in (401, 403) or "gated" in cause)
    return InputError(f"{what}, and the hub did not supply it: {cause}{remedy}")
