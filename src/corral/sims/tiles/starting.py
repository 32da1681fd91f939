"""The start of an episode: its level, the food, and starts from which the food can be reached."""

import math

from corral.core.jit import inline, subroutine
from corral.core.spaces import Array
from corral.sims.rng import uniform
from corral.sims.tiles.collapse import collapse
from corral.sims.tiles.ground import standing_point
from corral.sims.tiles.records import FOOD, START
from corral.sims.tiles.routes import CELL, UNREACHABLE, label_regions, search
from corral.sims.tiles.scratch import Record


@inline
def _draw(scratch: Record, world: Record, drawn: int, count: int) -> int:
    """One of the first `count` entries of `scratch.cells`. None comes twice until all have come."""
    at = drawn % count
    other = at + int(uniform(world) * (count - at))
    scratch.cells[at], scratch.cells[other] = scratch.cells[other], scratch.cells[at]
    return int(scratch.cells[at])


@subroutine
def _generate(scratch: Record, world: Record, plan: Record) -> None:
    """Plan a new level, with starts and food in its largest region."""
    scratch.random_state, places = world.random_state, 0
    while places < 2:
        collapse(scratch, plan.tiles, plan.size, 0, plan.tiles, 1.0)
        largest, places = label_regions(scratch, plan.tiles, plan.size), 0
        for cell in range(plan.size**2):
            plan.places[cell] = START | FOOD if scratch.cells[cell] == largest else 0
            places += scratch.cells[cell] == largest
    world.random_state = scratch.random_state


@inline
def _squared_distance(scratch: Record, plan: Record, cell: int, food: int) -> int:
    """From a start to the food that was last searched for; 0 if it is no start, or has no way there."""
    if not plan.places[cell] & START or scratch.cost[2 * cell] == UNREACHABLE:
        return 0
    squared: int = (cell % plan.size - food % plan.size) ** 2 + (cell // plan.size - food // plan.size) ** 2
    return squared


@subroutine
def _choose_food(scratch: Record, world: Record, plan: Record, wanted: float) -> float:
    """Place the food where some start is far enough, or else as far as any. Returns the squared distance to ask for."""
    count, best = 0, 0
    for cell in range(plan.size**2):
        if plan.places[cell] & FOOD:
            scratch.cells[count] = cell
            count += 1
    world.food = 0
    for drawn in range(count):
        food = _draw(scratch, world, drawn, count)
        search(scratch, plan.tiles, plan.size, food)
        for cell in range(plan.size**2):
            squared = _squared_distance(scratch, plan, cell, food)
            if squared > best:
                world.food, best = food, squared
            if best >= wanted:
                return wanted
    search(scratch, plan.tiles, plan.size, world.food)
    return best


@subroutine
def start_episode(scratch: Record, world: Record, plan: Record, agents: Array, rules: Record) -> None:
    if plan.is_random:
        _generate(scratch, world, plan)
    world.size, world.level_id, world.steps = plan.size, plan.level_id, 0
    for cell in range(plan.size**2):
        world.tiles[cell] = plan.tiles[cell]
    least, count = _choose_food(scratch, world, plan, max(rules.min_distance**2, 1.0)), 0
    for cell in range(plan.size**2):
        if _squared_distance(scratch, plan, cell, world.food) >= least:
            scratch.cells[count] = cell
            count += 1
    for index in range(len(agents)):
        agent, cell = agents[index], _draw(scratch, world, index, count)
        agent.x, agent.y, agent.z = standing_point(world, cell)
        agent.heading, agent.rising = math.tau * uniform(world), 0.0
        agent.route_length, agent.route_ramps = scratch.cost[2 * cell] // CELL, scratch.cost[2 * cell] % CELL
        agent.will_jump = agent.is_success = False
