"""Runs a curriculum's rounds in the training envs, and scores their levels from the rollouts."""

import statistics
from collections.abc import Callable, Sequence

from corral.core.spaces import Array
from corral.curricula.curriculum import Curriculum, RandomLevels
from corral.curricula.history import History
from corral.curricula.level_evaluation import LevelEvaluator
from corral.curricula.replay import Accel, PrioritizedReplay
from corral.curricula.rounds import Round, RoundStatistics, positive_value_loss
from corral.curricula.settings import CurriculumSettings
from corral.curricula.space import Levels, load_levels
from corral.curricula.state import pack, unpack
from corral.curricula.threshold import Threshold
from corral.envs.engine.buffers import Episode
from corral.runs.agent import Agent
from corral.runs.curriculum_hook import CurriculumHook
from corral.runs.progress import Progress

CURRICULA: dict[str, type[Curriculum]] = {
    "random": RandomLevels,
    "threshold": Threshold,
    "plr": PrioritizedReplay,
    "accel": Accel,
}
_MEASURED = 8  # levels of a round, for the logs


class CurriculumRunner(CurriculumHook):
    def __init__(self, agent: Agent, settings: CurriculumSettings, levels: Levels) -> None:
        self.agent, self.settings, self.levels = agent, settings, levels
        agent.rounds.allows_head_start = False  # a rollout's levels are chosen only once the one before has ended
        self.history = History(levels, settings.past_levels)
        self.curriculum = CURRICULA[settings.curriculum](settings, levels, agent.envs.num_envs, self.history.keep)
        self.evaluator = LevelEvaluator(agent, levels.unseen, self.load_round)
        self.progress = Progress()  # the run's own, once it has started
        self.round: Round | None = None
        self.tally = RoundStatistics.blank(agent.envs.num_envs)
        self.trial_steps = 0  # that nothing was learned from
        self.latest: dict[str, float] = {}
        self.log_sizes: dict[str, int] = {}

    @property
    def learns(self) -> bool:
        return self.round is not None and self.round.learns

    def load_round(self) -> None:
        """Give the envs the levels of the round under way, or else of a new one."""
        if self.round is None:
            self.round, self.tally = self.curriculum.plan(), RoundStatistics.blank(self.agent.envs.num_envs)
        load_levels(self.agent.envs, [entry.level for entry in self.round.entries])

    def after_update(self, episodes: Sequence[Episode]) -> list[Episode]:
        tally, settings, played = self.tally, self.settings, self.round
        with self.progress.timing("curriculum"):
            self.history.steps = self.progress.steps
            if played:
                tally.add(self.agent.rollout, episodes, self._value_loss() if self.curriculum.needs_regret else None)
                is_over = None not in tally.episodes or tally.steps >= settings.max_round_steps
                if not is_over or (played.learns and tally.steps < settings.round_steps):
                    return []
                self.round = None  # a checkpoint after a failure must not count it again
                self._finish(played)
            self.agent.in_episodes = False
            self.load_round()
            self.agent.begin_episodes()
        return list(filter(None, tally.episodes)) if played and played.learns else []

    def _value_loss(self) -> Array:
        config, rollout = self.agent.config, self.agent.rollout
        scale, limit = self.agent.algorithm.reward_scale_and_limit(self.progress.schedule_position(config))
        rewards = (rollout.rewards * scale).clip(-limit, limit)
        return positive_value_loss(rollout, rewards, config.gamma, config.gae_lambda)

    def _finish(self, played: Round) -> None:
        steps = int(self.tally.valid_steps.sum())
        self.tally.score(played.entries, self.curriculum.needs_regret)
        self.curriculum.review(played, steps)
        if not played.learns:
            self.trial_steps += steps
            return
        self.history.note_training(played.entries)
        measures = [self.levels.measure(entry.level) for entry in played.entries[:_MEASURED]]
        for name in dict.fromkeys(name for found in measures for name in found):
            self.latest[f"difficulty/{name}"] = statistics.fmean(found[name] for found in measures if name in found)
        scores = {}
        if self.curriculum.needs_regret:
            scores["regret"] = statistics.fmean(entry.regret or 0 for entry in played.entries)
        if self.curriculum.lineage_end():
            scores["generation"] = statistics.fmean(entry.generation for entry in played.entries)
        self.latest |= {f"curriculum/{name}": value for name, value in scores.items()}

    def after_evaluation(self, returns: list[float], after_step: Callable[[], None]) -> None:
        past = []
        if levels := [entry.level for entry in self.history.past]:
            past = self.evaluator.score(levels, self.agent.config.eval_deterministic, after_step).returns
            self.latest["curriculum/past_reward"] = statistics.fmean(past)
        with self.progress.timing("logging"):
            self.history.add_scores(returns, past, self.curriculum.lineage_end())

    def metrics(self) -> dict[str, float]:
        counts = {"kept": self.history.kept, "trial_steps": self.trial_steps, **self.curriculum.metrics()}
        latest, self.latest = self.latest, {}
        return latest | {f"curriculum/{name}": value for name, value in counts.items()}

    def get_state(self) -> dict[str, Array]:
        state = {
            "curriculum": self.curriculum.get_state(),
            "history": self.history.get_state(),
            "log_sizes": self.history.archive.sync() if self.history.archive else {},
            "generator": self.levels.generator.bit_generator.state,
            "round": self.round and vars(self.round),
            "tally": self.tally.to_data(),
            "trial_steps": self.trial_steps,
        }
        return pack(state)

    def set_state(self, arrays: dict[str, Array]) -> None:
        state = unpack(arrays)
        self.curriculum.set_state(state["curriculum"])
        self.history.set_state(state["history"])
        self.levels.generator.bit_generator.state = state["generator"]
        self.log_sizes, self.trial_steps = state["log_sizes"], state["trial_steps"]
        tally, saved = RoundStatistics.from_data(state["tally"]), state["round"]
        if saved and len(tally.episodes) == self.agent.envs.num_envs and len(saved["entries"]) <= self.curriculum.width:
            self.round, self.tally = Round(**saved), tally
