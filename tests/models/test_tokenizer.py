import json

import pytest

from jgrpo.errors import InputError
from jgrpo.models.tokenizer import Tokenizer
from tests import tiny

CUSTOM = """
import pathlib, transformers
pathlib.Path({marker!r}).touch()
class Custom(transformers.PreTrainedTokenizerFast):
    pass
"""


def test_every_declared_eos_counts(tiny_folder):
    assert Tokenizer(tiny_folder).eos_ids == (tiny.PAD_AND_EOS, tiny.END_OF_TURN)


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
