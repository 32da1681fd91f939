"""Some agents of joint envs as the rows of ordinary envs, while the others play in between."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import spaces

from corral.core.errors import SimulatorError
from corral.core.spaces import Array, Layout, Space
from corral.envs.engine.base_engine import BaseEngine
from corral.envs.engine.block import Info, InfoWanted, Seeds, State
from corral.envs.engine.buffers import allocate_buffers
from corral.envs.engine.envs import Envs
from corral.envs.multi_agent.joint import ACTS, REWARD, STATE, TERMINATED, TRUNCATED, role_of
from corral.envs.multi_agent.views import AgentViews
from corral.nn.preprocessing import MASK_KEY
from corral.runs.multi_agent.acting import NOBODY, Acting
from corral.runs.multi_agent.matches import seen_from

LATEST, AT_RANDOM = range(2)  # the first two contestants of `Seats.acting`: the policies in training, and random play
_LONGEST_WAIT = 100_000  # moves


def _with_state(own: Space, state: Space | None) -> Space:
    if state is None:
        return own
    return spaces.Dict(
        [*(own.spaces.items() if isinstance(own, spaces.Dict) else [("observation", own)]), (STATE, state)]
    )


class Seats(BaseEngine):
    """Each episode of a joint env seats the learner on one side, in the places of the agents that it plays.

    Where agents move at once, each of those has a row, whose steps are not valid before it joins and after it ends.
    Against its latest self the learner gets the rows of the other sides too, since their steps are as much its own.
    Where they take turns, one of them has the env's only row, and a step lasts until its next turn. So a reward that
    comes during another's move goes to the move before it, and waiting makes no transition.

    Args:
        envs: The joint envs, which the seats of all policies share.
        agents: Those that the learner's policy plays.
        sides: Lists of agents.
    """

    acting: Acting
    draw_opponents: Callable[[int], Array]  # gives a contestant for each of that many episodes
    random_opening = 0.0  # the mean number of random moves with which a game begins, from which nobody learns

    def __init__(self, envs: Envs, agents: Sequence[str], sides: Sequence[Sequence[str]]) -> None:
        super().__init__(may_restart=envs.engine.may_restart)
        self.joint, self.views, self.name, self.finished = envs, AgentViews(envs), envs.name, []
        roster = self.views.roster
        # An option is a side, and the agents on it that get the rows.
        options = [(side, own) for side in sides if (own := [agent for agent in side if agent in agents])]
        options = [(side, [one]) for side, own in options for one in own] if roster.takes_turns else options
        self._sides, width = [side for side, _ in options], 1 if roster.takes_turns else len(agents)
        self._places = np.array(
            [
                [roster.agents.index(one) if one in own else NOBODY for one in (own if roster.takes_turns else agents)]
                for _, own in options
            ]
        )
        self._is_opponent = np.array([[agent not in side for agent in roster.agents] for side in self._sides])
        self._agents = [roster.agents.index(agent) for agent in agents]
        self._has_roles = len(set(map(role_of, roster.agents))) > 1
        observed = _with_state(roster.observation_spaces[self._agents[0]], roster.state_space)
        acted, self.count = roster.action_spaces[self._agents[0]], envs.num_envs * width
        self.description = replace(envs.engine.description, observation_space=observed, action_space=acted, metadata={})
        self.buffers = allocate_buffers(layout := Layout(observed), Layout(acted), self.count)
        self._mask = next((index for index, leaf in enumerate(layout.leaves) if leaf.name == MASK_KEY), None)
        self._options, self._opponents, self._random_moves = np.zeros((3, envs.num_envs), int)
        self._envs = np.arange(self.count) // width  # of each row
        self.joins_games_under_way = False  # at the next reset, in place of starting new ones
        self.simulator_seconds = 0.0

    @property
    def plan(self) -> list[str]:
        return self.joint.plan

    @property
    def restarts(self) -> int:
        return self.joint.restarts

    @property
    def has_stepped(self) -> bool:
        return self.joint.engine.has_stepped

    def waiting_for(self) -> str:
        return self.joint.engine.waiting_for()

    def reset(self, seeds: Seeds, options: Info | None, mask: Array, with_info: bool = False) -> Info:
        if not self.joins_games_under_way:
            self.joint.reset_in_place(seeds[: self.joint.num_envs], options)
            self.joint.pop_episodes()
        self.acting.is_fresh[:] = True
        self._take_seats(np.ones(self.joint.num_envs, bool))
        if self.joins_games_under_way:
            self._random_moves[:] = 0
        self.joins_games_under_way = False
        self._play(self._must_wait(), np.zeros(self.count, bool))
        return {}

    def step(self, with_info: InfoWanted = False, hold: Array | None = None) -> Info | None:
        buffers, is_due = self.buffers, self._is_due()
        for agent, rows in self._rows_by_agent(is_due):
            for target, own in zip(self.views.actions[agent], buffers.actions, strict=True):
                target[self._envs[rows]] = own[rows]
        buffers.rewards[:] = buffers.terminated[:] = buffers.truncated[:] = 0
        buffers.valid[:], buffers.has_final[:] = is_due, True
        self._play(np.ones(self.joint.num_envs, bool), is_due)
        return None

    def _take_seats(self, envs: Array) -> None:
        count = np.count_nonzero(envs)
        self._options[envs] = self.acting.generator.integers(len(self._sides), size=count)
        self._opponents[envs] = self.draw_opponents(int(count))
        if self.random_opening:
            self._random_moves[envs] = self.acting.generator.geometric(1 / (1 + self.random_opening), count) - 1
        places = self._places[self._options]
        if not self.views.roster.takes_turns:
            places[self._opponents == LATEST] = self._agents
        self._seats = places.ravel()  # the agent of each row
        is_seated = (places[..., None] == np.arange(len(self.views.roster.agents))).any(axis=1)
        others = np.where(self._is_opponent[self._options], self._opponents[:, None], LATEST)
        self._assigned = np.where(is_seated, NOBODY, others)

    def _is_due(self) -> Array:
        is_due: Array = (self.views.status[self._envs, self._seats, ACTS] > 0) & (self._seats != NOBODY)
        return is_due

    def _must_wait(self) -> Array:
        if not self.views.roster.takes_turns:
            return np.zeros(self.joint.num_envs, bool)
        must_wait: Array = ~self._is_due() | (self._random_moves > 0)
        return must_wait

    def _rows_by_agent(self, chosen: Array) -> list[tuple[int, Array]]:
        return [(agent, rows) for agent in self._agents if len(rows := np.flatnonzero(chosen & (self._seats == agent)))]

    def _play(self, is_moving: Array, is_pending: Array) -> None:
        """Step these envs until none makes its learner wait. `is_pending` marks the rows that await an outcome."""
        for _ in range(_LONGEST_WAIT):
            if not is_moving.any():
                self._show(self.buffers.observations, self.views.observations, self.views.state, self._is_due())
                self._allow_some_action(self.buffers.observations, ~self._is_due())
                return
            self.acting.act(self._movers(is_moving))
            started = time.perf_counter()
            self.joint.step_except(None if is_moving.all() else ~is_moving)
            self.simulator_seconds += time.perf_counter() - started
            self.acting.after_step()
            is_pending = self._note_outcomes(is_moving, is_pending)
            is_moving = self._must_wait()
        agent = self.views.roster.agents[self._seats[is_moving.argmax()]]
        raise SimulatorError(f"{self.name} has given {agent} no turn in {_LONGEST_WAIT:,} moves.")

    def _movers(self, is_moving: Array) -> Array:
        is_opening = is_moving & (self._random_moves > 0)
        self._random_moves -= is_opening
        return np.where(is_opening[:, None], AT_RANDOM, np.where(is_moving[:, None], self._assigned, NOBODY))

    def _note_outcomes(self, is_moving: Array, is_pending: Array) -> Array:
        views, buffers, (is_over, status) = self.views, self.buffers, self.views.status_of_step()
        is_lost = is_pending & (is_moving & ~self.joint.buffers.valid)[self._envs]
        own = status[self._envs, self._seats] * (is_pending & is_moving[self._envs] & ~is_lost)[:, None]
        buffers.rewards[:] += own[:, REWARD]
        if (has_ended := own[:, TERMINATED] + own[:, TRUNCATED] > 0).any():
            buffers.terminated[has_ended], buffers.truncated[has_ended] = own[has_ended, TERMINATED:ACTS].T
            self._show(buffers.final_observations, views.finals, views.final_state, has_ended & is_over[self._envs])
            self._show(buffers.final_observations, views.observations, views.state, has_ended & ~is_over[self._envs])
            if self._mask is not None:
                masks = buffers.final_observations[self._mask].reshape(self.count, -1)
                self._allow_some_action(buffers.final_observations, has_ended & ~masks.any(axis=1))
        if is_lost.any():
            self._mark_lost(np.flatnonzero(is_lost))  # type: ignore[arg-type]
        if is_over.any():
            for episode in self.joint.pop_episodes():
                self.finished.append(seen_from(episode, self._sides[self._options[episode.env]], self._has_roles))
            self._take_seats(is_over)
        still_pending: Array = is_pending & ~has_ended & ~is_lost
        return still_pending

    def _show(self, targets: list[Array], by_agent: list[list[Array]], state: list[Array], chosen: Array) -> None:
        for agent, rows in self._rows_by_agent(chosen):
            for target, source in zip(targets, (*by_agent[agent], *state), strict=True):
                target[rows] = source[self._envs[rows]]

    def _allow_some_action(self, observations: list[Array], chosen: Array) -> None:
        """A network cannot work on an empty mask, even where its action is not used."""
        if self._mask is not None:
            observations[self._mask][chosen] = 1

    def on_envs(self, indices: list[int], method: str, *arguments: Any) -> tuple[Any, ...]:
        return self.joint.engine.on_envs(self._envs[indices].tolist(), method, *arguments)

    def _set_attr(self, name: str, values: dict[int, Any]) -> None:
        self.joint.engine.set_attr(name, {int(self._envs[row]): value for row, value in values.items()})

    def get_state(self) -> State | None:
        return None

    def set_state(self, state: State) -> None:
        raise SimulatorError("Envs with several agents have no state to set.")

    def close(self) -> None:
        """The joint envs belong to the run."""
