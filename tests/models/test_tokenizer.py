import pytest

from jgrpo.errors import InputError
from jgrpo.models.tokenizer import Tokenizer
from tests import tiny


def seen(tokenizer, prompt, system_prompt=""):
    return tokenizer.decode(tokenizer.encode_prompt(prompt, system_prompt), special_tokens=True)


def test_a_chat_has_one_bos_and_one_system_message(tiny_folder):
    tokenizer = Tokenizer(tiny_folder)
    assert seen(tokenizer, "1+2") == "<s>u:1+2<end>a:"
    assert seen(tokenizer, "1+2", "cc") == "<s>s:cc<end>u:1+2<end>a:"
    chat = [{"role": "system", "content": "b"}, {"role": "user", "content": "3"}]
    assert seen(tokenizer, chat, "cc") == "<s>s:b<end>u:3<end>a:"


def test_a_base_model_gets_plain_text_with_its_bos(tmp_path):
    tokenizer = Tokenizer(tiny.write_config(tmp_path, template=None))
    assert seen(tokenizer, "1+2", "cc") == "<s>cc\n\n1+2"
    with pytest.raises(InputError, match="no chat template"):
        seen(tokenizer, [{"role": "user", "content": "3"}])


def test_every_declared_eos_counts(tiny_folder):
    assert Tokenizer(tiny_folder).eos_ids == (tiny.PAD_AND_EOS, tiny.END_OF_TURN)


def test_a_folder_without_a_tokenizer(tmp_path):
    with pytest.raises(InputError, match=r"no tokenizer\.json"):
        Tokenizer(tmp_path)
