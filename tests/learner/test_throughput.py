import gzip

import pytest

from jgrpo.batching.packing import Group, Sample
from jgrpo.config.sections.model import LoraConfig
from jgrpo.learner.throughput import Meter
from jgrpo.models.hf.peft import lora_of
from jgrpo.models.lora import adapter_shapes


def test_flops_by_hand(tiny_model):
    model, params = tiny_model
    groups = [Group([1] * 3, [Sample([5] * 3, [0] * 3, 1), Sample([6] * 2, [0] * 2, 1)])]
    inputs, targets, pairs = 3 + 2 + 1, 5, (1 + 2 + 3) + (4 + 5) + 4
    layers, head = 2 * (2 * 32 * 32 + 2 * 16 * 32 + 3 * 48 * 32), 28 * 32
    attention = 3 * 2 * 2 * pairs * 2 * 32
    meter = Meter(model, params)
    assert meter.flops(groups) == 6 * (inputs * layers + targets * head) + attention
    assert meter.flops(groups * 2) == meter.flops(groups)  # Repeats are computed once.
    assert meter.rates(groups, 2.0) == {
        "time/update_tokens_per_second": 4,
        "time/mfu": pytest.approx(meter.flops(groups) / 2 / meter.peak),
    }
    adapter = adapter_shapes(model, lora_of(LoraConfig(rank=1, targets=("q_proj",)), model))
    frozen = 4 * (inputs * layers + targets * head)
    assert Meter(model, adapter).flops(groups) == frozen + attention + 6 * inputs * 2 * 64


@pytest.mark.slow
def test_a_profile_of_one_step(train, tmp_path, caplog):
    line = train(tmp_path, "num_steps=2", "profile.step=2", "data.eval=")[-1]
    assert min(line["time/mfu"], line["time/update_tokens_per_second"]) > 0
    (trace,) = (tmp_path / "profile").rglob("perfetto_trace.json.gz")
    assert b"accumulate" in gzip.decompress(trace.read_bytes())
    train(tmp_path, "num_steps=3", "profile.step=2", "data.eval=")
    assert "profile.step has no effect: this runs from step 3 to 3" in caplog.text
