"""Which agents share a policy, and which of them play against each other."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from corral.core import clock
from corral.core.errors import InputError, suggestion
from corral.core.notices import notice
from corral.core.seeding import Stream, derive_generator, derive_seeds
from corral.core.spaces import Array, describe
from corral.envs.engine.envs import Envs
from corral.envs.multi_agent.joint import ACTS, RETURN, REWARD, Roster, role_of
from corral.envs.multi_agent.views import AgentViews
from corral.runs.config import Config
from corral.runs.controllers import RANDOM
from corral.runs.multi_agent.acting import Acting, Contestant

_FEWEST_STEPS, _MOST_STEPS, _SHARE_OF_BUDGET = 300, 4000, 0.03
_STEPS_FOR_LONG_GAMES = 10_000
_ENOUGH_EVENTS, _FEWEST_EVENTS, _FEWEST_EPISODES = 30, 3, 8
_OPPOSED, _ALLIED = -0.5, 0.8  # how two agents' rewards agree, from -1 to 1


def _named(roster: Roster, name: str, setting: str) -> list[str]:
    """The agent of that name, or all of that role."""
    if found := [name] if name in roster.agents else [agent for agent in roster.agents if role_of(agent) == name]:
        return found
    hint = suggestion(name, roster.agents) or f" It has {', '.join(roster.agents[:8])}."
    raise InputError(f"{setting}: the env has no agent or role {name!r}.{hint}")


def assign_policies(roster: Roster, chosen: Mapping[str, str]) -> dict[str, str]:
    """The name of each agent's policy. By default its role, or its own name if the role has other spaces."""
    spaces = dict(zip(roster.agents, zip(roster.observation_spaces, roster.action_spaces, strict=True), strict=True))
    names: dict[str, str] = {}
    for agent in roster.agents:
        alike = (other for other in names if role_of(other) == role_of(agent))
        peers = [names[other] for other in alike if spaces[other] == spaces[agent]]
        names[agent] = peers[0] if peers else agent if role_of(agent) in names.values() else role_of(agent)
    for key in sorted(chosen, key=lambda key: key in roster.agents):  # an agent's own entry wins over its role's
        names |= dict.fromkeys(_named(roster, key, "policies"), chosen[key])
    first: dict[str, str] = {}
    for agent, name in names.items():
        if spaces[other := first.setdefault(name, agent)] != spaces[agent]:
            ours, theirs = (" and ".join(map(describe, spaces[one])) for one in (agent, other))
            raise InputError(
                f"policies: {agent} and {other} cannot share {name!r}. One has {ours}, and the other {theirs}."
            )
    return names


def checked_sides(roster: Roster, given: Sequence[Sequence[str]]) -> list[list[str]]:
    sides = [[agent for name in side for agent in _named(roster, name, "sides")] for side in given]
    listed = [agent for side in sides for agent in side]
    for agent in roster.agents:
        if listed.count(agent) != 1:
            raise InputError(f"sides must name each agent once, and has {agent} {listed.count(agent)} times.")
    return [side for side in sides if side]


def find_sides(envs: Envs, config: Config) -> list[list[str]]:
    """From how the rewards of random play move together. One side holds all agents unless some are opposed."""
    views = AgentViews(envs)
    agents, takes_turns = views.roster.agents, views.roster.takes_turns
    alone = [[agent] for agent in agents]
    if views.roster.is_opposed or len(agents) == 1:
        return alone
    rewards, returns = _play_at_random(envs, views, config)
    # Agents that take turns learn of one event in different steps, so only their returns compare.
    samples, fewest_events = (returns, _FEWEST_EPISODES) if takes_turns else (rewards, _FEWEST_EVENTS)
    agreement, events = _agreement(samples)
    is_opposed = ((agreement < _OPPOSED) & (events >= fewest_events)).any()
    spread = returns.var(axis=0).sum() if len(returns) >= _FEWEST_EPISODES else 0.0
    if not (spread or np.triu(events, 1).max() >= fewest_events):
        guess = "plays for itself" if takes_turns else "is on the same side"
        notice(
            f"Random play did not show who is opposed, so each agent {guess}. The setting `sides` can say otherwise."
        )
        return alone if takes_turns else [list(agents)]
    is_zero_sum = spread and returns.sum(axis=1).var() < spread / 10
    if not (is_opposed or is_zero_sum):
        return [list(agents)]

    def is_allied(agent: int, side: list[int]) -> bool:
        is_paid_alike = np.array_equal(samples[:, agent], samples[:, side[0]], equal_nan=True)
        return is_paid_alike or bool((agreement[agent, side] > _ALLIED).all())

    sides: list[list[int]] = []
    for agent in range(len(agents)):
        if (side := next((side for side in sides if is_allied(agent, side)), None)) is None:
            sides.append(side := [])
        side.append(agent)
    return [[agents[number] for number in side] for side in sides]


def _agreement(rewards: Array) -> tuple[Array, Array]:
    """For each pair, over the rows in which both got an unusual reward: how the signs agree, and how many."""
    present = [column[~np.isnan(column)] for column in rewards.T]
    signs = np.nan_to_num(np.sign(rewards - [np.median(own) if len(own) else 0.0 for own in present]))
    events = np.abs(signs).T @ np.abs(signs)
    return signs.T @ signs / events.clip(1), events


def _play_at_random(envs: Envs, views: AgentViews, config: Config) -> tuple[Array, Array]:
    """The rewards of each step and the returns of each episode, with a column for each agent and NaN for no action."""
    agents, is_held = views.roster.agents, np.arange(envs.num_envs) >= _FEWEST_EPISODES  # so that games get to an end
    acting = Acting(views, [Contestant(RANDOM)], derive_generator(config.seed, Stream.SURVEY))
    envs.reset_in_place(derive_seeds(config.seed, Stream.SURVEY, envs.num_envs))
    usual_steps = np.clip(_SHARE_OF_BUDGET * (config.total_steps or math.inf), _FEWEST_STEPS, _MOST_STEPS)
    started, usual_seconds = clock.now(), _SHARE_OF_BUDGET * (config.total_time or math.inf)
    rewards, returns, steps = list[Array](), list[list[float]](), 0
    while True:
        has_acted = views.status[..., ACTS] > 0
        acting.act(np.zeros(acting.is_fresh.shape, int))
        envs.step_except(is_held)
        rewards.append(np.where(has_acted, views.status_of_step()[1][..., REWARD], np.nan)[envs.buffers.valid])
        returns += [[one.metrics.get(f"{agent}/{RETURN}", 0.0) for agent in agents] for one in envs.pop_episodes()]
        steps += max(len(rewards[-1]), 1)
        has_episodes = len(returns) >= _FEWEST_EPISODES
        is_over = steps >= (usual_steps if has_episodes else _STEPS_FOR_LONG_GAMES)
        is_over |= clock.now() - started > usual_seconds * (1 if has_episodes else 3)
        if not is_over and steps >= _FEWEST_STEPS and len(rewards) % 25 == 0:
            events = len(returns) if views.roster.takes_turns else _agreement(np.concatenate(rewards))[1].min()
            is_over = events >= _ENOUGH_EVENTS
        if is_over:
            return np.concatenate(rewards), np.reshape(returns, (-1, len(agents)))
