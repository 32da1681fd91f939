"""Gathers the evidence for a run's verdict: recorded evaluations, baselines, and what more a close call needs."""

import math
import time
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from corral.core.errors import SimulatorError
from corral.core.notices import notice
from corral.data.collector import RolloutAbandonedError
from corral.reporting.diagnosis.evidence import Evidence, Play, beats, standard_error
from corral.reporting.diagnosis.findings import action_text, usual_action
from corral.reporting.diagnosis.judging import judge
from corral.reporting.diagnosis.verdict import Verdict
from corral.runs.controllers import NEUTRAL_ACTION, RANDOM_PLAY, FixedPlayer, NewPlayer, baseline_players
from corral.runs.evaluation import Evaluation, baseline_length
from corral.runs.playing import Player
from corral.runs.recording import Recording
from corral.training.periodic_evaluation import PeriodicEvaluation

_BASELINE_SHARE = 0.004  # of the budget, for each
_FEWEST_EPISODES, _CHEAP_STEPS = 2, 2000
_SECONDS_BETWEEN_VERDICTS, _GROWTH_BETWEEN_VERDICTS = 10, 1.25


class Diagnosis:
    """Baselines play the evaluation's first episodes, on its envs.

    Args:
        evaluations: The run's periodic ones.
        is_wanted: Whether anyone would see a verdict. Otherwise nothing is recorded or played unless `verdict` asks.
    """

    def __init__(self, evaluations: PeriodicEvaluation, is_wanted: bool) -> None:
        self.evaluations, self.progress, self.is_wanted = evaluations, evaluations.progress, is_wanted
        self.evaluator, self.has_folder = evaluations.evaluator, evaluations.records is not None
        self.play: Play | None = None  # of the best policy where a folder keeps that, and otherwise of the latest
        self.baselines: dict[str, Play] = {}
        self.latest: Verdict | None = None
        self._players: dict[str, NewPlayer | None] = {}  # None for a baseline that the simulator has refused
        self._episode_cap, self._judged_at = self.progress.episode_cap, -math.inf

    @property
    def is_behind(self) -> bool:
        """Whether the run has trained since its latest verdict."""
        return (
            self.is_wanted
            and self.evaluations.collected > 0
            and not (self.latest and self.latest.steps == self.progress.steps)
        )

    @property
    def is_due(self) -> bool:
        """At the end of a `learn` call. A loop of short ones does not pay for a verdict in each."""
        if not self.is_behind or not self.latest:
            return self.is_behind
        has_grown = self.progress.steps >= _GROWTH_BETWEEN_VERDICTS * self.latest.steps
        return has_grown or time.monotonic() > self._judged_at + _SECONDS_BETWEEN_VERDICTS

    def add(self, result: Evaluation, recording: Recording, after_step: Callable[[], None]) -> None:
        """Take an evaluation of the policy. The first is followed by those of the baselines."""
        if self.progress.episode_cap != self._episode_cap:  # returns of cut episodes and of whole ones do not compare
            self._episode_cap, self.play, self.baselines = self.progress.episode_cap, None, {}
        if not (self.has_folder and self.play and self.play.result.mean > result.mean):
            self.play = Play(result, recording, self.progress.steps)
        agent = self.evaluator.agent
        self._players = self._players or dict(baseline_players(agent.policy, agent.config.seed))
        with suppress(RolloutAbandonedError):
            for name in [name for name in self._players if name not in self.baselines]:
                self._score_baseline(name, self._affordable_episodes(result), after_step)

    def _affordable_episodes(self, result: Evaluation) -> int:
        """A few suffice unless the call is close, and then `verdict` plays more."""
        budget, played = self.evaluations.budget, len(result.returns)
        if budget.is_cap:
            length = self.progress.length(self.evaluator.agent.config)
            share = max(_BASELINE_SHARE * length, min(_CHEAP_STEPS, length / 10)) / max(sum(result.lengths), 1)
        else:
            share = _BASELINE_SHARE * budget.seconds / max(self.progress.evaluation_seconds, 1e-9)
        return min(max(int(share * played), _FEWEST_EPISODES), played)

    def _score_baseline(self, name: str, episodes: int, after_step: Callable[[], None]) -> None:
        """A simulator may refuse actions that its policy never takes, and that must not end the run."""
        if not (new_player := self._players[name]) or (name != RANDOM_PLAY and RANDOM_PLAY not in self.baselines):
            return
        try:
            self.baselines[name] = self._play(new_player, episodes, after_step)
        except SimulatorError as error:
            self._players[name] = None
            self.evaluator.close()
            notice(f"The simulator failed under {name}, so that is no baseline: {str(error).splitlines()[0]}")

    def _play(self, new_player: NewPlayer, episodes: int, after_step: Callable[[], None]) -> Play:
        assert self.play
        length = baseline_length(self.play.result)
        with self.progress.timing("evaluation"), self.evaluator.recording(new_player) as recording:
            return Play(self.evaluator.run_up_to(length, episodes, after_step), recording, self.progress.steps)

    def verdict(self, after_step: Callable[[], None] | None) -> Verdict:
        """Judge the run as it stands.

        Args:
            after_step: Called after each step that is still played, and may abandon that. With None, none is.
        """
        agent, sampled = self.evaluator.agent, None
        with suppress(RolloutAbandonedError):
            if after_step and self._complete_plays(after_step):
                sampled = self._sampled_play(after_step)
        engine, preprocessor = agent.envs.engine, agent.policy.preprocessor
        ignored = {leaf.name for leaf in preprocessor.layout.leaves if leaf not in preprocessor.actor_leaves}
        parallel_steps = engine.count if engine.step_wait else engine.groups
        evidence = Evidence(self.progress, self.play, self.baselines, self.has_folder, parallel_steps, ignored, sampled)
        self.latest, self._judged_at = judge(evidence), time.monotonic()
        if records := self.evaluations.records:
            self.latest.write(records.folder.verdict)
        return self.latest

    def _complete_plays(self, after_step: Callable[[], None]) -> bool:
        """Returns whether there are baselines."""
        if not self.play or not (self.has_folder or self.play.steps == self.progress.steps):
            with self.progress.timing("evaluation"), self.evaluator.recording() as recording:
                result = self.evaluations.score(after_step)
            self.add(result, recording, after_step)
        assert self.play
        result, layout = self.play.result, self.evaluator.agent.envs.action_layout
        action, share = usual_action(self.play)
        # Among plain choices, the one that a policy prefers is the likeliest to mean doing nothing.
        if (
            share > 0.5
            and NEUTRAL_ACTION not in self._players
            and not self.evaluator.agent.policy.preprocessor.mask_leaf
        ):
            ends = np.cumsum([leaf.size for leaf in layout.leaves])[:-1]
            parts = [part.reshape(leaf.shape) for part, leaf in zip(np.split(action, ends), layout.leaves, strict=True)]
            name = f"always taking action {action_text(action)}"
            self._players.setdefault(name, lambda envs: FixedPlayer(envs, parts))
        for name in self._players:
            if name not in self.baselines:
                self._score_baseline(name, self._affordable_episodes(result), after_step)
        for name, play in list(self.baselines.items()):
            is_close = not beats(result, play.result, self.baselines[RANDOM_PLAY].result, errors=5)
            was_cut = play.result.cut_short and max(play.result.lengths) < max(result.lengths)
            if is_close and (was_cut or len(play.result.returns) < len(result.returns)):
                self._score_baseline(name, len(result.returns), after_step)
        return bool(self.baselines)

    def _sampled_play(self, after_step: Callable[[], None]) -> Play | None:
        """Only where the training episodes, which are sampled, score clearly above the greedy policy."""
        assert self.play
        agent, greedy, curve = self.evaluator.agent, self.play.result, self.progress.curve
        training = curve.around(1).mean if curve.points else self.progress.recent_return
        if training is None or not agent.config.eval_deterministic:
            return None
        span = training - min(greedy.mean, self.baselines[RANDOM_PLAY].result.mean)
        if training - greedy.mean <= max(2 * standard_error(greedy.returns), span / 4):
            return None
        policy, config = agent.policy, agent.config
        episodes = len(greedy.returns)
        return self._play(lambda envs: Player(policy, envs, False, config.seed, config.kernels), episodes, after_step)
