import json

import pytest

from jgrpo.models.hf.tokenizer import Tokenizer
from jgrpo.system import InputError
from tests import tiny

CUSTOM = """
import pathlib, transformers
pathlib.Path({marker!r}).touch()
class Custom(transformers.PreTrainedTokenizerFast):
    pass
"""


def test_every_declared_eos_counts(tiny_folder):
    assert Tokenizer(tiny_folder).eos_ids == (tiny.PAD_AND_EOS, tiny.END_OF_TURN)


@pytest.mark.parametrize(("last", "ends"), [("<|im_end|>", (0, 2)), ("<|endoftext|>", (0,))])
def test_a_mark_that_closes_only_earlier_replies_does_not_end_a_response(tmp_path, last, ends):
    """As in gpt-oss, where that mark also stands between the reasoning and the answer."""
    template = tiny.CHATML.replace(
        "<|im_end|>",
        f"{{{{ '{last}' if loop.last and not add_generation_prompt else '<|im_end|>' }}}}",
    )
    assert Tokenizer(tiny.write_chatml_config(tmp_path, template)).eos_ids == ends


def test_a_folder_without_a_tokenizer(tmp_path):
    with pytest.raises(InputError, match=r"no tokenizer\.json"):
        Tokenizer(tmp_path)


def test_custom_code_runs_only_when_it_is_trusted(tmp_path):
    folder, marker = tiny.write_config(tmp_path / "model"), tmp_path / "ran"
    (folder / "custom.py").write_text(CUSTOM.format(marker=str(marker)))
    custom = {"tokenizer_class": "Custom", "auto_map": {"AutoTokenizer": [None, "custom.Custom"]}}
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | custom))
    with pytest.raises(InputError, match=r"needs model\.trust_remote_code"):
        Tokenizer(folder)
    assert not marker.exists()
    tokenizer = Tokenizer(folder, trust_remote_code=True)
    assert marker.exists()
    assert tokenizer.encode(["1"], add_special_tokens=True) == [[tiny.BOS, 5]]


def test_a_byte_level_tokenizer_of_the_llama_class_keeps_its_spaces(tmp_path):
    path = tiny.write_chatml_config(tmp_path) / "tokenizer_config.json"
    config = json.loads(path.read_text()) | {"tokenizer_class": "LlamaTokenizerFast"}
    path.write_text(json.dumps(config))
    tokenizer = Tokenizer(tmp_path)
    assert tokenizer.decode(tokenizer.encode_plain("a b , c . d")) == "a b , c . d"


def test_a_tokenizer_that_loses_text_is_refused(tmp_path):
    path = tiny.write_chatml_config(tmp_path) / "tokenizer.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"pre_tokenizer": None}))
    with pytest.raises(InputError, match=r"loses text: 'a b , c \. d .* comes back as 'ab,c\.d"):
        Tokenizer(tmp_path)
