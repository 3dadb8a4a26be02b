import importlib
import logging
import signal
import subprocess
import sys

import jax
import numpy as np
import pytest

import jgrpo
from jgrpo import InputError
from jgrpo.config import preset
from jgrpo.data import Group, Sample, pack
from jgrpo.system import runtime
from jgrpo.training import process
from jgrpo.workdir.records import MetricsLog
from tests import runs, tiny

ONE_DEVICE = {"mesh": {"data": 1, "fsdp": 1, "tensor": 1}, "model.dtype": "float32"}
SETTINGS = ONE_DEVICE | {
    "rollout": {"prompts_per_step": 4, "max_new_tokens": 8},
    "trainer.pack_length": 64,
    "optimizer.learning_rate": 1e-2,
}
PROMPTS = ["10+111=", "3+1=", [{"role": "user", "content": "10+111="}]]


@pytest.fixture(scope="module")
def fit(tiny_folder, files):
    def sevens(completions, **_):
        return [text.count("7") / max(len(text), 1) for text in completions]

    def go(workdir, steps, **more):
        data, held_out = (runs.lines(files / f"{name}.jsonl") for name in ("train", "eval"))
        config = SETTINGS | {"num_steps": steps, "eval.every": 8} | more
        return jgrpo.fit(
            tiny_folder, data, sevens, workdir=workdir, held_out=held_out, config=config
        )

    return go


@pytest.fixture(scope="module")
def run(fit, tmp_path_factory):
    return fit(tmp_path_factory.mktemp("fit"), 20)


@pytest.fixture(scope="module")
def policy(tiny_folder):
    return jgrpo.load(tiny_folder, config=ONE_DEVICE | {"rollout.max_new_tokens": 8})


def weights(folder):
    return (folder / "model.safetensors").read_bytes()


def test_fit_trains_as_the_command_does(run, finished, policy, tmp_path):
    assert weights(run.workdir / "export") == weights(finished / "export")
    assert run.metrics == runs.lines(run.workdir / "metrics.jsonl")
    assert weights(run.policy.export(tmp_path / "out")) == weights(finished / "export")
    answers = run.policy.generate(PROMPTS)
    assert answers[0] == answers[2] == run.policy.generate(PROMPTS[0])
    assert "".join(answers).count("7") > "".join(policy.generate(PROMPTS)).count("7")
    assert len(repr(run)) < 400


def test_an_interrupt_saves_and_frees_and_the_same_call_resumes(fit, run, tmp_path, monkeypatch):
    def write_and_interrupt(self, step, metrics, write=MetricsLog.write):
        write(self, step, metrics)
        if step == 3:
            signal.raise_signal(signal.SIGINT)

    def live_bytes():
        return sum(array.nbytes for array in jax.live_arrays())

    monkeypatch.setattr(MetricsLog, "write", write_and_interrupt)
    before, size = live_bytes(), sum(x.nbytes for x in jax.tree.leaves(run.policy))
    with pytest.raises(KeyboardInterrupt, match="the same call resumes") as kept:
        fit(tmp_path, 20)
    assert kept.value.__traceback__ and live_bytes() - before < size / 2
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["3"]
    for _ in range(2):  # The second call finds the run already finished.
        again = fit(tmp_path, 20)
        tiny.assert_trees_close(again.policy.params, run.policy.params, atol=0)
        assert [line["step"] for line in again.metrics] == list(range(21))
        with (tmp_path / "export/README.md").open("a") as card:
            card.write("mine")
    assert (tmp_path / "export/README.md").read_text() == "mine" * 2


def test_presets_verifiers_and_config_dicts(tiny_folder, files, tmp_path):
    data, settings = files / "train.jsonl", SETTINGS | {"num_epochs": 1, "data.eval": ""}
    run = jgrpo.fit(
        tiny_folder, data, "math", workdir=tmp_path, preset="quickstart", config=settings
    )
    assert [line["learning_rate"] for line in run.metrics] == pytest.approx(
        [0.01, 0.02 / 3, 0.01 / 3]
    )
    assert "verifier/math/mean" in run.metrics[0]
    config = preset()
    config.rollout.group_size = 0
    with pytest.raises(InputError, match=r"rollout\.group_size must be at least 1"):
        jgrpo.fit(tiny_folder, data, workdir=tmp_path, config=config)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"config": {"learning_rate": 1}}, "did you mean optimizer.learning_rate"),
        ({"config": "quickstart"}, "config must be a dict"),
        ({"preset": "fastest"}, "unknown preset"),
        ({"workdir": "gs://bucket"}, "workdir must be a local folder"),
        ({"data": {"prompt": ["1"]}}, "data.train .* cannot be a dict"),
        ({"reward": "sums"}, "sums"),
        ({"reward": lambda text: 1}, "is called with prompts, completions"),
        ({"config": {"hosts.coordinator": "auto"}}, "this process has used JAX already"),
    ],
)
def test_mistakes_are_named(policy, tiny_folder, tmp_path, changes, message):
    rows = [{"prompt": "1+1=", "answer": "2"}]
    arguments = {"data": rows, "workdir": tmp_path, "config": SETTINGS} | changes
    with pytest.raises(InputError, match=message):
        jgrpo.fit(tiny_folder, **arguments)


def test_a_gpus_flags_cannot_come_after_jax_has_started(policy, tiny_folder, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(process, "_arranged", set())
    with pytest.raises(InputError, match="deterministic must come before any other use of JAX"):
        jgrpo.load(tiny_folder, config={"deterministic": True})


def test_a_programs_own_log_handler_stays(tiny_folder, capsys):
    logging.getLogger("jgrpo").addHandler(handler := logging.NullHandler())
    jgrpo.load(tiny_folder, config=ONE_DEVICE)
    assert logging.getLogger("jgrpo").handlers == [handler] and not capsys.readouterr().out


@pytest.mark.slow
def test_a_checkpoint_loads_with_its_prompts_and_its_adapter(fit, tiny_folder, policy, tmp_path):
    (template := tmp_path / "own.jinja").write_text(tiny.TEMPLATE.replace("a:", "c:"))
    (system := tmp_path / "system.txt").write_text("ab")
    more = {"lora.rank": 2, "data.system_prompt_file": system, "data.chat_template": template}
    run = fit(tmp_path / "run", 2, **more, checkpoint={"every": 1})
    template.unlink()
    system.write_text("c")
    plain = jgrpo.load(run.workdir, config={"data.chat_template": "", "data.system_prompt": ""})
    assert plain.encode(PROMPTS) == policy.encode(PROMPTS)
    loaded, earlier = (jgrpo.load(run.workdir, step=n, config=ONE_DEVICE) for n in (None, 1))
    tiny.assert_trees_close(loaded, loaded.replace(params=run.policy.params), atol=0)
    with pytest.raises(AssertionError):
        tiny.assert_trees_close(loaded.params, earlier.params, atol=0)
    assert loaded.encode(PROMPTS) == run.policy.encode(PROMPTS) != policy.encode(PROMPTS)

    prompts = loaded.encode(PROMPTS)
    adapter = loaded.export(tmp_path / "adapter", format="adapter")
    with pytest.raises(InputError, match=r"name its base, and set lora\.adapter"):
        jgrpo.load(adapter)
    adapted = jgrpo.load(tiny_folder, config=ONE_DEVICE | {"lora.adapter": adapter})
    assert (
        adapted.sample(prompts, max_new_tokens=8)
        == loaded.sample(prompts)
        != policy.sample(prompts)
    )
    assert (loaded.export(tmp_path / "m") / "chat_template.jinja").read_text().count("c:") == 1


@pytest.mark.parametrize("mesh", [ONE_DEVICE["mesh"], {"data": 2, "fsdp": 2, "tensor": 2}])
def test_samples_and_logprobs_agree_under_jit(tiny_folder, mesh):
    policy = jgrpo.load(tiny_folder, config=ONE_DEVICE | {"mesh": mesh})
    prompts, options = policy.encode(PROMPTS), {"temperature": 0.7, "top_k": 9}
    sampled = policy.sample(np.array(prompts[:1]), group_size=4, max_new_tokens=8, **options)
    assert len({response.text for response in sampled[0]}) > 1
    group = Group(prompts[0], [Sample(r.tokens, r.logprobs, 1.0) for r in sampled[0]])
    (packs,) = pack([group], length=64, rows=policy.mesh.size)
    logprobs = jax.jit(lambda policy, packs: policy.logprobs(packs, **options))(policy, packs)
    np.testing.assert_allclose(logprobs, packs.sampler_logprobs, atol=1e-5)


@pytest.mark.parametrize("call", ["load", "generate"])
def test_programs_are_dropped_only_when_memory_maps_run_short(
    policy, tiny_folder, tmp_path, monkeypatch, call
):
    def keeps_a_program(limit):
        traces = []
        program = jax.jit(lambda x: traces.append(x) or x + 1)
        program(1)
        (tmp_path / "limit").write_text(f"{limit}\n")
        jgrpo.load(tiny_folder, config=ONE_DEVICE) if call == "load" else policy.generate("1")
        program(1)
        return len(traces) == 1

    (tmp_path / "maps").write_text("a map\n" * 100)
    monkeypatch.setattr(runtime, "_MAPS", tmp_path / "maps")
    monkeypatch.setattr(runtime, "_MAP_LIMIT", tmp_path / "limit")
    assert keeps_a_program(limit=200) and not keeps_a_program(limit=199)


def test_the_seed_decides_the_samples(policy):
    first, again, other = (policy.generate(PROMPTS, temperature=1, seed=n) for n in (1, 1, 2))
    assert first == again != other
    assert policy.generate([]) == []


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p: p.generate(PROMPTS[2]), "give a list of prompts"),
        (lambda p: p.generate(["1", " "]), r"'prompts\[1\]' is empty"),
        (lambda p: p.generate("1" * 300), "longer than the model's context of 256"),
        (lambda p: p.generate("1", max_new_tokens=255), "exceed the model's context"),
        (lambda p: p.generate("1", max_new_tokens=0), "^max_new_tokens must be at least 1"),
        (lambda p: p.generate("1", top_p=0.5), "need a temperature"),
        (lambda p: p.sample(["text"]), r"prompts\[0\] must be token ids"),
        (lambda p: p.sample([[1], [999]]), r"prompts\[1\] must be token ids"),
        (lambda p: p.export("tests"), "is in use"),
        (lambda p: p.export("absent", format="adapter"), "has no adapter"),
        (lambda p: p.export("absent", dtype="int8"), "dtype must be one of"),
        (lambda _: jgrpo.load("tests", config={"loss.kind": "grpo"}), "loss.kind has no effect"),
        (lambda _: jgrpo.load("tests", step=3), "none is given"),
    ],
)
def test_a_policys_mistakes_are_named(policy, call, message):
    with pytest.raises(InputError, match=message):
        call(policy)


def test_importing_starts_nothing_and_reads_no_flags(monkeypatch):
    program = """
import sys, jgrpo, jgrpo.rewards
assert "jax" not in sys.modules
import absl.flags
from jgrpo import fit
from jgrpo.system import runtime
assert not absl.flags.FLAGS.is_parsed() and not runtime.has_started()
"""
    monkeypatch.delenv("TRANSFORMERS_NO_ADVISORY_WARNINGS", raising=False)
    command = [sys.executable, "-c", program, "--no-such-flag"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stdout + result.stderr) == (0, "")


@pytest.mark.parametrize(
    "name", ["", ".atropos", ".config", ".data", ".jeton", ".ops", ".rewards", ".rollout.vllm"]
)
def test_all_that_is_public_explains_itself(name):
    module = importlib.import_module(f"jgrpo{name}")
    for public in module.__all__:
        text = getattr(module, public).__doc__
        assert text and not text.startswith(f"{public}("), public
