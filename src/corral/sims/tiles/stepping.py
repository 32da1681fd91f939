"""The task: reward and endings, and the one kernel that runs it all."""

from corral.core import atomics
from corral.core.jit import inline, kernel, subroutine
from corral.core.spaces import Array
from corral.sims.tiles.camera import draw
from corral.sims.tiles.ground import standing_point
from corral.sims.tiles.moving import act
from corral.sims.tiles.rays import sense
from corral.sims.tiles.records import rows_of
from corral.sims.tiles.scratch import Record
from corral.sims.tiles.starting import start_episode

# A job is an int64 array that the threads of one call share.
JOB_SIZE = 5
IS_RESET, WORLDS_IN_BLOCK, WORLDS_TAKEN, WORLDS_DONE, ANY_ENDED = range(JOB_SIZE)

_REACH_UP = 0.75  # levels; the food on a ledge is out of reach from below


@inline
def _touches_food(world: Record, agent: Record, rules: Record) -> bool:
    x, y, z = standing_point(world, world.food)
    return bool((x - agent.x) ** 2 + (y - agent.y) ** 2 < rules.reach**2 and abs(z - agent.z) < _REACH_UP)


@inline
def _advance(world: Record, agents: Array, actions: Array, rules: Record) -> bool:
    """Move a world's agents, and say whether any of them has the food."""
    world.steps += 1
    eaten = False
    for index in range(len(agents)):
        agent = agents[index]
        act(world, agent, actions[index, 0], actions.shape[1] > 1 and actions[index, 1] == 1, rules)
        agent.is_success = _touches_food(world, agent, rules)
        eaten |= agent.is_success
    return eaten


@subroutine
def _observe(scratch: Record, seen: Array, world: Record, agents: Array) -> None:
    for index in range(len(agents)):
        if seen.ndim == 3:  # known when compiling
            draw(seen[index], world, agents, index, scratch.ranges)
        else:
            sense(seen[index], world, agents, index)


@kernel
def run(
    job: Array,
    memory: Array,
    actions: Array,
    seen: Array,
    final_observations: Array,
    rewards: Array,
    terminated: Array,
    truncated: Array,
    worlds: Array,
    plans: Array,
    all_agents: Array,
    endings: Array,
    packed_rules: Array,
) -> None:
    """Step blocks of worlds until none is left, and return when all are done. Any number of threads may join in.

    A reset restarts the worlds whose rows are `truncated`, and observes all.
    """
    scratch, rules, block = memory[0], packed_rules[0], job[WORLDS_IN_BLOCK]
    taken = atomics.add(job, WORLDS_TAKEN, block)
    while taken < len(worlds):
        for index in range(taken, min(taken + block, len(worlds))):
            first, last = rows_of(index, len(all_agents), rules)
            world, agents = worlds[index], all_agents[first:last]
            restarts = truncated[first]
            if not job[IS_RESET]:
                eaten = _advance(world, agents, actions[first:last], rules)
                timed_out = not eaten and world.steps >= rules.max_steps
                for row in range(first, last):
                    rewards[row], terminated[row], truncated[row] = all_agents[row].is_success, eaten, timed_out
                    if eaten or timed_out:
                        ending = endings[row]
                        ending.agent, ending.food, ending.level_id = all_agents[row], world.food, world.level_id
                if eaten or timed_out:
                    atomics.store(job, ANY_ENDED, 1)
                    _observe(scratch, final_observations[first:last], world, agents)
                restarts = (eaten or timed_out) and rules.autoreset
            if restarts:
                start_episode(scratch, world, plans[index], agents, rules)
            _observe(scratch, seen[first:last], world, agents)
        atomics.add(job, WORLDS_DONE, min(block, len(worlds) - taken))
        taken = atomics.add(job, WORLDS_TAKEN, block)
    atomics.wait_for(job, WORLDS_DONE, len(worlds), 2000)
