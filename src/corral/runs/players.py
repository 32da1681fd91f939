"""Chooses the player for a policy or a controller, on ordinary envs or on those with several agents."""

from typing import Any

from corral.core.errors import InputError
from corral.core.spaces import describe
from corral.envs.engine.envs import Envs
from corral.envs.multi_agent.views import roster_of
from corral.nn.policy import Policy
from corral.runs.controllers import (
    NEUTRAL_ACTION,
    RANDOM,
    RANDOM_PLAY,
    FixedPlayer,
    FunctionPlayer,
    NewPlayer,
    RandomPlayer,
    neutral_action,
)
from corral.runs.multi_agent.acting import Contestant
from corral.runs.multi_agent.matches import MatchPlayer, sides_for
from corral.runs.playing import BasePlayer, Player


def player_for(
    controller: Any, envs: Envs, deterministic: bool, seed: int, kernels: bool = True, against: Any = None
) -> BasePlayer:
    """For a policy, or anything that passes `check_controller`. So is `against`, who plays the other sides."""
    if roster_of(envs):
        opponent = None if against is None else Contestant(against, deterministic)
        return MatchPlayer(Contestant(controller, deterministic), opponent, envs, seed)
    if against is not None:
        raise InputError(f"A match needs an env with several agents, and {envs.name} has one.")
    if isinstance(controller, Policy):
        return Player(controller, envs, deterministic, seed, kernels)
    if not isinstance(controller, str):
        return FunctionPlayer(controller, envs, deterministic)
    if controller == RANDOM:
        return RandomPlayer(envs, seed)
    if (action := neutral_action(envs.action_layout)) is None:
        raise InputError(f"The actions {describe(envs.single_action_space)} have no neutral one.")
    return FixedPlayer(envs, action)


def baseline_players(policy: Policy, seed: int) -> dict[str, NewPlayer]:
    """Those that a policy must beat. A mask may forbid the neutral action."""
    mask, zeros = policy.preprocessor.mask_leaf, neutral_action(policy.coding.layout)

    def at_random(envs: Envs) -> BasePlayer:
        if roster := roster_of(envs):
            return MatchPlayer(Contestant(RANDOM), None, envs, seed, sides_for(roster, policy))
        return RandomPlayer(envs, seed, mask.name if mask else None)

    players: dict[str, NewPlayer] = {RANDOM_PLAY: at_random}
    has_neutral = zeros and not (mask or policy.lineup)
    return players | ({NEUTRAL_ACTION: lambda envs: FixedPlayer(envs, zeros)} if zeros and has_neutral else {})
