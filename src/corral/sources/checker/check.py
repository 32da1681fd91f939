"""Runs the trials in a worker process, so that a simulator that hangs or crashes is a finding too."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import gymnasium

from corral.core.errors import InputError, SimulatorError
from corral.sources.checker import trials
from corral.sources.checker.findings import Finding, UncheckableError
from corral.sources.checker.subject import Subject
from corral.sources.contract import Request
from corral.sources.make import make
from corral.sources.resolve import Wrapper, as_list, name_of, resolve
from corral.vector.block import Source, fault_from
from corral.vector.fleet import EngineOptions, require_count
from corral.vector.reset_rules import reset_rule

_SECONDS_TO_COMPILE = 300  # for the kernels of our own simulators, on a cold cache and a busy machine


@dataclass(frozen=True)
class Verdict:
    played: str
    findings: list[Finding]


def check(
    env: Any,
    *,
    seconds: float = 10,
    step_timeout: float | None = 30,
    n_envs: int = 4,
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: Sequence[Wrapper] = (),
    source_autoreset: str | None = None,
    vector_entry_point: bool = False,
) -> Verdict:
    """Play for about `seconds` at most. Without a `step_timeout` the simulator runs in this process."""
    require_count("n_envs", n_envs, 1)
    EngineOptions(step_timeout=step_timeout)  # refuses a bad one
    rule = None if source_autoreset is None else reset_rule(source_autoreset, "source_autoreset")
    request = Request(name_of(env), n_envs, None, dict(env_kwargs or {}), None, evaluation=True)
    plain, drawing = (
        resolve(env, replace(request, render_mode=mode), as_list(wrappers), vector_entry_point, rule)
        for mode in (None, "rgb_array")
    )
    build = partial(_Inspector, plain, drawing, seconds)
    limit = None if step_timeout is None else seconds + step_timeout
    if limit is not None and isinstance(env, str) and env.startswith("corral/"):
        limit += _SECONDS_TO_COMPILE
    played, findings = "", {}
    with make(build, backend="inline" if limit is None else "process", step_timeout=limit) as inspector:
        for trial in ("start", "play", "replay", "draw"):
            try:
                played, findings, go_on = inspector.call(trial)[0]
            except SimulatorError as error:  # the worker is gone
                name = "render" if trial == "draw" else "error"
                hung = "step_timeout" in str(error)
                what = f"hung for {limit:g} s" if hung else _how_it_died(error)
                findings[name] = Finding(name, f"It {what}, while {_DOING[trial]}.", True, _SLOW if hung else None)
                break
            if isinstance(go_on, InputError):
                raise go_on
            if not go_on:
                break
    return Verdict(played, sorted(findings.values(), key=lambda finding: not finding.is_fault))


_DOING = {"start": "being built", "play": "playing", "replay": "playing from a seed", "draw": "rendering"}
_SLOW = "If it was only slow, as when it compiles, raise --set step_timeout. Nothing after this was checked."


def _how_it_died(error: SimulatorError) -> str:
    return str(error).rpartition("its worker process ")[2].rstrip(".")


Progress = tuple[str, dict[str, Finding], bool | InputError]


class _Inspector(gymnasium.Env[Any, Any]):
    """An env only so that the engine will host it. Each trial reports all that is known so far."""

    observation_space = action_space = gymnasium.spaces.Discrete(1)

    def __init__(self, plain: Source, drawing: Source, seconds: float) -> None:
        self._plain, self._drawing, self._seconds = plain, drawing, seconds
        self._findings: dict[str, Finding] = {}
        self._played = ""
        self._env: Any = None

    def _open(self, source: Source) -> None:
        self.close()
        self._subject: Subject | None = None
        self._env = source.build()
        self._subject = Subject(self._env, source.autoreset, self._findings)

    def _attempt(self, trial: Callable[[], None], blame: Callable[[str], Finding]) -> Progress:
        try:
            trial()
        except UncheckableError as error:
            finding = error.finding
        except Exception as error:
            if isinstance(error, InputError) and self._env is None and not self._played:
                return "", {}, error  # the command was wrong, not the simulator
            call = self._subject.call if self._subject else "its constructor"
            finding = blame(str(fault_from(error, "It", range(0), call)))
        else:
            return self._played, self._findings, True
        self._findings[finding.name] = finding
        return self._played, self._findings, False

    def start(self) -> Progress:
        return self._attempt(lambda: self._open(self._plain), partial(Finding, "error"))

    def play(self) -> Progress:
        def trial() -> None:
            assert self._subject
            trials.try_spaces(self._subject)
            self._played = trials.try_episodes(self._subject, 0.8 * self._seconds)

        return self._attempt(trial, partial(Finding, "error"))

    def replay(self) -> Progress:
        assert self._subject
        return self._attempt(partial(trials.try_seeds, self._subject, 0.2 * self._seconds), partial(Finding, "error"))

    def draw(self) -> Progress:
        def trial() -> None:
            if "rgb_array" not in getattr(self._env, "metadata", {}).get("render_modes", ()):
                return
            if getattr(self._env, "render_mode", None) != "rgb_array" and not self._drawing.borrowed:
                self._open(self._drawing)
            assert self._subject
            if getattr(self._env, "render_mode", None) == "rgb_array":
                trials.try_rendering(self._subject)
            else:
                cure = "Take render_mode in its constructor or factory, and keep it as self.render_mode."
                self._subject.note(Finding("render", "It lists rgb_array, but cannot be asked for it.", False, cure))

        with warnings.catch_warnings(action="ignore"):  # the finding says it better
            return self._attempt(trial, trials.rendering_failure)

    def close(self) -> None:
        env, self._env = self._env, None
        if hasattr(env, "close") and not self._plain.borrowed:
            env.close()
