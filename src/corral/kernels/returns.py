"""Returns and advantages over (steps, envs) arrays."""

from corral.core.jit import lean_kernel
from corral.core.spaces import Array


@lean_kernel
def generalized_advantages(
    advantages: Array,
    rewards: Array,
    values: Array,
    final_values: Array,
    terminated: Array,
    truncated: Array,
    valid: Array,
    gamma: float,
    gae_lambda: float,
) -> None:
    """Fill `advantages` with GAE (Schulman et al. 2016, arXiv:1506.02438).

        delta[t] = r[t] + gamma * V' - V[t]
        A[t] = delta[t] + gamma * lambda * A[t + 1]

    V' is V[t + 1] inside an episode, `final_values[t]` where it was truncated and 0 where it terminated,
    also if both hold. The sum stops at either end. An invalid row has no advantage and passes none back.
    `values` is (steps + 1, envs); the others are (steps, envs).
    """
    steps, envs = rewards.shape
    for step in range(steps - 1, -1, -1):
        for env in range(envs):
            if terminated[step, env]:
                future = 0.0
            elif truncated[step, env]:
                future = final_values[step, env]
            else:
                later = advantages[step + 1, env] if step + 1 < steps else 0.0
                future = values[step + 1, env] + gae_lambda * later
            advantage = rewards[step, env] + gamma * future - values[step, env]
            advantages[step, env] = advantage if valid[step, env] else 0.0


@lean_kernel
def running_returns(returns: Array, carry: Array, rewards: Array, ages: Array, gamma: float) -> None:
    """Fill `returns` with R[t] = gamma * R[t - 1] + r[t], from 0 wherever an episode's age is 0.

    Reward scaling divides by their deviation. `carry` (envs,) links one rollout to the next.
    """
    for step in range(rewards.shape[0]):
        for env in range(rewards.shape[1]):
            carry[env] = (gamma * carry[env] if ages[step, env] else 0.0) + rewards[step, env]
            returns[step, env] = carry[env]
