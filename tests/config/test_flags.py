import operator
import re

import pytest

from jgrpo.config.flags import parse_flags
from jgrpo.config.idle import idle_settings
from jgrpo.config.schema import KEYS
from jgrpo.system import InputError


def parse(*flags, config="quickstart"):
    return parse_flags([f"--config={config}", "--workdir=run", *flags])[0]


def test_flags_override_the_preset():
    config = parse(
        "--config.optimizer.learning_rate=3e-5",
        "--config.loss.clip_high",
        "1",
        "--config.trainer.remat",
        "--noconfig.traces.enabled",
        "--config.data.system_prompt=Be brief, please.",
        "--config.data.eval=",
        "--config.num_epochs=2",
    )
    assert (config.optimizer.learning_rate, config.loss.clip_high) == (3e-5, 1.0)
    assert (config.trainer.remat, config.traces.enabled) == (True, False)
    assert (config.data.system_prompt, config.data.eval) == ("Be brief, please.", "")
    assert (config.num_steps, config.num_epochs) == (None, 2)
    assert parse().trainer.remat is None
    assert parse("--noconfig.trainer.remat").trainer.remat is False


@pytest.mark.parametrize(
    ("values", "stop"),
    [
        (["</answer>"], ("</answer>",)),
        (["a, b", "42", "####"], ("a, b", "42", "####")),
        ([r"('\n\n', 'Q:')"], ("\n\n", "Q:")),
    ],
)
def test_stop_strings(values, stop):
    assert parse(*(f"--config.rollout.stop={value}" for value in values)).rollout.stop == stop


@pytest.mark.parametrize(
    ("key", "values", "result", "lost"),
    [
        ("reward.function", "a.py:f b.py:f a.py:f", "b.py:f + a.py:f", ""),
        ("reward.function", "a.py:f a.py:f:weight=2", "a.py:f:weight=2", "a.py:f"),
        ("tools.functions", "python a.py:f b.py:f", "python + b.py:f", "a.py:f"),
        ("data.train", "a.csv b.csv", "b.csv", "a.csv"),
    ],
)
def test_a_repeated_flag_adds_or_says_what_it_replaces(caplog, key, values, result, lost):
    config = parse(*(f"--config.{key}={value}" for value in values.split()))
    assert operator.attrgetter(key)(config) == result
    assert [line.partition(" replaces ")[2] for line in caplog.messages] == [lost] * bool(lost)


def test_the_base_preset_is_neutral():
    config = parse_flags(["--workdir=w", "--config.model.name=m", "--config.data.train=d"])[0]
    assert (
        config.loss.kl_coef == config.optimizer.weight_decay == config.optimizer.warmup_steps == 0
    )
    assert config.stream.filter_equal_rewards
    assert not idle_settings(config)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--config.optimizer.learning_rte=1", "did you mean optimizer.learning_rate"),
        ("--config.learning_rate=1", "did you mean optimizer.learning_rate"),
        ("--config.rolout.top_p=1", "did you mean rollout.top_p"),
        ("--config.model=x", "did you mean model.name"),
        ("--num_steps=3", "--config.num_steps"),
        ("--config.seed=one", "config.seed"),
        ("--config.seed", "config.seed"),
        ("--config.rollout.top_p=1.5", "rollout.top_p must be at most 1"),
        ("--config.rollout.temperature=nan", "rollout.temperature must be a finite number"),
        ("--config.loss.advantages=gae", "one of standard, centered, .* or file.py:name"),
        ("--config.optimizer.kind=adam", "optimizer.kind must be one of adamw, sgd"),
        ("--config.loss.advantages=pass_at_k:k=8", "a whole k from 1 to 7"),
        ("--config.loss.kind=sapo:tau_positive=hot", "tau_positive must be a finite number"),
        ("--config.reward.overlong_buffer=9999", "exceeds rollout.max_new_tokens"),
        ("--config.callbacks=mine", "callbacks must be written file.py:name"),
        ("--config.loss.kind=ppo", "loss.kind must be one of grpo, dapo"),
        ("--config.rollout.stop=", "not empty"),
        ("--config.rollout.top_k=1", "nothing can be learnt"),
        ("--config.trainer.minibatches=17", "exceeds rollout.prompts_per_step"),
        ("--config.trainer.pack_length=8", "cannot hold"),
        ("--config.trainer.pack_length=100000000", "pack_length must be at most 524288"),
        ("--config.rollout.group_size=1000000", "group_size must be at most 16384"),
        ("--config.rollout.prompts_per_step=1000000", "8,000,000 responses .* at most 524,288"),
        ("--config.stream.async_steps=9999", "1,280,000 responses .* at most 524,288"),
        ("--config.trainer.microbatch_size=1000000", "microbatch_size must be at most 4096"),
        ("--config.lora.rank=1000000", "lora.rank must be at most 4096"),
        ("--config.eval.samples=1000000", "eval.samples must be at most 16384"),
        ("--config.num_steps=3 --config.num_epochs=1", "both set"),
        ("--config.num_steps=0 --config.data.eval=", "only evaluates"),
        (
            "--config.optimizer.name=sgd",
            "unknown key optimizer.name; optimizer has kind, learning_rate, ",
        ),
        ("--config.model.name=", "set --config.model.name"),
        ("--config.data.system_prompt=Be brief", "unexpected argument 'brief'"),
        ("--config=quikstart", "unknown preset"),
        ("--config=absent.py", "no Python file"),
        ("--workdir=", "set --workdir"),
        ("--config.vllm.urls=localhost:8000", "must be http://HOST:PORT"),
        ("--config.vllm.urls=http://a:1,http://b:2", "repeat the flag"),
        ("--config.vllm.urls=http://a:1 --config.vllm.urls=http://a:1/v1/", "twice"),
        ("--config.vllm.urls=http://me:secret@a", "no password; put the key in VLLM_API_KEY$"),
        ("--config.vllm.sync_dir=gs://a", "must be a folder"),
        ("--config.vllm.args=--api_key=x", "must not hold --api-key"),
        ("--config.vllm.args='", "cannot split"),
        ("--config.reward.function=a.py:f:wait=2", "no option 'wait'"),
        ("--config.reward.function=a.py:f:weight=nan", "weight must be a finite number"),
        ("--config.reward.verifier_weight=0", "there is no reward"),
        ("--config.reward.remap_verifier=math", "old=new"),
        ("--config.tools.functions=a.py:output", "needs a name, other than"),
        ("--config.tools.functions=search", "file.py:name"),
        ("--config.judge.url=localhost", "judge.url must be http"),
        (
            "--config.rollout.engine=vllm --config.vllm.sync_every=3 "
            "--config.stream.max_staleness=1",
            "must be at least 2",
        ),
    ],
)
def test_mistakes_are_named(flags, message):
    with pytest.raises(InputError, match=message):
        parse(*flags.split())


def config_file(tmp_path, line):
    (tmp_path / "mine.py").write_text(
        "from jgrpo.config import preset\n"
        f"def get_config():\n  config = preset('quickstart')\n  {line}\n  return config\n"
    )
    return tmp_path / "mine.py"


def test_a_config_file(tmp_path):
    file = config_file(tmp_path, "config.seed = 5; config.rollout.stop = ['x']")
    config = parse("--config.num_steps=2", config=file)
    assert (config.seed, config.num_steps, config.rollout.stop) == (5, 2, ("x",))


def test_a_config_file_takes_what_a_flag_takes(tmp_path):
    line = "import pathlib; config.data.transform = 'f.py:g'; config.model.name = pathlib.Path('m')"
    config = parse(config=config_file(tmp_path, line))
    assert (config.data.transform, config.model.name) == (("f.py:g",), "m")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("config.loss.kl_coeff = 1", "did you mean loss.kl_coef"),
        ("config.seed = 'a'", "line 4: seed must be a whole number, not 'a'"),
        ("config = None", "must return a ConfigDict"),
    ],
)
def test_mistakes_in_a_config_file(tmp_path, line, message):
    with pytest.raises(InputError, match=message):
        parse(config=config_file(tmp_path, line))


def test_a_setting_without_effect_is_reported():
    config = parse("--config.loss.kl_estimator=k1", "--config.loss.clip_low=0.1")
    assert [line.split()[0] for line in idle_settings(config)] == [
        "loss.kl_estimator",
        "loss.clip_low",
    ]


@pytest.mark.parametrize(
    ("setting", "remedy", "warning"),
    [
        ("loss.kind=gspo", "trainer.minibatches=2", "gradient of grpo.*trainer.minibatches"),
        ("loss.kind=cispo", "trainer.epochs=2", "gradient of dapo.*trainer.epochs"),
        ("loss.kl_estimator=k1 loss.kl_coef=0.1", "loss.kl_estimator=k2", "gradient is 0; k2"),
        ("loss.kind=dapo:dual_clip=3", "trainer.epochs=2", "dual_clip has no effect"),
        ("optimizer.kind=sgd optimizer.b1=0.5", "optimizer.kind=muon", "b1 has no effect"),
        ("reward.overlong_penalty=2", "reward.overlong_buffer=4", "penalty has no effect"),
        (
            "loss.importance_mode=token_mask loss.importance_cap=0",
            "loss.importance_cap=3",
            "mode has",
        ),
        ("optimizer.learning_rate=0", "num_steps=0", "no step changes the weights"),
        ("loss.advantage_eps=1e-4 loss.kind=dr_grpo", "loss.advantages=standard", "eps has no eff"),
    ],
)
def test_a_value_that_does_less_than_it_says_is_reported(setting, remedy, warning):
    flags = [f"--config.{flag}" for flag in setting.split()]
    (line,) = idle_settings(parse(*flags))
    assert re.search(warning, line)
    assert idle_settings(parse(*flags, f"--config.{remedy}")) == []


def test_a_backslash_that_the_shell_left_is_reported():
    (line,) = idle_settings(parse(r"--config.rollout.stop=\n\n"))
    assert line.endswith(r"in bash or zsh, write --config.rollout.stop=$'\n\n'")
    meant = "--config.rollout.stop=\n\n", r"--config.data.system_prompt=Use \neq and \boxed{}"
    assert idle_settings(parse(*meant)) == []


def test_each_engine_reports_the_settings_that_are_not_its_own():
    def idle(*more):
        flags = "rollout.slots=2", "vllm.slots=2", "vllm.engines=2", *more
        return [line.split()[0] for line in idle_settings(parse(*map("--config.".__add__, flags)))]

    assert idle() == ["vllm.slots", "vllm.engines"]
    assert idle("rollout.engine=vllm") == ["rollout.slots"]
    assert idle("rollout.engine=vllm", "vllm.urls=http://a") == ["rollout.slots", "vllm.engines"]


def test_help_explains_every_key(capsys):
    with pytest.raises(SystemExit, match="0"):
        parse_flags(["--help"])
    text = "".join(capsys.readouterr().out.split())
    for key in KEYS.values():
        assert f"--config.{key.path}=" in text
        assert "".join(key.help.split()) in text
