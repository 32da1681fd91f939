"""Runs a curriculum's rounds in the training envs, and scores their levels from the rollouts."""

import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from corral.core.spaces import Array
from corral.curricula.curriculum import Curriculum, RandomLevels
from corral.curricula.history import History
from corral.curricula.learnability import Learnability
from corral.curricula.level_evaluation import LevelEvaluator
from corral.curricula.replay import Accel, PrioritizedReplay
from corral.curricula.rotation import Rotation
from corral.curricula.rounds import Round, regrets
from corral.curricula.settings import CurriculumSettings
from corral.curricula.space import Levels, holds_next_level
from corral.curricula.state import pack, unpack
from corral.curricula.threshold import Threshold
from corral.curricula.widening import Widening
from corral.envs.engine.buffers import Episode
from corral.runs.agent import Agent
from corral.runs.curriculum_hook import CurriculumHook
from corral.runs.progress import Progress

CURRICULA: dict[str, type[Curriculum]] = {
    "random": RandomLevels,
    "learnability": Learnability,
    "widening": Widening,
    "threshold": Threshold,
    "plr": PrioritizedReplay,
    "accel": Accel,
}
_MEASURED = 8  # of the latest levels, for a row of the logs


class CurriculumRunner(CurriculumHook):
    def __init__(self, agent: Agent, settings: CurriculumSettings, levels: Levels) -> None:
        self.agent, self.settings, self.levels, envs = agent, settings, levels, agent.envs
        agent.rounds.allows_head_start = False  # a rollout's levels are chosen only once the one before has ended
        self.history = History(levels, settings.past_levels)
        self.curriculum = CURRICULA[settings.curriculum](settings, levels, envs.num_envs, self.history.keep)
        self.rotation = Rotation(envs.num_envs, settings, holds_next_level(envs) and levels.are_separate_in(envs))
        self.evaluator = LevelEvaluator(agent, levels)
        self.progress = Progress()  # the run's own, once it has started
        self.trial_steps = 0  # that nothing was learned from
        self.log_sizes: dict[str, int] = {}
        self._unlogged: list[Round] = []
        self._past_reward: float | None = None
        self._restarts = envs.restarts  # when the envs last got their levels and were reset
        self._has_queued = False  # whether the envs hold their following levels

    @contextmanager
    def _timing(self) -> Iterator[None]:
        """The loop counts the whole of its present phase, so the block's time is taken off that."""
        seconds, outer = self.progress.seconds, self.progress.phase
        before = seconds["curriculum"]
        with self.progress.timing("curriculum"):
            yield
        if outer:
            seconds[outer] -= seconds["curriculum"] - before

    def load_levels(self) -> None:
        rotation = self.rotation
        vacant = [group for group in range(len(rotation.groups)) if group not in rotation.current]
        rotation.current |= self._plan(vacant)
        self._queue(rotation.playing())
        self._has_queued = False

    def _plan(self, groups: list[int]) -> dict[int, Round]:
        rounds = self.curriculum.plan(len(groups)) if groups else []
        for one in rounds:
            one.seed = self.levels.seed_for_building()
        return dict(zip(groups, rounds, strict=True))

    def _queue(self, rounds: Iterable[tuple[Round, list[int]]]) -> None:
        for played, envs in rounds:
            self.levels.queue(self.agent.envs, played.entry.level, envs, played.seed)

    def before_rollout(self) -> None:
        agent, rotation = self.agent, self.rotation
        with self._timing():
            if not agent.in_episodes:
                self.load_levels()
                agent.begin_episodes()
                rotation.returns[:], self._restarts = 0, agent.envs.restarts
            rotation.following |= (planned := self._plan(rotation.due()))
            self._queue(rotation.waiting(planned if self._has_queued else rotation.following))
            self._has_queued = True

    def before_update(self) -> bool:
        rollout, rotation = self.agent.rollout, self.rotation
        with self._timing():
            in_following = rotation.in_following(rollout)
            rotation.add_steps(rollout, in_following, self._regrets() if self.curriculum.needs_regret else 0.0)
            if not (in_trial := rotation.in_trial(in_following) & rollout.valid).any():
                return True
            self.trial_steps += int(in_trial.sum())
            rollout.valid[in_trial] = rollout.rewards[in_trial] = 0
            return bool(rollout.valid.any())

    def _regrets(self) -> Array:
        config, rollout = self.agent.config, self.agent.rollout
        scale, limit = self.agent.algorithm.reward_scale_and_limit(self.progress.schedule_position(config))
        rewards = (rollout.rewards * scale).clip(-limit, limit)
        return regrets(rollout, rewards, config.gamma, config.gae_lambda, self.settings.regret)

    def after_update(self, episodes: Sequence[Episode]) -> list[Episode]:
        agent, rotation = self.agent, self.rotation
        if agent.envs.restarts != self._restarts:  # it is not known which levels the new simulators have played
            agent.in_episodes = False
            return []
        with self._timing():
            self.history.steps = self.progress.steps
            logged = [episode for episode in episodes if rotation.add_episode(episode)]
            must_reset = rotation.end_overdue(agent.rollout.ages[-1])
            if finished := rotation.pop_finished():
                must_reset |= not rotation.moves_singly
            agent.in_episodes &= not must_reset
            if finished:
                self._review(finished)
        return logged

    def _review(self, finished: list[Round]) -> None:
        for played in finished:
            played.entry.returns = list(played.first_returns().values())
            if self.curriculum.needs_regret:
                played.entry.regret = played.regret_sum / max(played.steps, 1)
        self.curriculum.review(finished)
        trained = [played for played in finished if played.learns]
        self.history.note_training(played.entry for played in trained)
        self._unlogged = (self._unlogged + trained)[-self.curriculum.width :]

    def after_evaluation(self, returns: list[float], after_step: Callable[[], None]) -> None:
        past = []
        if levels := [entry.level for entry in self.history.past]:
            past = self.evaluator.score(levels, self.agent.config.eval_deterministic, after_step).returns
            self._past_reward = statistics.fmean(past)
        with self.progress.timing("logging"):
            self.history.add_scores(returns, past, self.curriculum.lineage_end())

    def metrics(self) -> dict[str, float]:
        entries, self._unlogged = [played.entry for played in self._unlogged], []
        own = {"kept": self.history.kept, "trial_steps": self.trial_steps, **self.curriculum.metrics()}
        if self._past_reward is not None:
            own["past_reward"], self._past_reward = self._past_reward, None
        if entries and self.curriculum.needs_regret:
            own["regret"] = statistics.fmean(entry.regret or 0 for entry in entries)
        if entries and self.curriculum.lineage_end():
            own["generation"] = statistics.fmean(entry.generation for entry in entries)
        measures = [self.levels.measure(entry.level) for entry in entries[-_MEASURED:]]
        difficulty = {
            f"difficulty/{name}": statistics.fmean(found[name] for found in measures if name in found)
            for name in dict.fromkeys(name for found in measures for name in found)
        }
        return difficulty | {f"curriculum/{name}": value for name, value in own.items()}

    def get_state(self) -> dict[str, Array]:
        state = {
            "curriculum": self.curriculum.get_state(),
            "history": self.history.get_state(),
            "log_sizes": self.history.archive.sync() if self.history.archive else {},
            "generator": self.levels.generator.bit_generator.state,
            "rotation": self.rotation.get_state(),
            "trial_steps": self.trial_steps,
        }
        return pack(state)

    def set_state(self, arrays: dict[str, Array]) -> bool:
        """Whether the rounds under way go on."""
        state, rotation = unpack(arrays), self.rotation
        rotation.current.clear()  # a clip may have borrowed the envs already
        self.curriculum.set_state(state["curriculum"])
        self.history.set_state(state["history"])
        self.levels.generator.bit_generator.state = state["generator"]
        self.log_sizes, self.trial_steps = state["log_sizes"], state["trial_steps"]
        if "rotation" in state:
            goes_on = rotation.set_state(state["rotation"])
        else:
            goes_on = rotation.set_first_format_state(state["round"], state["tally"])
        if not goes_on:
            self.curriculum.forget_rounds()
        return goes_on
