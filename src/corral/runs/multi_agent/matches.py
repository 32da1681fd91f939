"""Whole games: a controller on one side against another on the rest, or on all agents where there is one side."""

import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np

from corral.core.errors import InputError
from corral.core.seeding import Stream, derive_generator
from corral.core.spaces import Array
from corral.envs.engine.block import Info
from corral.envs.engine.buffers import Episode
from corral.envs.engine.envs import Envs
from corral.envs.multi_agent.joint import LENGTH, RETURN, SUCCESS, Roster, role_of
from corral.envs.multi_agent.views import AgentViews
from corral.runs.controllers import RANDOM, reset_controller
from corral.runs.multi_agent.acting import Acting, Contestant
from corral.runs.playing import BasePlayer

WIN, DRAW, LOSS = "win_rate", "draw_rate", "loss_rate"
POINTS = "rivals_beaten"  # with three sides or more, their share; a tie counts half


def seen_from(episode: Episode, side: Sequence[str], has_roles: bool) -> Episode:
    """A joint episode as one side's: the mean of its agents' returns, metrics and infos.

    With `has_roles`, the return is also a metric under the name of each role on that side.
    """
    found: dict[str, list[float]] = {}
    for key, value in episode.metrics.items():
        if owner := next((agent for agent in side if key.startswith(f"{agent}/")), None):
            found.setdefault(name := key[len(owner) + 1 :], []).append(value)
            if has_roles and name == RETURN:
                found.setdefault(f"{role_of(owner)}_{RETURN}", []).append(value)
    metrics, numbers = {name: statistics.fmean(values) for name, values in found.items()}, dict[str, list[Any]]()
    for key, values in episode.info.items():
        if owner := next((agent for agent in side if key.startswith(f"{agent}.")), None):
            numbers.setdefault(key[len(owner) + 1 :], []).append(values)
    info: Any = {name: tuple(map(statistics.fmean, zip(*values, strict=True))) for name, values in numbers.items()}
    total, length = metrics.pop(RETURN, episode.total_reward), int(episode.metrics.get(LENGTH, episode.length))
    return Episode(episode.env, total, length, metrics, info)


def sides_for(roster: Roster, own: Any, opponent: Any = None) -> list[list[str]]:
    """Those that a policy was trained with on these agents. In any other match, each role or each agent is a side."""
    lineups = [lineup for controller in (own, opponent) if (lineup := getattr(controller, "lineup", None))]
    for lineup in lineups:
        if lineup.agents.keys() == set(roster.agents):
            return list(lineup.sides)
    if not (roster.is_opposed or opponent is not None or any(len(lineup.sides) > 1 for lineup in lineups)):
        return [roster.agents]
    roles = dict.fromkeys(map(role_of, roster.agents))
    if roster.is_opposed or len(roles) == 1:
        return [[agent] for agent in roster.agents]
    return [[agent for agent in roster.agents if role_of(agent) == role] for role in roles]


class MatchPlayer(BasePlayer):
    """Episodes come in sets that start alike, with the controller on each side in turn.

    Args:
        own: Plays one side, and is scored.
        opponent: Plays the others. By default they play at random.
        envs: Joint ones.
        seed: Fixes the sampled and the random actions.
        sides: By default those of either's lineup.
    """

    def __init__(
        self, own: Contestant, opponent: Contestant | None, envs: Envs, seed: int, sides: list[list[str]] | None = None
    ) -> None:
        super().__init__(envs)
        views = AgentViews(envs)
        agents = views.roster.agents
        self.sides = sides or sides_for(views.roster, own.controller, opponent and opponent.controller)
        if opponent and len(self.sides) == 1:
            raise InputError(
                f"A match needs opposed agents, and those of {envs.name} are all on one side. See `sides`."
            )
        generator = derive_generator(seed, Stream.EVALUATION_ENVS)
        contestants = [own, opponent or Contestant(RANDOM), Contestant(RANDOM)]  # the last is for envs that only wait
        self._acting = Acting(views, contestants, generator)
        self._users_code = [one.controller for one in contestants if one.is_users_code]
        self.plays_one_env = bool(self._users_code)
        self._by_side = np.array([[agent not in side for agent in agents] for side in self.sides], int)
        self._has_roles, self._first_seed = len(set(map(role_of, agents))) > 1, -1
        self._is_symmetric = len({tuple(sorted(map(role_of, side))) for side in self.sides}) == 1
        self._assigned = self._by_side[np.zeros(envs.num_envs, int)]

    def reset(self, seeds: list[int] | None) -> None:
        if seeds:
            self._first_seed = seeds[0] if self._first_seed < 0 else self._first_seed
            turns = (np.array(seeds) - self._first_seed) % 2**31 % len(self.sides)
            self._assigned, seeds = self._by_side[turns], ((seeds - turns) % 2**31).tolist()
        super().reset(seeds)
        self._acting.is_fresh[:] = True
        for controller in self._users_code:
            self._assigned[1:] = 2
            reset_controller(controller)

    def act(self) -> list[Array]:
        self._acting.act(self._assigned)
        return self.envs.buffers.actions

    def step(self, hold: Array | None = None, with_numbers: bool = False) -> Info:
        numbers = super().step(hold)
        self._acting.after_step()
        return numbers

    def scored(self, episodes: list[Episode]) -> list[Episode]:
        count = len(self.sides)
        by_side = [[seen_from(episode, side, self._has_roles) for side in self.sides] for episode in episodes]
        own = [sides[number % count] for number, sides in enumerate(by_side)]
        if count == 1:
            return own
        for number, episode in enumerate(own):
            if rivals := self._rivals(by_side, number):
                points = [_points(episode, rival) for rival in rivals]
                least = min(points)
                episode.metrics.update({WIN: float(least == 1), DRAW: float(least == 0.5), LOSS: float(least == 0)})
                episode.metrics.update({POINTS: statistics.fmean(points)} if len(rivals) > 1 else {})
        return own

    def _rivals(self, by_side: list[list[Episode]], number: int) -> list[Episode]:
        """What that game of the controller's is measured against.

        The returns of unlike sides do not compare. There it is what the opponent made of the same side, from the same
        start, if that game was played.
        """
        count = len(self.sides)
        side = number % count
        if self._is_symmetric:
            return by_side[number][:side] + by_side[number][side + 1 :]
        paired = number - side + (side + 1) % count
        return [by_side[paired][side]] if paired < len(by_side) else []


def _points(own: Episode, rival: Episode) -> float:
    """By success, and then by return."""
    ours, theirs = ((one.metrics.get(SUCCESS, 0.0), one.total_reward) for one in (own, rival))
    return 0.5 if ours == theirs else float(ours > theirs)
