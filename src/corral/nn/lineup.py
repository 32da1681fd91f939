"""Which policy plays which agent of a simulator that has several."""

from dataclasses import dataclass
from typing import Any

from corral.core.errors import InputError, suggestion


@dataclass(eq=False)
class Lineup:
    """Each of its policies refers to it, so any one of them can stand for all."""

    agents: dict[str, str]  # the name of each one's policy
    sides: list[list[str]]  # the agents that win and lose together; a single side where rewards are not opposed
    policies: dict[str, Any]  # by name

    def __post_init__(self) -> None:
        for policy in self.policies.values():
            policy.lineup = self

    @property
    def first(self) -> Any:
        return next(iter(self.policies.values()))

    def policy_for(self, agent: str) -> Any:
        """By the name of an agent, or of a policy."""
        if (name := self.agents.get(agent, agent)) not in self.policies:
            hint = suggestion(agent, self.agents) or f" It has {', '.join(list(self.agents)[:8])}."
            raise InputError(f"The run has no agent {agent!r}.{hint}")
        return self.policies[name]
