"""The policies of a run with several agents, which take turns to learn."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np

from corral.algorithms.base import Metrics
from corral.core.seeding import Stream, derive_generator
from corral.core.spaces import Array
from corral.data.experience import Experience
from corral.envs.engine.buffers import Episode
from corral.envs.engine.envs import Envs
from corral.envs.multi_agent.views import AgentViews
from corral.nn.lineup import Lineup
from corral.runs.agent import Agent
from corral.runs.config import Config
from corral.runs.controllers import RANDOM
from corral.runs.evaluation import Evaluation
from corral.runs.multi_agent.acting import Acting, Contestant
from corral.runs.multi_agent.matches import DRAW, POINTS, WIN
from corral.runs.multi_agent.pool import OpponentPool, elo_rating
from corral.runs.multi_agent.seats import Seats

# How often the opponent is each contestant: the latest self, random play, and two earlier selves.
_OPPONENTS = np.array([0.5, 0.1, 0.2, 0.2])
# Random moves that begin a turn-based game, on average. Otherwise self-play knows only the openings that it likes.
_RANDOM_OPENING = 1.5
_SELVES_IN_A_RUN = 32
_STEPS_IN_A_TURN = 120  # for each row; the earlier selves also change that often


class Team(Agent):
    """To the loop it is one `Agent`. What it does not define itself is that of the member whose turn it is.

    Args:
        config: The run's settings.
        envs: The joint envs.
        members: By the name of each policy, an ordinary agent on its `Seats`.
        lineup: Holds the members' policies.
    """

    def __init__(self, config: Config, envs: Envs, members: dict[str, Agent], lineup: Lineup) -> None:
        self.config, self.envs, self.members, self.lineup, self.policy = config, envs, members, lineup, lineup.first
        self.turn, self._steps_in_turn = 0, 0
        self.generator = derive_generator(config.seed, Stream.OPPONENTS)
        self.pool = OpponentPool(lineup) if len(lineup.sides) > 1 else None
        self.next_self_at = 0.0  # in the schedules
        self._stand_ins = [self.pool.new_stand_in() for _ in range(3)] if self.pool else []  # the last is for ratings
        contestants = [Contestant(one) for one in (lineup.first, RANDOM, *(own.first for own in self._stand_ins[:2]))]
        acting = Acting(AgentViews(envs), contestants, self.generator)
        self.lock = self.learner.lock
        for member in members.values():
            seats = _seats_of(member)
            seats.acting, seats.draw_opponents = acting, self._draw_opponents
            seats.random_opening = _RANDOM_OPENING if self.pool and seats.views.roster.takes_turns else 0.0
            member.lock = member.rounds.lock = self.lock

    @property
    def learner(self) -> Agent:
        return self.learners[self.turn % len(self.members)]

    @property
    def learners(self) -> list[Agent]:
        return list(self.members.values())

    def __getattr__(self, name: str) -> Any:
        return getattr(self.learner, name)

    def _draw_opponents(self, count: int) -> Array:
        if not self.pool:
            return np.zeros(count, int)
        return np.searchsorted(_OPPONENTS.cumsum()[:-1], self.generator.random(count))

    def follow_network_changes(self) -> None:
        for member in self.learners:
            member.follow_network_changes()

    def acting(self) -> AbstractContextManager[None]:
        return self.learner.acting() if len(self.members) == 1 else nullcontext()

    def collect(self, progress: float = 0.0) -> int:
        # The first turns are short, so that a short run trains every policy.
        if self._steps_in_turn > min(_STEPS_IN_A_TURN, 4 * self.turn):
            self._next_turn()
        if self.pool and not self._steps_in_turn:
            self._change_earlier_selves(self.pool, progress)
        self._steps_in_turn += self.rollout.steps
        with self.learner.acting() if len(self.members) > 1 else nullcontext():
            return self.learner.collect(progress)

    def _next_turn(self) -> None:
        former, self.turn, self._steps_in_turn = self.learner, self.turn + 1, 0
        if self.learner is not former:
            _seats_of(self.learner).joins_games_under_way, former.in_episodes = former.in_episodes, False

    def _change_earlier_selves(self, pool: OpponentPool, progress: float) -> None:
        has_all_played = self.turn >= len(self.members)  # before that, some have no statistics
        with self.lock:
            if has_all_played and (
                progress >= self.next_self_at or progress < self.next_self_at - 2 / _SELVES_IN_A_RUN
            ):
                pool.add()
                self.next_self_at = progress + 1 / _SELVES_IN_A_RUN
        for stand_in in self._stand_ins[:2] if pool.members else ():
            pool.load(pool.members[self.generator.integers(len(pool.members))], stand_in)

    def update(self, progress: float) -> Metrics:
        metrics = self.learner.update(progress)
        name = list(self.members)[self.turn % len(self.members)]
        return metrics if len(self.members) == 1 else {f"{key}_of_{name}": value for key, value in metrics.items()}

    def pop_episodes(self) -> list[Episode]:
        return self.learner.pop_episodes()

    def pop_env_seconds(self) -> float:
        """To the collector, the other agents' acting is part of a step. The simulator must not be blamed for it."""
        seats = _seats_of(self.learner)
        seconds, seats.simulator_seconds = seats.simulator_seconds, 0.0
        return min(seconds, self.learner.pop_env_seconds())

    def record(self, steps: int) -> Experience:
        return self.learner.record(steps)

    @contextmanager
    def lending_envs(self) -> Iterator[Envs]:
        self.learner.in_episodes = False
        yield self.envs

    def rated(self, against_random: Evaluation, play_against: Callable[[Lineup], Evaluation]) -> Evaluation:
        if not self.pool:
            return against_random
        results = [(0.0, against_random)]
        for member in self.pool.yardsticks():
            self.pool.load(member, self._stand_ins[-1])
            results.append((member.rating or 0.0, play_against(self._stand_ins[-1])))
        points = [(rating, _points(result), len(result.returns)) for rating, result in results]
        return replace(against_random, rating=elo_rating(points))

    def note_evaluation(self, result: Evaluation) -> None:
        if self.pool:
            self.pool.add(result.rating)

    def describe_agents(self) -> list[str]:
        lineup, lines = self.lineup, []
        for name in self.members:
            agents = [agent for agent, own in lineup.agents.items() if own == name]
            shown = ", ".join(agents) if len(agents) <= 4 else f"{agents[0]} and {len(agents) - 1} more"
            lines.append(f"policy {name} plays {shown}")
        if self.pool:
            sides = " against ".join(
                side[0] + (f" and {len(side) - 1} more" if side[1:] else "") for side in lineup.sides
            )
            return [*lines, f"self-play, {sides}: half of the games against earlier selves or random play"]
        return [*lines, "all on one side"]

    def release(self) -> None:
        for member in self.learners:
            member.release()
        self.pool, self._stand_ins = None, []


def _seats_of(member: Agent) -> Seats:
    assert isinstance(member.envs.engine, Seats)
    return member.envs.engine


def _points(result: Evaluation) -> float:
    """Against one rival at a time, so that equal players get half of them however many sides there are."""
    return result.metrics.get(POINTS, result.metrics.get(WIN, 0.0) + result.metrics.get(DRAW, 1.0) / 2)
