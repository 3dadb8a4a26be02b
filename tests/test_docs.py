"""The manual's Python runs, on the tiny model. Its commands parse, and its links lead somewhere."""

import importlib
import re
import runpy
import shlex
import shutil
import textwrap
from pathlib import Path

import jax
import numpy as np
import pytest

import jgrpo
from jgrpo.algorithms.methods import METHODS, Method
from jgrpo.config.flags import parse_flags
from jgrpo.rewards import verify
from jgrpo.rewards.verifiers.table import CONTAINED_GYM, REMOTE_GYM, VERIFIERS, Verifier
from jgrpo.system import runtime
from jgrpo.training.kinds import jeton as jeton_run
from tests import tiny
from tests.algorithms import test_methods
from tests.engines.vllm.mock import Mock
from tests.jeton.conftest import row, write_rows

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "BUILD_NOTES.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def blocks(page, language):
    return [
        textwrap.dedent(text) for own, text in FENCE.findall(page.read_text()) if own == language
    ]


def run_page(name, **given):
    """Its blocks in order, as a script that has the `given` names. Returns all its names."""
    names = {"__name__": "__main__", **given}
    for block in blocks(ROOT / f"docs/{name}.md", "python"):
        exec(block, names)
    return names


@pytest.fixture(autouse=True)
def _a_users_folder(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny_folder, MODEL)  # A folder goes before the hub's model of that name.
    write_rows(
        tmp_path / "train.jsonl", ({"prompt": f"{n}+0=", "answer": f"{n}"} for n in range(16))
    )


def test_every_page_with_python_has_a_test():
    for page in PAGES:
        assert not blocks(page, "python") or f"test_the_page_on_{page.stem}" in globals()


@pytest.mark.slow
def test_the_page_on_python():
    names = run_page("python")
    assert len(blocks(ROOT / "docs/python.md", "python")[0].replace("\n\n", "\n").split("\n")) < 12
    assert len(names["run"].metrics) == 6 and Path("my-model/model.safetensors").exists()

    # The tiny model adds nothing up, so the step is taken again with a reward that varies.
    before, names["right"] = names["policy"], lambda texts, _: list(map(len, texts))
    exec(blocks(ROOT / "docs/python.md", "python")[-1], names)
    moved = jax.tree.map(
        lambda a, b: float(abs(a - b).max()), before.params, names["policy"].params
    )
    assert all(0 < size < 1 for size in jax.tree.leaves(moved))


def test_the_page_on_configuration():
    Path("mine.py").write_text(*blocks(ROOT / "docs/configuration.md", "python"))
    config, _ = parse_flags(["--config=mine.py", "--workdir=run"])
    assert config.rollout.stop == ("</answer>",)


def test_the_page_on_data(capsys):
    transform = run_page("data")["with_hint"]
    answers = [line.split()[-1] for line in capsys.readouterr().out.splitlines()]
    assert answers.count("0") == 1 and all(answers.count(str(n)) >= 2 for n in range(1, 16))
    assert transform({"level": "too hard"}) is None
    assert transform({"level": "", "question": "Why?"})["question"].startswith("Why? Think")


@pytest.mark.slow
def test_the_page_on_rewards():
    reward, config = run_page("rewards")["short_and_right"], {"rollout.max_new_tokens": 8}
    run = jgrpo.fit(MODEL, "train.jsonl", reward, workdir="run", config=config)
    assert [line["reward/unscored"] for line in run.metrics] == [0, 0]


@pytest.mark.slow
def test_the_page_on_jeton():
    shutil.rmtree(MODEL)
    tiny.write_model(Path("long"), max_position_embeddings=1024).rename(MODEL)
    settings = f"model.name={MODEL}", "data.train=rows.jsonl", "num_steps=1", "jeton.batch_size=8"
    write_rows(Path("rows.jsonl"), map(row, range(8)))
    flags = ["--workdir=runs/jetons", *(f"--config.{setting}" for setting in settings)]
    jeton_run.train(*parse_flags(flags, "jeton.train"))
    assert jax.tree.leaves(run_page("jeton")["batch"])


@pytest.mark.slow
def test_the_page_on_vllm(tiny_folder, tiny_model):
    def my_logprobs(params, prompts, lengths, tokens):
        return jax.nn.log_softmax(params["embed_tokens"]["weight"][:, 0])[tokens]

    server = Mock(tiny_folder)
    given = {"prompts": np.ones((2, 64), int), "lengths": np.array([3, 5]), "params": tiny_model[1]}
    given |= {"reward": lambda tokens, mask: mask.mean(-1), "my_logprobs": my_logprobs}
    try:
        names = run_page("vllm", jax=jax, model=MODEL, url=server.url, **given)
    finally:
        server.kill()
    assert names["rewards"].shape == (10,) and len(server.loaded) == 10


@pytest.mark.slow
def test_the_page_on_research(train, tmp_path):
    page = ROOT / "docs/research.md"
    Path("mine.py").write_text("\n".join(blocks(page, "python")))
    settings = re.findall(r"--config\.(\S+)", *blocks(page, ""))
    more = "num_steps=12", "eval.every=1", "trainer.epochs=2", "optimizer.learning_rate=1e-3"
    first, second, *_, last = train(tmp_path / "run", *settings, *more, reward="has_seven")
    assert second["loss/penalty"] > 0 and second["callback/distinct"] > 1
    assert first["eval/accuracy"] < 0.5 <= last["eval/accuracy"] and last["stopped"]


def commands():
    for page in PAGES:
        for line in "".join(blocks(page, "")).replace("\\\n", "").splitlines():
            if match := re.search(r"python -m (jgrpo\.\S+)(.*)", line):
                yield pytest.param(match[1], match[2], id=f"{page.stem}:{match[1]}")
            elif line.startswith("--config."):
                yield pytest.param(
                    "jgrpo.train", f"--config=quickstart --workdir=x {line}", id=page.stem
                )


class Accepted(Exception):
    """A command has read its flags, and would now begin."""


@pytest.mark.parametrize(("module", "given"), list(commands()))
def test_a_command_takes_its_flags(finished, monkeypatch, module, given):
    def begin(*_, **__):
        raise Accepted

    monkeypatch.setattr(runtime, "configure_process", begin)
    monkeypatch.setattr("jgrpo.reporting.html.write_page", begin)
    monkeypatch.setattr("jgrpo.comparison.runner.complete", begin)
    monkeypatch.setattr("jgrpo.check.check_devices", begin)
    Path("experiments").symlink_to(ROOT / "experiments")
    Path("my_run.py").write_text(*blocks(ROOT / "docs/configuration.md", "python"))
    for name in ("quickstart", "mine", "lora"):
        Path("runs", name).mkdir(parents=True)
        for file in ("config.json", "metrics.jsonl"):
            shutil.copy(finished / file, Path("runs", name))
    with pytest.raises(Accepted):
        importlib.import_module(module).main(shlex.split(given, comments=True))


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", FENCE.sub("", page.read_text()))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        other = page.parent / target if target else page
        assert other.exists(), target
        assert not anchor or anchor in anchors(other), f"{target}#{anchor}"
    assert page == PAGES[0] or f"({page.relative_to(ROOT)})" in PAGES[0].read_text()


def test_the_reference_is_current():
    render = runpy.run_path(str(ROOT / "docs/reference.py"))["render"]
    assert (ROOT / "docs/reference.md").read_text() == render(), "run python docs/reference.py"


def test_the_page_on_extending(monkeypatch):
    names = {"Method": Method, "Verifier": Verifier}
    method, verifier, entry, trial = blocks(ROOT / "docs/extending.md", "python")
    exec(verifier, names)
    monkeypatch.setitem(METHODS, "mine", eval(method, names))
    test_methods.test_descent_raises_the_likelihood_of_the_better_responses("mine")
    exec(trial, names)
    assert Path("runs/tiny/model/model.safetensors").exists()

    monkeypatch.setitem(VERIFIERS, "anagram", eval(entry, names))
    assert [
        verify("anagram", text, "listen") for text in ("<think>a</think>Silent", "silence")
    ] == [1, 0]
    with pytest.raises(ValueError, match="the anagram verifier needs a word"):
        verify("anagram", "a", 7)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_modules_and_tests_that_a_page_names_exist(page):
    tests = "".join(path.read_text() for path in (ROOT / "tests").rglob("*.py"))
    for name in re.findall(r"`(test_\w+)`", page.read_text()):
        assert f"def {name}(" in tests
    for path in re.findall(r"`(?!reasoning_gym)(\w+/[\w/]+\.py)`", page.read_text()):
        assert (ROOT / path).exists() or (ROOT / "jgrpo" / path).exists(), path


def test_every_verifier_is_in_the_manual():
    named = "".join(page.read_text() for page in PAGES if page.stem in ("rewards", "judges"))
    internal = CONTAINED_GYM, REMOTE_GYM
    assert [name for name in VERIFIERS if f"`{name}`" not in named and name not in internal] == []
