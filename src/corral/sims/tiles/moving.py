"""Walking, jumping and falling. Agents slide along walls, and pass through each other."""

import math

import numpy as np

from corral.core.jit import inline, subroutine
from corral.sims.tiles.ground import LIP, height_at
from corral.sims.tiles.scratch import Record

STAND = -1
FORWARD, BACK, STRAFE_LEFT, STRAFE_RIGHT, TURN_LEFT, TURN_RIGHT, CREEP = range(7)
MOVES = 7
GRAVITY = 0.5  # levels a step, each step: at the default pace nobody walks across a gap

_AHEAD = np.array([1, -1, 0, 0, 0, 0, 0.1])
_LEFT = np.array([0, 0, 1, -1, 0, 0, 0])
_TURN = np.array([0, 0, 0, 0, 1, -1, 0])
_STRIDE = 0.125  # the longest move that is checked at once; a ramp rises less than a lip along it
_BODY = 0.15  # how far an agent stops before a wall
_WALL = 0.35  # the least height that it keeps that distance from


@inline
def _stride(world: Record, agent: Record, dx: float, dy: float) -> None:
    """Move along one axis, unless a ledge is in the way."""
    x, y, east, south = agent.x + dx, agent.y + dy, np.sign(dx), np.sign(dy)
    ground = height_at(world, x, y)
    if ground > agent.z + LIP or height_at(world, x + _BODY * east, y + _BODY * south) > agent.z + _WALL:
        return
    if int(x) != int(agent.x) or int(y) != int(agent.y):  # the thin tip of a corner may lie just inside the new cell
        edge_x = round(x) + 1e-9 * east if dx else x
        edge_y = round(y) + 1e-9 * south if dy else y
        if height_at(world, edge_x, edge_y) > agent.z + LIP:
            return
    agent.x, agent.y, agent.z = x, y, max(agent.z, ground)


@subroutine
def act(world: Record, agent: Record, move: int, jump: bool, rules: Record) -> None:
    """One step. A jump waits until the agent is on the ground, and an unknown move does nothing."""
    agent.will_jump |= jump
    if agent.will_jump and agent.z <= height_at(world, agent.x, agent.y) + 1e-9:
        agent.rising, agent.will_jump = math.sqrt(2 * GRAVITY * rules.jump_height), False
    if agent.rising > 0:
        lift = min(agent.rising, GRAVITY)  # the last part of a climb takes less than a step
        agent.z += (agent.rising - lift / 2) * lift / GRAVITY
    if 0 <= move < MOVES:
        agent.heading = (agent.heading + _TURN[move] * rules.turn) % math.tau
        cos, sin = math.cos(agent.heading), math.sin(agent.heading)
        ahead, left = _AHEAD[move] * rules.move, _LEFT[move] * rules.move
        strides = math.ceil(abs(ahead + left) / _STRIDE)
        for _ in range(strides):
            _stride(world, agent, (ahead * cos - left * sin) / strides, 0.0)
            _stride(world, agent, 0.0, -(ahead * sin + left * cos) / strides)
    if agent.rising > 0:
        agent.rising = max(agent.rising - GRAVITY, 0.0)
        return
    agent.rising -= GRAVITY
    agent.z += agent.rising
    ground = height_at(world, agent.x, agent.y)
    if agent.z <= ground:
        agent.z, agent.rising = ground, 0.0
