import pytest

from jgrpo.data.jsonl import read_jsonl
from jgrpo.errors import InputError

ROWS = '{"prompt": "caf\u00e9\u2028?", "answer": "007"}\n{"prompt": "b", "answer": 4, "level": 1}\n'


@pytest.mark.parametrize(
    "content",
    [
        ROWS.encode(),
        ROWS.encode("utf-8-sig"),
        ROWS.encode("utf-16"),
        ROWS.replace("\n", "\r\n \r\n").encode(),
        ROWS.strip().encode(),
    ],
)
def test_files_as_people_save_them(tmp_path, content):
    (tmp_path / "rows.jsonl").write_bytes(content)
    assert [(p.prompt, p.columns) for p in read_jsonl(tmp_path / "rows.jsonl")] == [
        ("caf\u00e9\u2028?", {"answer": "007", "level": None}),
        ("b", {"answer": 4, "level": 1}),
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"prompt": "a",}', "one JSON object on each line"),
        (b"[1]", "not a list"),
        (b'{"question": "a"}', r"no 'prompt' among \['question'\]"),
        (b'{"prompt": " "}', "not empty"),
        (b'{"prompt": [{"role": "user", "content": [{"type": "image"}]}]}', "list of messages"),
        (b'{"prompt": [{"role": "assistant", "content": "4"}]}', "assistant's turn"),
        (b'{"prompt": [{"role": "User", "content": "4"}]}', "role 'User' is not one of"),
        (b'{"prompt": "caf\xe9"}', "not UTF-8"),
        (b'{"prompt": "\\ud83d"}', "half of a surrogate pair"),
        pytest.param(b"[" * 100_000, "one JSON object on each line", id="deep"),
    ],
)
def test_a_bad_row_is_named(tmp_path, line, message):
    (tmp_path / "rows.jsonl").write_bytes(b'{"prompt": "a"}\n\n' + line)
    with pytest.raises(InputError, match=f"rows.jsonl, line 3: .*{message}"):
        read_jsonl(tmp_path / "rows.jsonl")


def test_a_missing_or_empty_file(tmp_path):
    with pytest.raises(InputError, match="cannot read"):
        read_jsonl(tmp_path / "rows.jsonl")
    (tmp_path / "rows.jsonl").write_text("\n")
    with pytest.raises(InputError, match="has no rows"):
        read_jsonl(tmp_path / "rows.jsonl")
