"""Saves an agent's state in a checkpoint, and restores it from one."""

from corral.algorithms.base import Groups
from corral.core.errors import InputError
from corral.core.notices import notice
from corral.core.seeding import Stream, derive_seeds
from corral.nn.weights import from_arrays, to_arrays
from corral.runs.agent import Agent
from corral.runs.config import Config
from corral.runs.multi_agent.team import Team
from corral.runs.new_policy import check_shapes
from corral.runs.storage.checkpoints import Checkpoint
from corral.runs.storage.env_attributes import attributes_to_store
from corral.runs.storage.env_changes import has_other_env


def checkpoint(agent: Agent) -> Checkpoint:
    """Everything except the unfinished episodes. It makes no call to a simulator, so it works while one hangs."""
    first, *others = map(_of_learner, agent.learners)
    header, groups = first.header | {"n_envs": agent.envs.num_envs}, first.groups
    groups["attributes"] = attributes_to_store(agent.envs)
    if isinstance(agent, Team):
        pool, pool_groups = agent.pool.state() if agent.pool else (None, {})
        counters = {
            "turn": agent.turn,
            "next_self_at": agent.next_self_at,
            "random": agent.generator.bit_generator.state,
        }
        header["team"] = counters | {
            "agents": agent.lineup.agents,
            "others": [one.header for one in others],
            "pool": pool,
        }
        for number, other in enumerate(others, start=1):
            groups |= {f"{number}.{name}": group for name, group in other.groups.items()}
        groups |= pool_groups
    return Checkpoint(header, groups)


def _of_learner(agent: Agent) -> Checkpoint:
    header, groups = agent.algorithm.state()
    rounds_header, pending = agent.rounds.state()
    groups |= pending
    header |= rounds_header | {
        "env": agent.policy.env,
        "simulator": agent.policy.simulator.model_dump(),
        "n_envs": agent.envs.num_envs,
        "ray_workers": _ray_workers(agent.config),
        "fresh_starts": agent.fresh_starts,
        "exploration": agent.collector.generator.bit_generator.state,
    }
    groups["policy"] = to_arrays(agent.policy)
    groups["teacher"] = agent.curriculum_hook.get_state()  # the name under which stored runs have their curriculum
    return Checkpoint(header, groups)


def episode_groups(agent: Agent) -> Groups:
    """The state of the unfinished episodes. Empty where the simulators cannot save their state."""
    if (collector := agent.collector.state() if agent.in_episodes else None) and (envs := agent.env_state.get()):
        return {"envs": envs, "collector": collector, "episodes": agent.algorithm.episode_state()}
    return {}


def check_fits(agent: Agent, checkpoint: Checkpoint) -> None:
    check_shapes(agent.policy, checkpoint.groups["policy"], "The checkpoint")


def restore(agent: Agent, checkpoint: Checkpoint) -> None:
    team = checkpoint.header.get("team", {})
    if team.get("agents") != (agent.lineup.agents if isinstance(agent, Team) else None):
        raise InputError("The checkpoint is of other agents than this env has. Start a new run, with init_from.")
    _restore_learner(agent.learners[0], checkpoint)
    if isinstance(agent, Team):
        for number, (learner, header) in enumerate(zip(agent.learners[1:], team["others"], strict=True), start=1):
            own = {
                name.partition(".")[2]: group
                for name, group in checkpoint.groups.items()
                if name.startswith(f"{number}.")
            }
            _restore_learner(learner, Checkpoint(header, own))
        agent.turn, agent.next_self_at = team["turn"], team["next_self_at"]
        agent.generator.bit_generator.state = team["random"]
        if agent.pool and team["pool"]:
            agent.pool.restore(team["pool"], checkpoint.groups)


def _restore_learner(agent: Agent, checkpoint: Checkpoint) -> None:
    header, groups = checkpoint.header, checkpoint.groups
    check_fits(agent, checkpoint)
    from_arrays(agent.policy, groups["policy"])
    agent.replay_files = checkpoint.replay_files if "replay" in groups else []
    try:
        agent.algorithm.restore(header, groups)
    except KeyError as error:  # a user's algorithm may have been edited since
        raise InputError(
            f"The checkpoint lacks {error}, which {agent.config.algorithm_name} needs. Start a new run, with init_from."
        ) from None
    agent.fresh_starts = header["fresh_starts"]
    agent.collector.generator.bit_generator.state = header["exploration"]
    same_layout = header["n_envs"] == agent.envs.num_envs and header.get("ray_workers", 0) == _ray_workers(agent.config)
    if "envs" in groups and same_layout and not has_other_env(checkpoint, agent.policy):
        agent.collector.reset(derive_seeds(agent.config.seed, Stream.TRAINING_ENVS, agent.envs.num_envs))
        if agent.env_state.set(groups["envs"]):
            agent.collector.restore(groups["collector"])
            agent.algorithm.restore_episodes(groups["episodes"])
            agent.in_episodes = True
    elif agent.fresh_starts and not agent.policy.lineup:
        notice("The checkpoint holds no state for these envs, so they start fresh episodes.")
    agent.rounds.restore(header, groups, has_same_envs=not has_other_env(checkpoint, agent.policy))


def _ray_workers(config: Config) -> int:
    return config.ray_workers if config.collector == "ray" else 0
