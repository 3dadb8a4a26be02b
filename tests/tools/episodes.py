"""A tiny model whose random tokens call tools, and a check of its traces at every position."""

import re

import jax
import numpy as np
import transformers

from jgrpo.models.architecture import read_architecture
from jgrpo.models.decoder import init_params
from jgrpo.models.hf.export import export_model
from tests import runs, tiny

CALL = '<tool_call>{"name": "c", "arguments": {"text": "12"}}</tool_call>'
WORDS = [*tiny.VOCABULARY, "<c>1", "2</c>", "<output>", "</output>", CALL, f"{CALL} "]
TEMPLATE = (
    "{{ bos_token }}{% for t in tools or [] %}{{ t.function.name }}{% endfor %}"
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{% for c in m.tool_calls or [] %}"
    "<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}<end>{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
TOOL = '''
def c(text: str):
    """Counts.

    Args:
        text: What to count.
    """
    return f"{len(text)}ab"
'''


def write_model(folder, **fields):
    source = tiny.write_config(folder / "source", TEMPLATE, vocab_size=len(WORDS), **fields)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    tokenizer.add_tokens(WORDS[len(tiny.VOCABULARY) :])
    tokenizer.save_pretrained(source)
    params = tiny.perturbed(init_params(read_architecture(source), jax.random.key(0)), 0.05)
    export_model(params, source, folder / "model", "float32")
    (folder / "tool.py").write_text(TOOL)
    return folder / "model"


def settings(model, syntax):
    tools = (
        f"tools.functions={model.parent}/tool.py:c",
        f"tools.syntax={syntax}",
        "tools.max_calls=2",
    )
    sizes = "rollout.max_new_tokens=40", "rollout.group_size=32", "trainer.pack_length=128"
    return *tools, *sizes, "data.eval=", "stream.filter_equal_rewards=false"


def check_first_step(model, workdir, syntax):
    """Checks step 1's traces against a plain forward pass and the tool's expected replies."""
    decoder, params = tiny.load(model)
    forward = jax.jit(lambda tokens: jax.nn.log_softmax(tiny.logits(decoder, params, tokens)))
    (line, *_), traces, _ = runs.outcome(workdir)
    traces, replies = [trace for trace in traces if trace["step"] == 1], 0
    for trace in traces:
        prompt, tokens = trace["prompt_tokens"], trace["response_tokens"]
        mask = np.array(trace["request_info"]["mask"], bool)
        padded = [*prompt, *tokens, *[0] * 64][:64]
        logprobs = np.asarray(forward(np.array(padded)))
        expected = logprobs[len(prompt) - 1 + np.arange(len(tokens)), tokens] * mask
        np.testing.assert_allclose(trace["logprobs"], expected, atol=1e-4)

        position, calls, turn = 0, 0, []
        while position < len(tokens):
            assert mask[position]
            turn.append(WORDS[tokens[position]])
            position += 1
            count, reply = _expected_reply(turn, syntax)
            if (calls := calls + count) > 2:
                assert position == len(tokens) and trace["finish_reason"] == "length"
            elif count:
                reply = [WORDS.index(word) for word in reply][: 40 - position]
                assert tokens[position : position + len(reply)] == reply
                assert not mask[position : position + len(reply)].any()
                position, replies = position + len(reply), replies + 1
                assert position < len(tokens) or position == 40
            if count or (syntax == "tags" and turn[-1] == "2</c>"):
                turn = []
    assert replies >= 8
    assert line["mismatch/mean_abs"] < 1e-4 and line["tokens/generated"] == sum(
        sum(trace["request_info"]["mask"]) for trace in traces
    )
    return line, traces


def _expected_reply(turn, syntax):
    """Returns how many tool calls end the turn, and the words of the reply if there are any."""
    text = "".join(turn)
    if syntax == "tags":
        if not (match := re.search(r".*<c>(.*)</c>$", text, re.DOTALL)):
            return 0, []
        argument = match[1]
        return 1, ["<output>", *str(len(argument)), "ab", "</output>"]
    count = text.count(CALL) * (turn[-1] in ("</s>", "<end>"))
    return count, [*["t", ":", "2", "ab", "<end>"] * count, "a", ":"]
