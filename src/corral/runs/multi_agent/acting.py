"""Chooses the actions of agents in joint envs, with one call for all those that a policy plays."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from corral.core.errors import InputError
from corral.core.spaces import Array, Layout
from corral.envs.multi_agent.joint import ACTS, TERMINATED, TRUNCATED
from corral.envs.multi_agent.views import AgentViews
from corral.nn.observations import check_spaces
from corral.nn.policy import Policy
from corral.nn.preprocessing import MASK_KEY
from corral.runs.controllers import NEUTRAL, RANDOM, ControllerCall, RandomActions, neutral_action

NOBODY = -1


class Contestant(NamedTuple):
    controller: Any  # a policy, a function of one observation, an object with `predict`, `random` or `neutral`
    deterministic: bool = False

    @property
    def is_users_code(self) -> bool:
        """That may keep a state of its own, so it must be assigned to one env only."""
        return not isinstance(self.controller, Policy | str)


class _Group(NamedTuple):
    """The agents that one contestant plays in the same way."""

    agents: list[int]
    choose: Callable[[list[Array], tuple[Array, Array]], list[Array]]  # from leaves, and their agents and envs


class Acting:
    """
    Args:
        views: Of the joint envs.
        contestants: Those who may play. A policy brings the others of its lineup, or else plays any agent.
        generator: Draws all sampled and random actions.
    """

    def __init__(self, views: AgentViews, contestants: Sequence[Contestant], generator: np.random.Generator) -> None:
        self.views, self.generator = views, generator
        self.is_fresh = np.ones(views.status.shape[:2], bool)  # by env and agent: whether it has yet to act
        self._groups = [self._groups_of(contestant) for contestant in contestants]

    def after_step(self) -> None:
        is_over, status = self.views.status_of_step()
        self.is_fresh |= is_over[:, None] | (status[..., TERMINATED] + status[..., TRUNCATED] > 0)

    def act(self, assigned: Array) -> None:
        """Write the actions of the agents whose turn it is. `assigned` has a contestant's index, by env and agent."""
        views = self.views
        assigned = np.where(views.status[..., ACTS] > 0, assigned, NOBODY)
        for number in np.unique(assigned[assigned != NOBODY]).tolist():
            for group in self._groups[number]:
                due = [
                    (agent, envs) for agent in group.agents if len(envs := np.flatnonzero(assigned[:, agent] == number))
                ]
                if not due:
                    continue
                seen = zip(*([leaf[envs] for leaf in views.observations[agent]] for agent, envs in due), strict=True)
                at = (
                    np.concatenate([envs for _, envs in due]),
                    np.concatenate([[agent] * len(envs) for agent, envs in due]),
                )
                actions, first = group.choose(list(map(np.concatenate, seen)), at), 0
                for agent, envs in due:
                    for buffer, leaf in zip(views.actions[agent], actions, strict=True):
                        buffer[envs] = leaf[first : first + len(envs)]
                    first += len(envs)
                self.is_fresh[at] = False

    def _groups_of(self, contestant: Contestant) -> list[_Group]:
        roster, controller = self.views.roster, contestant.controller
        members: dict[Any, list[int]] = {}
        for number, agent in enumerate(roster.agents):
            shared_by = _policy_of(controller, agent) if isinstance(controller, Policy) else number
            members.setdefault(shared_by, []).append(number)
        groups = []
        for policy, agents in members.items():
            observed, acted = roster.layouts(agents[0])
            if isinstance(policy, Policy):
                for number in agents:
                    _check_fit(policy, roster.agents[number], *roster.layouts(number))
                choose = self._predicting(policy, observed, contestant.deterministic)
            else:
                choose = self._without_a_policy(contestant, observed, acted)
            groups.append(_Group(agents, choose))
        return groups

    def _predicting(self, policy: Policy, observed: Layout, deterministic: bool) -> Callable[..., list[Array]]:
        envs, agents = len(self.is_fresh), len(self.views.roster.agents)
        blank = policy.initial_state(envs * agents)
        states = {name: part.cpu().numpy().reshape(envs, agents, *part.shape[1:]) for name, part in blank.items()}

        def choose(leaves: list[Array], at: tuple[Array, Array]) -> list[Array]:
            state = {name: part[at] for name, part in states.items()} or None
            seen = policy.as_trained(observed.unflatten(leaves))
            actions, state = policy.predict_with(self.generator, seen, state, self.is_fresh[at], deterministic)
            for name, part in (state or {}).items():
                states[name][at] = part
            return policy.coding.layout.flatten(actions)

        return choose

    def _without_a_policy(self, contestant: Contestant, observed: Layout, acted: Layout) -> Callable[..., list[Array]]:
        controller = contestant.controller
        if contestant.is_users_code:
            call = ControllerCall(controller, acted, contestant.deterministic)

            def in_one_env(leaves: list[Array], at: tuple[Array, Array]) -> list[Array]:
                action = call(observed.unflatten([leaf[0] for leaf in leaves]), self.is_fresh[at].item())
                return [leaf[None] for leaf in action]

            return in_one_env
        if controller == NEUTRAL:
            if (zeros := neutral_action(acted)) is None:
                raise InputError("Some agent's actions have no neutral one.")
            return lambda leaves, _: [np.broadcast_to(leaf, (len(leaves[0]), *leaf.shape)) for leaf in zeros]
        assert controller == RANDOM
        random = RandomActions(acted, observed, MASK_KEY, self.generator)
        return lambda leaves, _: random(leaves)


def _policy_of(policy: Policy, agent: str) -> Policy:
    """An agent that the lineup does not know, such as a further car, gets the one policy that there is."""
    if not policy.lineup or (len(policy.lineup.policies) == 1 and agent not in policy.lineup.agents):
        return policy
    found: Policy = policy.lineup.policy_for(agent)
    return found


def _check_fit(policy: Policy, agent: str, observed: Layout, acted: Layout) -> None:
    try:
        check_spaces(policy.preprocessor, policy.coding.layout, policy.as_trained(observed.space), acted.space)
    except InputError as error:
        raise InputError(f"It cannot play {agent}. {error}") from None
