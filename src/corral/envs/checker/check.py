"""Runs the trials in worker processes, so that a simulator that hangs or crashes is a finding too."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from corral.core.errors import SimulatorError
from corral.envs.adapters.contract import Request
from corral.envs.checker.findings import CheckFinding
from corral.envs.checker.inspector import Inspector, TrialProgress
from corral.envs.engine.envs import Envs
from corral.envs.engine.options import EngineOptions, require_count
from corral.envs.engine.reset_rules import reset_rule
from corral.envs.make import make
from corral.envs.rendering import offscreen_rendering
from corral.envs.resolve import Wrapper, as_list, name_of, resolve

_SECONDS_TO_COMPILE = 300  # for the kernels of our own simulators, on a cold cache and a busy machine
# Each group builds the simulator anew. Some can be built only once in a process, so a group that fails after
# another gets a second chance in a new one.
_GROUPS = (("start", "play", "replay", "compare_goal_rewards"), ("compare_copies",), ("restore",), ("draw",))
_ACTIVITIES = {
    "start": "being built",
    "play": "playing",
    "replay": "playing from a seed",
    "compare_goal_rewards": "computing rewards",
    "compare_copies": "a second copy was open",
    "restore": "saving and restoring its state",
    "draw": "rendering",
    "finish": "closing",
}
_SLOW = "If it was only slow, as when it compiles, raise --set step_timeout. Nothing after this was checked."


@dataclass(frozen=True)
class CheckResult:
    played: str
    findings: list[CheckFinding]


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
) -> CheckResult:
    """Play a simulator at random, and return what is wrong with it, faults first.

    Args:
        env: Anything that `corral.make` takes.
        seconds: About the longest time to play for.
        step_timeout: A trial that overruns `seconds` by this much has hung. With None it runs in this process.
        n_envs: The size of the batch, if the simulator is batched.
        env_kwargs: Arguments for its constructor.
        wrappers: Applied as in training.
        source_autoreset: The reset rule of a batched simulator, in place of the one that it declares.
        vector_entry_point: Whether to check the batched form of a Gymnasium id.
    """
    require_count("n_envs", n_envs, 1)
    EngineOptions(step_timeout=step_timeout)  # refuses a bad one
    rule = None if source_autoreset is None else reset_rule(source_autoreset, "source_autoreset")
    request = Request(name_of(env), n_envs, None, dict(env_kwargs or {}), None, evaluation=True)
    plain, drawing = (
        resolve(env, replace(request, render_mode=mode), as_list(wrappers), vector_entry_point, rule)
        for mode in (None, "rgb_array")
    )
    limit = None if step_timeout is None else seconds + step_timeout
    if limit is not None and isinstance(env, str) and env.startswith("corral/"):
        limit += _SECONDS_TO_COMPILE
    progress, groups = TrialProgress(), list(_GROUPS)
    build, backend = partial(Inspector, plain, drawing, seconds), "inline" if limit is None else "process"
    with offscreen_rendering():
        while groups and not progress.has_stopped:
            with make(build, backend=backend, step_timeout=limit) as inspector:
                progress = _run(inspector, groups.pop(0), progress, limit)
                while groups and not progress.has_stopped:
                    outcome = _run(inspector, groups[0], deepcopy(progress), limit)
                    if outcome.has_failed and limit is not None:
                        break
                    progress, groups = outcome, groups[1:]
    if progress.mistake:
        raise progress.mistake
    return CheckResult(progress.played, sorted(progress.findings.values(), key=lambda finding: not finding.is_fault))


def _run(inspector: Envs, trials: Sequence[str], progress: TrialProgress, limit: float | None) -> TrialProgress:
    for trial in () if trials[0] in progress.skipped else (*trials, "finish"):
        try:
            progress = inspector.call("attempt", trial, progress)[0]
        except SimulatorError as error:  # the worker is gone
            name = "render" if trial == "draw" else "error"
            hung = "step_timeout" in str(error)
            what = f"hung for {limit:g} s" if hung else str(error).rpartition("its worker process ")[2].rstrip(".")
            progress.stop(CheckFinding(name, f"It {what}, while {_ACTIVITIES[trial]}.", True, _SLOW if hung else None))
        if progress.has_stopped:
            break
    return progress
