import contextlib

import pytest

from jgrpo.engines.vllm import member
from tests.engines.vllm.mock import Mock


@pytest.fixture
def mocks(tiny_folder, monkeypatch):
    """Starts a given number of mock servers, and shortens the client's heartbeat and backoff."""
    for name, seconds in {"HEARTBEAT": 0.2, "FIRST_BACKOFF": 0.01, "LAST_BACKOFF": 0.1}.items():
        monkeypatch.setattr(member, name, seconds)
    with contextlib.ExitStack() as stack:

        def make(count, model=tiny_folder):
            servers = [Mock(model) for _ in range(count)]
            for server in servers:
                stack.callback(server.kill)
            return servers

        yield make


@pytest.fixture
def run(train, tmp_path):
    """Trains against mock servers. Evaluation is off by default."""

    def go(servers, *settings, **options):
        urls = (f"vllm.urls={server.url}" for server in servers)
        own = "rollout.engine=vllm", "vllm.max_mismatch=9", "vllm.patience=20", "data.eval="
        return train(tmp_path, *own, *urls, *settings, **options)

    return go
