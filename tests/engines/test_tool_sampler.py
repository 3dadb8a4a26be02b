"""Real tools, called from a sampler that plays back scripted text."""

import json
import string
import time

import pytest
import tokenizers
import transformers

from jgrpo.config.schema import make_config
from jgrpo.engines.protocol import Request, Response, Result
from jgrpo.engines.tool_sampler import Tools, ToolSampler
from jgrpo.models.hf.tokenizer import Tokenizer
from jgrpo.system import InputError
from jgrpo.tools.catalogue import Catalogue
from jgrpo.tools.syntax import Tags, Template
from jgrpo.tools.toolbox import Toolbox

CHAT = (
    "{{ tools | tojson }}{% for m in messages %}<start>{{ m.role }}\n{{ m.content }}"
    "{% for c in m.tool_calls or [] %}CALL{% endfor %}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<start>assistant\n{% endif %}"
)
TAGGED = CHAT.replace("CALL", "<tool_call>\n{{ c.function | tojson }}\n</tool_call>")
DEEP = '{"name": "add", "arguments": {"a": ' + "[" * 40 + "]" * 40 + "}}"
BARE = CHAT.replace(
    "CALL", '{"name": "{{ c.function.name }}", "parameters": {{ c.function.arguments | tojson }}}'
)


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    ids = {word: i for i, word in enumerate(["<end>", "<start>", *string.printable])}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(ids, []))
    core.decoder = tokenizers.decoders.Fuse()
    core.add_special_tokens(["<end>", "<start>"])
    folder = tmp_path_factory.mktemp("letters")
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>").save_pretrained(
        folder
    )
    return Tokenizer(folder)


class Script:
    """A sampler that plays back a given list of turns for each response."""

    def __init__(self, tokenizer, turns):
        self.tokenizer, self.turns, self.requests = tokenizer, turns, []

    def submit(self, request):
        self.requests.append(request)

    def step(self):
        requests, self.requests = self.requests, []
        return [Result(r.id, list(map(self.extend, r.responses, self.turns))) for r in requests]

    def extend(self, response, turns):
        if response.is_finished:
            return response
        (new,) = self.tokenizer.encode([turns.pop(0)], add_special_tokens=False)
        tokens, logprobs = [*response.tokens, *new], [*response.logprobs, *[-1.0] * len(new)]
        text = self.tokenizer.decode(tokens)
        return Response(tokens, logprobs, "stop", text, [0] * len(tokens), response.replies)


@pytest.fixture
def play(tokenizer):
    def go(functions, *turns, template=None, allowed=None, limit=900, **keys):
        keys |= {"functions": functions, "syntax": "template" if template else "tags"}
        config = make_config({f"tools.{k}": v for k, v in keys.items()})
        catalogue, box = Catalogue.of(config.tools), Toolbox(config.tools, config.sandbox, 256)
        syntax = (
            Template(tokenizer, template, {}, catalogue)
            if template
            else Tags(tokenizer, catalogue.names)
        )
        tools = Tools(box, syntax, tokenizer, config.tools.max_calls, ["STOP"], waits=False)
        sampler = ToolSampler(Script(tokenizer, turns), tools, limit)
        with box.opened():
            sampler.submit(Request(0, [1], [Response()] * len(turns), catalogue.allowed(allowed)))
            while not (results := sampler.step()):
                pass
        return results[0].responses

    return go


@pytest.mark.sandbox
def test_pythons_output_errors_and_time_outs_reach_the_model(play):
    programs = ["\n  print(6 * 7)\n", "print(1); 1 / 0", "while True: pass", "print('<end>')"]
    (response,) = play(
        "python", [*(f"<python>{p}</python>" for p in programs), "Done<end>"], timeout=2.0
    )
    first, second, third, _ = response.calls
    assert (first.output, second.failure, third.failure) == ("42", "error", "timeout")
    assert second.output.startswith("1\n") and second.output.endswith("division by zero")
    assert "</python><output>42</output><python>" in response.text
    # Only the two that the model wrote are special tokens. The one the tool printed is plain text.
    assert response.tokens.count(0) == 2
    assert response.answer == "Done"
    assert [m["role"] for m in response.messages] == ["assistant", "tool"] * 4 + ["assistant"]
    assert Response.from_json(json.loads(json.dumps(response.to_json()))) == response


def test_a_slow_tool_holds_up_no_other_response(play, tmp_path):
    def wait(text):
        while not (tmp_path / text).exists():
            time.sleep(0.01)
        return "seen"

    def touch(text):
        (tmp_path / text).touch()

    # The first response cannot end until the second has had two more turns.
    slow, quick = play(
        [wait, touch],
        ["<wait>b</wait>", "<end>"],
        ["<touch>a</touch>", "<touch>b</touch>", "<end>"],
        timeout=60.0,
    )
    assert slow.calls[0].output == "seen" and len(quick.calls) == 2


def test_a_function_that_hangs_or_crashes_is_replaced(play):
    async def risky(text):
        import os

        while text == "hang":
            pass
        return {"n": int(text)} if text != "crash" else os._exit(1)

    turns = [f"<risky>{text}</risky>" for text in ("hang", "crash", "x", "3")]
    (response,) = play(risky, [*turns, "<end>"], timeout=2.0, workers=1)
    assert [call.failure for call in response.calls] == ["timeout", "error", "error", ""]
    assert (
        response.calls[2].output.startswith("ValueError") and response.calls[3].output == '{"n": 3}'
    )


def test_limits_stops_and_the_rows_list(play):
    def a(text):
        return text * 9

    def b(text):
        raise AssertionError

    excess, long, barred, stopped = play(
        [a, b],
        ["<a>1</a>", "<a>2</a>"],
        ["<a>123456789</a><"],
        ["<b>1</b>", "</a>", "so<end>"],
        ["<a>STOP</a>"],
        allowed=["a"],
        max_calls=1,
        limit=60,
    )
    assert (excess.finish_reason, excess.calls[1].failure) == ("length", "excess")
    assert (long.finish_reason, len(long.tokens), sum(long.mask)) == ("length", 60, 17)
    assert "</a><output>123" in long.text
    assert barred.answer == barred.text == "<b>1</b></a>so" and all(barred.mask)
    assert barred.messages == [{"role": "assistant", "content": barred.text}]
    assert (stopped.finish_reason, stopped.calls) == ("stop", [])
    with pytest.raises(InputError, match="'tools' names 'c'"):
        Catalogue(("a",)).allowed([{"type": "function", "function": {"name": "c"}}])


@pytest.mark.parametrize("template", [TAGGED, BARE], ids=["tagged", "bare"])
def test_an_episode_is_the_chat_that_its_template_would_write(play, tokenizer, template):
    def add(a: int, b: int):
        """Adds.

        Args:
            a: One.
            b: The other.
        """
        return a + b

    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 1, "b": 2}}}
    chat = [
        {"role": "user", "content": "?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "3"},
    ]
    prompt, whole = (tokenizer.render(part, template, [], {}) for part in (chat[:1], chat))
    turn = whole.removeprefix(prompt).partition("<end>")[0] + "<end>"
    unknown, broken = turn.replace("add", "mul"), f"<tool_call>{DEEP}</tool_call><end>"
    good, bad = play(
        add, [turn, '{"name": "Ann"}<end>'], [unknown, broken, "<end>"], template=template
    )
    assert (
        prompt + tokenizer.decode(good.tokens, special_tokens=True)
        == whole + '{"name": "Ann"}<end>'
    )
    assert [call.failure for call in bad.calls] == ["error", "error"]
    assert "only these tools: add" in bad.calls[0].output and "must be JSON" in bad.calls[1].output
