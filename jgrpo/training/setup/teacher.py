"""Checking that `teacher.name` can score the student's tokens, before any weights load."""

from pathlib import Path

import jax.numpy as jnp

from jgrpo.config.schema import Config
from jgrpo.models.architecture import log_caveats, read_architecture
from jgrpo.models.decoder import Decoder
from jgrpo.models.devices import Shape, misfit
from jgrpo.models.hf.hub import JETON_FIELD, model_folder
from jgrpo.models.hf.tokenizer import Tokenizer
from jgrpo.system import InputError, log
from jgrpo.system.userfiles import read_json
from jgrpo.training.setup.model import ModelSetup


def teacher_folder(config: Config, *, weights: bool = False) -> Path:
    teacher, code = config.teacher, config.model.trust_remote_code
    return model_folder(
        teacher.name, revision=teacher.revision, weights=weights, code=code, key="teacher"
    )


def teacher_of(config: Config, student: ModelSetup, context: int) -> Decoder:
    """Returns the teacher on the student's mesh. `context` is the longest sequence it will read."""
    folder = teacher_folder(config)
    try:
        architecture = read_architecture(folder)
        tokenizer = Tokenizer(folder, trust_remote_code=config.model.trust_remote_code)
    except InputError as error:
        raise InputError(f"teacher.name: {error}") from error
    _check_tokenizers(student.tokenizer, tokenizer)
    if JETON_FIELD in read_json(folder / "config.json"):
        raise InputError("teacher.name comes from jeton training, which has a mask of its own")
    if context > architecture.context_length:
        raise InputError(
            f"a prompt and its response can have {context} tokens, and the teacher's context is "
            f"{architecture.context_length}; lower max_new_tokens or data.max_prompt_tokens"
        )
    if cause := misfit(Shape(*student.model.layout.mesh.axis_sizes), architecture):
        raise InputError(f"the teacher does not fit the mesh: {cause}; set the keys of mesh")
    if tokenizer.chat_template not in (None, student.tokenizer.chat_template):
        log.warning("the teacher has another chat template, but reads the student's prompts")
    log_caveats(folder, "teacher.name", is_float16=student.model.dtype == jnp.float16)
    return student.model.clone(architecture=architecture, remat=False, lora_scale=0.0)


def _check_tokenizers(student: Tokenizer, teacher: Tokenizer) -> None:
    ours, theirs = (
        {i: text for text, i in t.inner.get_vocab().items()} for t in (student, teacher)
    )
    if differing := [
        i for i in sorted(ours.keys() | theirs.keys()) if ours.get(i) != theirs.get(i)
    ]:
        i = differing[0]
        raise InputError(
            f"the teacher's tokenizer is not the student's: {len(differing):,} ids differ. Id {i} "
            f"is {theirs.get(i)!r} to the teacher and {ours.get(i)!r} to the student. Choose a "
            "teacher of the same family, or train on its text with python -m jgrpo.sft"
        )
