"""Gathers the evidence for a run's verdict: recorded evaluations, baselines, and what more a close call needs."""

import math
import time
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from corral.core import clock
from corral.core.errors import CorralError, SimulatorError
from corral.core.notices import notice
from corral.data.collector import RolloutAbandonedError
from corral.nn.policy import Policy
from corral.reporting.diagnosis.evidence import Evidence, Play, beats, standard_error
from corral.reporting.diagnosis.findings import action_text, usual_action
from corral.reporting.diagnosis.judging import judge
from corral.reporting.diagnosis.verdict import Verdict
from corral.runs.controllers import NEUTRAL_ACTION, RANDOM_PLAY, FixedPlayer, NewPlayer
from corral.runs.evaluation import MAX_EPISODE_STEPS, Evaluation, baseline_length
from corral.runs.players import baseline_players, player_for
from corral.runs.recording import Recording
from corral.runs.storage.loading import load
from corral.training.periodic_evaluation import PeriodicEvaluation

AfterStep = Callable[[], None]  # is called after each step that is played, and may abandon the play
_BASELINE_SHARE, _POLICY_SHARE = 0.004, 0.02  # of the budget: for each baseline, and for a policy with no evaluation
_FEWEST_BASELINE_EPISODES, _FEWEST_POLICY_EPISODES = 2, 5
_CHEAP_STEPS, _SHORTEST_CAP = 2000, 1000
_SECONDS_BETWEEN_VERDICTS, _GROWTH_BETWEEN_VERDICTS = 10, 1.25


class Diagnosis:
    """Baselines play the evaluation's first episodes, on its envs.

    Args:
        evaluations: The run's periodic ones.
        is_wanted: Whether anyone would see a verdict. Otherwise nothing is recorded or played unless `verdict` asks.
    """

    def __init__(self, evaluations: PeriodicEvaluation, is_wanted: bool) -> None:
        self.evaluations, self.progress, self.is_wanted = evaluations, evaluations.progress, is_wanted
        self.evaluator, self.records = evaluations.evaluator, evaluations.records
        self.play: Play | None = None  # of the best policy where a folder keeps that, and otherwise of the latest
        self.baselines: dict[str, Play] = {}
        self.latest: Verdict | None = None
        self.is_finished = False  # whether the run has reached its goal
        self.has_cloned = False  # which trains a policy without an env step
        self._players: dict[str, NewPlayer | None] = {}  # None for a baseline that the simulator has refused
        self._deadline = math.inf  # on `corral.core.clock`, by which a play must be expected to end
        self._episode_cap, self._judged_at = self.progress.episode_cap, -math.inf

    @property
    def _has_best(self) -> bool:
        return self.records is not None and self.progress.best is not None

    @property
    def is_behind(self) -> bool:
        """Whether the run has trained since its latest verdict."""
        is_current = self.latest is not None and self.latest.steps == self.progress.steps
        return self.is_wanted and (self.evaluations.collected > 0 or self.has_cloned) and not is_current

    @property
    def is_due(self) -> bool:
        """At the end of a `learn` call. A loop of short ones does not pay for a verdict in each."""
        if not self.is_behind or not self.latest:
            return self.is_behind
        has_grown = self.progress.steps >= _GROWTH_BETWEEN_VERDICTS * self.latest.steps
        return has_grown or time.monotonic() > self._judged_at + _SECONDS_BETWEEN_VERDICTS

    def add(self, result: Evaluation, recording: Recording, after_step: AfterStep) -> None:
        """Take a periodic evaluation. The first is followed by those of the baselines."""
        if self.progress.episode_cap != self._episode_cap:  # returns of cut episodes and of whole ones do not compare
            self._episode_cap, self.play, self.baselines = self.progress.episode_cap, None, {}
        is_first, self._deadline = self.play is None, self.evaluations.budget.end
        if not (self._has_best and self.play and self.play.result.score > result.score):
            self.play = Play(result, recording, self.progress.steps)
        with suppress(RolloutAbandonedError):
            if is_first:
                self._score_missing_baselines(after_step)

    def conclude(self, after_step: AfterStep | None) -> None:
        """As `verdict`, for a run whose training is done. No failure here may cost the user that."""
        try:
            self.verdict(after_step, self.evaluations.budget.end)
        except Exception as error:
            self.evaluator.close()
            cause = str(error).partition("\n")[0]
            notice(f"The run has no verdict: {cause}")

    def verdict(self, after_step: AfterStep | None, deadline: float = math.inf) -> Verdict:
        """Judge the run as it stands. Without `after_step`, nothing more is played."""
        agent, sampled, self._deadline = self.evaluator.agent, None, deadline
        with suppress(RolloutAbandonedError):
            if after_step:
                self._play_the_users_policy(after_step)
                self._add_usual_action()
                self._score_missing_baselines(after_step)
                self._settle_close_calls(after_step)
                sampled = self._sampled_play(after_step)
        engine, preprocessor = agent.envs.engine, agent.policy.preprocessor
        ignored = {leaf.name for leaf in preprocessor.layout.leaves if leaf not in preprocessor.actor_leaves}
        parallel_steps = engine.count if engine.step_wait else engine.groups
        evidence = Evidence(self.progress, self.play, self.baselines, self._has_best, parallel_steps, ignored, sampled)
        self.latest = judge(evidence).model_copy(update={"is_final": self.is_finished})
        self._judged_at = time.monotonic()
        if self.records:
            self.latest.write(self.records.folder.verdict)
        return self.latest

    def _expected_seconds(self, episodes: int) -> float:
        evaluator = self.evaluator
        opening, share = evaluator.seconds_to_open, evaluator.envs_that_step(episodes) / evaluator.envs_that_step()
        return opening + min(share, 1) * (self.evaluations.expected_seconds() - opening)

    @property
    def seconds_to_reserve(self) -> float:
        """What a time budget must keep for its end: the last evaluation, and any baselines that have yet to play."""
        is_played = self.is_wanted and self.evaluator.agent.config.eval_every != 0
        if not (is_played or self.evaluations.is_on):
            return 0.0
        seconds = self.evaluations.expected_seconds()
        if not is_played or self.play or seconds > self.evaluations.budget.longest_evaluation:
            return seconds
        baselines = self._expected_seconds(2 * _FEWEST_BASELINE_EPISODES) - self.evaluator.seconds_to_open
        return min(seconds + baselines, self.evaluations.budget.longest_evaluation)

    def _play(self, new_player: NewPlayer, episodes: int, length: int, after_step: AfterStep) -> Play:
        if clock.now() + self._expected_seconds(episodes) > self._deadline:
            raise RolloutAbandonedError
        with self.progress.timing("evaluation"), self.evaluator.recording(new_player) as recording:
            return Play(self.evaluator.run_up_to(length, episodes, after_step), recording, self.progress.steps)

    def _acting(self, policy: Policy, deterministic: bool) -> NewPlayer:
        config = self.evaluator.agent.config
        return lambda envs: player_for(policy, envs, deterministic, config.seed, config.kernels)

    def _play_the_users_policy(self, after_step: AfterStep) -> None:
        """Unless a periodic evaluation has: the last one, or a best one from before a resume."""
        progress, policy, config = self.progress, self.evaluator.agent.policy, self.evaluator.agent.config
        episodes, length = config.eval_episodes, progress.episode_cap or MAX_EPISODE_STEPS
        if self.records and progress.best is not None:
            if self.play and self.play.result.score >= progress.best:
                return
            encoder, algo = (kind if isinstance(kind, type) else None for kind in (config.encoder, config.algo))
            with suppress(CorralError):
                policy = load(self.records.folder.path, encoder=encoder, algo=algo)
        elif self.play and self.play.steps == progress.steps:
            return
        else:  # a greedy policy may go round in circles, and a short run must not become mostly evaluation
            length = max(_SHORTEST_CAP, *(4 * episode.length for episode in progress.recent), 0)
            affordable = max(_POLICY_SHARE * progress.steps, _CHEAP_STEPS) // (progress.recent_length or length)
            episodes = min(max(int(affordable), _FEWEST_POLICY_EPISODES), episodes)
        play = self._play(self._acting(policy, config.eval_deterministic), episodes, length, after_step)
        self.play = play._replace(steps=policy.steps)

    def _add_usual_action(self) -> None:
        """Among plain choices, the one that a policy prefers is the likeliest to mean doing nothing."""
        assert self.play
        policy, (action, share) = self.evaluator.agent.policy, usual_action(self.play)
        self._players = self._players or dict(baseline_players(policy, self.evaluator.agent.config.seed))
        if share > 0.5 and NEUTRAL_ACTION not in self._players and not policy.preprocessor.mask_leaf:
            leaves = policy.coding.layout.leaves
            parts = np.split(action, np.cumsum([leaf.size for leaf in leaves])[:-1])
            shaped = [part.reshape(leaf.shape) for part, leaf in zip(parts, leaves, strict=True)]
            name = f"always taking action {action_text(action)}"
            self._players.setdefault(name, lambda envs: FixedPlayer(envs, shaped))

    def _score_missing_baselines(self, after_step: AfterStep) -> None:
        agent = self.evaluator.agent
        self._players = self._players or dict(baseline_players(agent.policy, agent.config.seed))
        for name in [name for name in self._players if name not in self.baselines]:
            self._score_baseline(name, after_step)

    def _affordable_steps(self, result: Evaluation) -> float:
        budget, progress = self.evaluations.budget, self.progress
        if not budget.is_cap and progress.evaluation_seconds:
            return _BASELINE_SHARE * budget.seconds / progress.evaluation_seconds * sum(result.lengths)
        length = progress.length(self.evaluator.agent.config)
        return max(_BASELINE_SHARE * length, min(_CHEAP_STEPS, length / 10))

    def _score_baseline(self, name: str, after_step: AfterStep, is_close: bool = False) -> None:
        """A few episodes suffice unless the call is close."""
        if not (new_player := self._players[name]) or (name != RANDOM_PLAY and RANDOM_PLAY not in self.baselines):
            return
        assert self.play
        result, steps = self.play.result, self._affordable_steps(self.play.result)
        played = len(result.returns)
        episodes = (
            played if is_close else min(max(int(steps / self.play.mean_length), _FEWEST_BASELINE_EPISODES), played)
        )
        try:
            self.baselines[name] = self._play(
                new_player, episodes, baseline_length(result, steps / episodes), after_step
            )
        except SimulatorError as error:  # it may refuse actions that its policy never takes
            self._players[name] = None
            self.evaluator.close()
            notice(f"The simulator failed under {name}, so that is no baseline: {str(error).splitlines()[0]}")

    def _settle_close_calls(self, after_step: AfterStep) -> None:
        """A baseline plays again if it has had too few episodes, or was cut off before the policy's length."""
        assert self.play
        result = self.play.result
        for name, (other, *_) in list(self.baselines.items()):
            is_close = not beats(result, other, self.baselines[RANDOM_PLAY].result, errors=5)
            stretch = max(result.lengths) / max(other.lengths) if other.cut_short else 1
            may_catch_up = stretch > 1 and (is_close or stretch * other.mean > result.mean / 2)
            needs_all = self.evaluator.plays_levels or (is_close and not self.progress.episode_cap)
            if may_catch_up or (needs_all and len(other.returns) < len(result.returns)):
                self._score_baseline(name, after_step, is_close=True)

    def _sampled_play(self, after_step: AfterStep) -> Play | None:
        """Only where the training episodes, which are sampled, score clearly above the greedy policy."""
        assert self.play
        agent, greedy, curve = self.evaluator.agent, self.play.result, self.progress.curve
        training = curve.around(1).mean if curve.points else self.progress.recent_return
        if training is None or agent.policy.lineup or not (agent.config.eval_deterministic and self.baselines):
            return None
        span = training - min(greedy.mean, self.baselines[RANDOM_PLAY].result.mean)
        if training - greedy.mean <= max(2 * standard_error(greedy.returns), span / 4):
            return None
        return self._play(self._acting(agent.policy, False), len(greedy.returns), baseline_length(greedy), after_step)
