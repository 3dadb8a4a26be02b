"""Runs tool calls: the user's functions in worker processes, the model's Python in a sandbox."""

import asyncio
import contextlib
import functools
import inspect
import json
import textwrap
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any

from jgrpo.config.functions import Function
from jgrpo.config.sections.rewards import SandboxConfig
from jgrpo.config.sections.rollout import PYTHON_TOOL, ToolsConfig
from jgrpo.rewards import functions
from jgrpo.rewards.pool import Pool
from jgrpo.rewards.sandbox.bubblewrap import Sandbox
from jgrpo.rewards.scores import RewardError
from jgrpo.system import InputError, RunError
from jgrpo.system.background import Background
from jgrpo.tools.calls import Call

_CHARACTERS_PER_TOKEN = 64  # A generous bound, to cut output that cannot fit in a response.
_loaded: dict[str, Callable[..., Any]] = {}  # The tools that this worker has loaded, by name.


def _load(tools: Sequence[Function], takes_text: bool) -> None:
    for tool in tools:
        _loaded[tool.name] = tool.load(once=True)[1]
        try:
            if takes_text:
                inspect.signature(_loaded[tool.name]).bind("")
        except TypeError as error:
            raise InputError(f"with tags, the tool {tool} must take one text: {error}") from None


def _run(call: Call) -> Call:
    """Runs a call in a worker process, and returns it with its output or error."""
    function, given, started = _loaded[call.name], call.arguments, time.perf_counter()
    try:
        if isinstance(given, str):
            result = functions.call(functools.partial(function, given), {})
        else:
            result = functions.call(function, given)
        is_data = isinstance(result, dict | list)
        call = call._replace(
            output=json.dumps(result, ensure_ascii=False, default=str) if is_data else str(result)
        )
    except (Exception, SystemExit) as error:
        call = call.failed(f"{type(error).__name__}: {error}")
    return call._replace(seconds=time.perf_counter() - started)


class Toolbox:
    """Runs calls in the background. Failures go to the model; only a broken sandbox raises."""

    def __init__(self, config: ToolsConfig, sandbox: SandboxConfig, max_new_tokens: int) -> None:
        self._config, self._sandbox = config, Sandbox(sandbox)
        self._user_tools = [tool for tool in config.parsed if tool.target != PYTHON_TOOL]
        self._characters = max_new_tokens * _CHARACTERS_PER_TOKEN
        warm_up = functools.partial(_load, self._user_tools, config.syntax == "tags")
        self._pool, self._background = Pool(config.workers, warm_up), Background()

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        with contextlib.closing(self._pool), self._background:
            if len(self._user_tools) < len(self._config.parsed):
                self._background.start(self._sandbox.check("the python tool")).result()
            if self._user_tools:
                self._pool.start("tools.functions")
            yield

    def submit(self, call: Call) -> Future[Call]:
        return self._background.start(self._answer(call))

    async def _answer(self, call: Call) -> Call:
        limit = self._config.timeout
        try:
            if call.failure:
                return call
            if any(tool.name == call.name for tool in self._user_tools):
                call = await asyncio.wrap_future(self._pool.submit(_run, call, timeout=limit))
            else:
                call = await self._python(call)
        except TimeoutError:
            return call._replace(
                output=f"no result in {limit:g} s", failure="timeout", seconds=limit
            )
        except RewardError:
            return call.failed("the tool crashed")
        return call._replace(output=call.output[: self._characters])

    async def _python(self, call: Call) -> Call:
        code = call.arguments if isinstance(call.arguments, str) else call.arguments.get("code")
        if not isinstance(code, str):
            return call.failed("it takes a program as `code`")
        try:
            run = await self._sandbox.run(textwrap.dedent(code), seconds=self._config.timeout)
        except RewardError as error:
            raise RunError(f"the python tool: {error}") from error
        call = call._replace(seconds=run.seconds, output=run.stdout.rstrip("\n"))
        if run.ending == "timeout":
            raise TimeoutError
        if run.ending == "flooded":
            return call.failed("it printed too much")
        if run.ending == "failed":
            return call.failed((run.stdout + run.stderr).strip() or "it crashed")
        return call
