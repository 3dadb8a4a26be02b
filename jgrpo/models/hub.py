"""Finding a model's files, in a folder or on the Hugging Face hub."""

from pathlib import Path

import huggingface_hub

from jgrpo.errors import InputError

_TEXT_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]


def model_folder(name: str, *, weights: bool = False) -> Path:
    """A local folder with the model's config and tokenizer, and its weights if asked for."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        return folder
    patterns = [*_TEXT_FILES, "model*.safetensors"] if weights else _TEXT_FILES
    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=patterns))
    except Exception as error:  # Its failures have no common base: ids, HTTP, network, disk.
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise InputError(
            f"model.name {name!r} is not a folder, and the hub did not supply it: {cause}"
        ) from error
