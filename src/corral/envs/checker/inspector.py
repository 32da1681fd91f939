"""Opens the simulator for each trial, and turns whatever it raises into a finding."""

import warnings
from dataclasses import dataclass, field, replace
from typing import Any

import gymnasium

from corral.core.errors import InputError
from corral.envs.adapters.tensors import tensor_device
from corral.envs.checker import goals, repeating, trials
from corral.envs.checker.findings import CheckFinding, UncheckableError
from corral.envs.checker.subject import Subject
from corral.envs.engine.building import reach_of_copy
from corral.envs.engine.faults import discard, fault_from
from corral.envs.engine.sharing import find_sharing
from corral.envs.engine.sources import Source
from corral.envs.engine.wrapper_chains import wrapper_chain
from corral.envs.normalizers import without_normalizers


@dataclass
class TrialProgress:
    """All that is known so far. It goes to each trial and comes back."""

    played: str = ""
    findings: dict[str, CheckFinding] = field(default_factory=dict)
    skipped: set[str] = field(default_factory=set)  # the trials that do not apply to this simulator
    has_stopped: bool = False
    has_failed: bool = False  # it stopped at a fault
    mistake: InputError | None = None  # in the command, and not in the simulator

    def stop(self, finding: CheckFinding) -> None:
        self.findings[finding.name], self.has_stopped, self.has_failed = finding, True, finding.is_fault


class Inspector(gymnasium.Env[Any, Any]):
    """Runs the trials. It is a Gymnasium env only so that the engine can run it in a worker process."""

    observation_space = action_space = gymnasium.spaces.Discrete(1)

    def __init__(self, plain: Source, drawing: Source, seconds: float) -> None:
        self._plain, self._drawing, self._seconds = plain, drawing, seconds
        self._progress = TrialProgress()
        self._envs: list[Any] = []
        self._subject: Subject | None = None

    def attempt(self, trial: str, progress: TrialProgress) -> TrialProgress:
        self._progress = progress
        try:
            getattr(self, trial)()
        except UncheckableError as error:
            progress.stop(error.finding)
        except BaseException as error:
            if isinstance(error, InputError) and trial == "start" and not self._envs:
                return TrialProgress(has_stopped=True, mistake=error)
            message = str(fault_from(error, "It", range(0), self._subject.call if self._subject else "its constructor"))
            progress.stop(trials.rendering_failure(message) if trial == "draw" else CheckFinding("error", message))
        return progress

    def _open(self, source: Source) -> Subject:
        self._subject = None
        self._envs.append(source.build())
        try:
            raw = without_normalizers(self._envs[-1])  # as in training
        except InputError as error:
            raise UncheckableError("running-statistics", str(error)) from None
        self._subject = Subject(raw, source.autoreset, reach_of_copy(source, raw), self._progress.findings)
        if raw is not self._envs[-1]:
            problem = "A wrapper normalises by running statistics, which would not reach the policy file."
            cure = "Corral leaves that wrapper out and normalises in the policy. The check leaves it out too."
            self._subject.note(CheckFinding("running-statistics", problem, False, cure))
        return self._subject

    @property
    def _current(self) -> Subject:
        assert self._subject
        self._subject.findings = self._progress.findings
        return self._subject

    def start(self) -> None:
        env = self._open(self._plain).env
        if tensor_device(env):  # a process may hold only one
            self._plain = self._drawing = replace(self._plain, build=lambda: env)
        applies = {
            "compare_copies": not (self._plain.borrowed or self._plain.remote or tensor_device(env)),
            "restore": all(hasattr(wrapper_chain(env)[-1], name) for name in ("get_state", "set_state")),
            "draw": "rgb_array" in getattr(env, "metadata", {}).get("render_modes", ()),
        }
        self._progress.skipped = {trial for trial in applies if not applies[trial]}

    def play(self) -> None:
        trials.try_spaces(self._current)
        self._progress.played = trials.try_episodes(self._current, 0.7 * self._seconds)

    def replay(self) -> None:
        repeating.try_seeds(self._current, 0.15 * self._seconds)

    def compare_goal_rewards(self) -> None:
        goals.try_goal_rewards(self._current, 0.1 * self._seconds)

    def compare_copies(self) -> None:
        try:
            sharing = find_sharing(self._plain.build)
        except InputError as error:
            raise UncheckableError("shared-world", str(error), "Build a new env in each call.") from None
        if sharing:
            name = "one-instance" if sharing.cause.startswith("only one") else "shared-world"
            problem = f"{sharing.cause[0].upper()}{sharing.cause[1:]}."
            self._progress.findings[name] = CheckFinding(name, problem, name == "shared-world" and sharing.is_certain)

    def restore(self) -> None:
        subject, found = self._open(self._plain), self._progress.findings
        is_alone = "compare_copies" in self._progress.skipped or found.keys() & {"shared-world", "one-instance"}
        repeating.try_saved_state(subject, lambda: subject if is_alone else self._open(self._plain), self._seconds / 10)

    def draw(self) -> None:
        with warnings.catch_warnings(action="ignore"):  # the finding says it better
            subject = self._open(self._drawing)
            if getattr(subject.env, "render_mode", None) == "rgb_array":
                trials.try_rendering(subject)
            else:
                cure = "Take render_mode in its constructor or factory, and keep it as self.render_mode."
                subject.note(CheckFinding("render", "It lists rgb_array, but cannot be asked for it.", False, cure))

    def finish(self) -> None:
        while self._envs and not self._plain.borrowed:
            self._current.call = "close()"
            self._envs.pop().close()

    def close(self) -> None:
        while self._envs and not self._plain.borrowed:
            discard(self._envs.pop())
