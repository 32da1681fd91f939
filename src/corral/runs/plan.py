"""The plan that a run prints before it starts."""

from corral.algorithms.schedules import value_at
from corral.core.spaces import describe
from corral.data.pacing import describe_pace
from corral.runs import devices, presets
from corral.runs.agent import Agent
from corral.runs.preset_arguments import describe_env_kwargs


def describe_run(agent: Agent) -> list[tuple[str, str]]:
    """A label, which may be empty, and a text for each line."""
    config, envs, policy, agents = agent.config, agent.envs, agent.policy, agent.describe_agents()
    agent = agent.learners[0]
    preset, table = presets.family_of(config).name, policy.coding.table
    gpu_is_idle = policy.device.type != devices.choose_device(config.device).type
    fallback_reason, fused = agent.algorithm.backend.fallback_reason, agent.algorithm.backend.fused
    threads = fused.threads if fused else agent.update_threads
    path, *why = devices.describe_path(policy, config, threads, gpu_is_idle, fallback_reason)
    if agent.threads.enabled:
        why.insert(0, "its CNN runs in Numba kernels")
    why += devices.describe_rollouts(config, agent.envs, agent.policy)
    first, *more = agent.algorithm.describe()
    limits = dict.fromkeys(f"±{value_at(config.clip_reward, progress):g}" for progress in (0, 1))
    rewards = f"clipped to {' at first, then '.join(limits)}" if agent.algorithm.clips_rewards else "as they are"
    if config.normalizes_rewards:
        rewards = f"scaled, {rewards}"
    cloning = "" if agent.algorithm.wants_cloning or agent.algorithm.has_cloned else "; this policy is not cloned"
    return [
        ("env", f"{envs.name} x {envs.num_envs}"),
        *(("", line) for line in (*envs.plan, *describe_pace(agent.envs, agent.rollout), *describe_env_kwargs(config))),
        *(("" if index else "agents", line) for index, line in enumerate(agents)),
        ("observations", describe(policy.observation_space)),
        *(("", line) for line in policy.preprocessor.describe()),
        (
            "actions",
            describe(policy.action_space) + ("" if table is None else f", as a choice of {len(table):,}"),
        ),
        ("rewards", rewards),
        ("network", policy.network.describe()),
        *([("demonstrated", shown.describe() + cloning)] if (shown := agent.algorithm.run.demonstrations) else []),
        (config.algorithm_name, f"{first}; {preset} preset" if preset else first),
        *(("", line) for line in more),
        *([("overlap", overlap)] if (overlap := agent.rounds.describe()) else []),
        ("path", path),
        *(("", line) for line in why),
    ]
