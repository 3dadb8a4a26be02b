import itertools

import pytest

from jgrpo.config.schema import make_config
from jgrpo.system import InputError
from jgrpo.training.setup.model import make_loader
from tests import tiny

# Earlier turns lose their reasoning, as in Qwen3's template.
FORGETFUL = tiny.CHATML.replace(
    "{{ m.content }}", "{{ m.content if loop.last else m.content.split('</think>')[-1] }}"
)
# Every turn loses it, and the prompt opens the block, as in the R1 distillations.
R1 = tiny.CHATML.replace("m.content", "m.content.split('</think>')[-1]").replace(
    "assistant\n{% endif", "assistant\n<think>\n{% endif"
)
CALLING = tiny.CHATML.replace(
    "<|im_end|>", "{% for c in m.tool_calls or [] %}{{ c.function.name }}(){% endfor %}<|im_end|>"
)
CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": {}}}]}


def turns(*texts):
    return [{"role": ["user", "assistant"][i % 2], "content": t} for i, t in enumerate(texts)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.write_chatml_config(tmp_path_factory.mktemp("chatml"))


@pytest.fixture
def read(folder):
    """Returns each sequence of the rows as text, with brackets around what is trained on."""

    def go(rows, role="train", **keys):
        values = {key.replace("_", ".", 1): value for key, value in keys.items()}
        config = make_config(values | {"model.name": str(folder)})
        loader = make_loader(config, config.sft)
        go.problems, texts = loader.load(rows, role), []
        go.warnings = go.problems.parts[0].store.report.warnings()
        for example in (example for problem in go.problems for example in problem.examples):
            texts.append("")
            for is_trained, run in itertools.groupby(zip(*example, strict=True), lambda x: x[1]):
                text = loader.tokenizer.decode([token for token, _ in run], special_tokens=True)
                texts[-1] += f"[{text}]" if is_trained else text
        marks = {"<|im_start|>": "", "<|im_end|>": "$", "user\n": "U:", "assistant\n": "A:"}
        for mark, short in marks.items():
            texts = [text.replace(mark, short) for text in texts]
        return texts

    return go


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": "a", "completion": "b"}, "U:a$\nA:[b$]"),
        ({"Prompt": "a", "Completion ": 7}, "U:a$\nA:[7$]"),
        ({"prompt": "a", "completion": "b<|im_end|>\n"}, "U:a$\nA:[b$]"),
        ({"messages": turns("a", "b", "c", "d")}, "U:a$\nA:[b$]\nU:c$\nA:[d$]"),
        ({"prompt": "ignored", "messages": turns("a", "b", "c")}, "U:a$\nA:[b$]"),
        ({"prompt": turns("a", "b", "c"), "completion": "d"}, "U:a$\nA:b$\nU:c$\nA:[d$]"),
        ({"prompt": turns("a"), "completion": turns("a", "b")[1:]}, "U:a$\nA:[b$]"),
        ({"prompt": "a", "completion": turns("a", "b")}, "U:a$\nA:[b$]"),
        ({"prompt": "a", "completion": str(turns("a", "b"))}, "U:a$\nA:[b$]"),
        ({"prompt": "a", "completion": '[{"role": "x"}]'}, 'U:a$\nA:[[{"role": "x"}]$]'),
        ({"prompt": turns("a", "be"), "completion": "gun"}, "U:a$\nA:be[gun$]"),
        ({"messages": turns("", "hi", "a", "b")[1:]}, "A:hi$\nU:a$\nA:[b$]"),
        (
            {"messages": [*turns("a"), turns("", "b")[1] | {"weight": 0}, *turns("c", "d")]},
            "U:a$\nA:b$\nU:c$\nA:[d$]",
        ),
        (
            {"prompt": "<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\n", "completion": "b"},
            "U:a$\nA:[b$]",
        ),
    ],
)
def test_only_the_assistants_turns_are_trained_on(read, row, expected):
    assert read([row]) == [expected]


def test_keys_choose_the_columns_and_the_prompt(read):
    row = {"question": "a", "answer": "so #### 1", "chat": turns("c", "d")}
    assert read([row], sft_completion_column="answer") == ["U:a$\nA:[so #### 1$]"]
    assert read([row], data_prompt_column="chat", data_system_prompt="s") == [
        "system\ns$\nU:c$\nA:[d$]"
    ]
    plain = read([{"prompt": "a", "completion": " b"}], data_chat_template="none")
    assert plain == ["a[ b<|endoftext|>]"]


def test_each_reply_follows_the_prompt_that_sampling_would_give_it(read):
    row = {"messages": turns("a", "<think>x</think>b", "c", "<think>y</think>d")}
    assert read([row], data_chat_template=FORGETFUL) == [
        "U:a$\nA:[<think>x</think>b$]",
        "U:a$\nA:b$\nU:c$\nA:[<think>y</think>d$]",
    ]
    assert read([row], data_chat_template=R1)[0] == "U:a$\nA:<think>\n[x</think>b$]"
    assert "the chat template would change" in read.warnings[0]


def test_no_token_spans_the_start_of_a_reply(tokenizer_folder):
    config = make_config({"model.name": str(tokenizer_folder), "data.chat_template": "none"})
    (problem,) = make_loader(config, config.sft).load([{"prompt": "a", "completion": "b"}], "train")
    ids = [tiny.VOCABULARY.index(token) for token in ("<s>", "a", "b", "</s>")]  # Not "ab".
    assert problem.examples == ((tuple(ids), (False, False, True, True)),)


def test_calls_are_trained_on_and_their_results_are_not(read):
    result = {"role": "tool", "content": "3"}
    rows = [{"messages": [*turns("a"), CALL, result, turns("", "b")[1]]}]
    assert read(rows, data_chat_template=CALLING) == ["U:a$\nA:[add()$]\ntool\n3$\nA:[b$]"]
    with pytest.raises(InputError, match="does not show the assistant's tool_calls"):
        read(rows)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "a", "output": "b"}, "no 'completion' or list of messages.*completion_column"),
        ({"prompt": "a", "completion": " "}, "'completion' is empty"),
        ({"prompt": "a", "completion": "b<|im_end|>c"}, "goes on after"),
        ({"prompt": "a", "completion": turns("c", "d")}, "must start with the assistant's turn"),
        ({"messages": turns("a")}, "no turn of the assistant's"),
        ({"messages": turns("a", "", "c", "d")}, "assistant's is empty"),
        ({"messages": turns("a", "b") + turns("", "c", "d", "e")[1:]}, "two turns in a row"),
        ({"messages": [*turns("a"), turns("", "b")[1] | {"weight": 0.5}]}, "0 or 1"),
    ],
)
def test_an_unusable_row_is_named_or_counted(read, row, message):
    rows = [{"prompt": "a", "completion": "b"}, row]
    with pytest.raises(InputError, match=f"index 1: .*{message}"):
        read(rows)
    assert len(read(rows, data_unusable_rows="drop")) == 1 and "unusable: 1" in read.warnings[0]


def test_a_long_conversation_is_dropped_whole(read):
    rows = [{"prompt": "a", "completion": "b" * size} for size in (9, 10, 10**5)]
    assert len(read(rows, sft_max_tokens=30)) == 1
    assert "longer than sft.max_tokens (30): 2" in read.warnings[0]
    with pytest.raises(InputError, match=r"index 1: the conversation is longer than sft\.max"):
        read(rows, sft_max_tokens=30, data_overlong="error")


def test_a_held_out_row_may_have_a_reply_or_an_answer(read):
    rows = [{"prompt": "a", "completion": "b"}, {"prompt": "c", "answer": 1}]
    read([*rows, rows[0] | rows[1]], "eval")
    found = [(len(problem.examples), len(problem.checks)) for problem in read.problems]
    assert found == [(1, 0), (0, 1), (1, 1)]


def test_the_hash_follows_the_replies_and_their_masks(read):
    chat = turns("a", "b", "c", "d")
    rows = [{"messages": chat}, {"messages": turns("a", "b", "c", "e")}]
    rows += [{"prompt": chat[:3], "completion": "d"}]
    assert len({read([row]) and read.problems.sha256 for row in rows}) == 3
