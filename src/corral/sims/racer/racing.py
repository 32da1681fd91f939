"""The kernel for races. Each race takes neighbouring lanes, and each car's boxes are its rivals."""

import math

import numpy as np

from corral.core import atomics
from corral.core.jit import inline, kernel, subroutine
from corral.core.spaces import Array
from corral.sims.racer.boxes import NOWHERE, X, Y, shape_like, touches
from corral.sims.racer.controls import take_action
from corral.sims.racer.course import point_at
from corral.sims.racer.dynamics import drive
from corral.sims.racer.lanes import WIDTH
from corral.sims.racer.records import Record
from corral.sims.racer.starting import restart
from corral.sims.racer.stepping import (
    BLOCKS_DONE,
    BLOCKS_TAKEN,
    EPISODES_ENDED,
    KIND,
    STEP,
    advance,
    is_at_a_limit,
    observe,
)
from corral.sims.racer.walls import clearance_at, wrap_angle
from corral.sims.rng import new_stream, uniform

# What a race keeps for each car. One that `is_out` has crashed or finished in an earlier step, and left the track.
STANDING = np.dtype([("is_out", bool), ("had_contact", bool), ("has_won", bool)])
PLACE_BONUS = 0.3  # on the reward for progress, for a car that leads all others
VICTIMS_SHARE = 0.5  # of the crash penalty; without one, it would pay to brake in front of a rival
_GRID_SPACING, _GRID_ASIDE = 1.5, 0.3  # metres


@inline
def _show(box: Array, car: Record) -> None:
    shape_like(box, car, car.heading)
    box[X], box[Y] = car.x, car.y


@subroutine
def _show_rivals(cars: Array, boxes: Array, standings: Array, first: int, size: int) -> None:
    for own in range(size):
        for slot in range(size - 1):
            box, rival = boxes[first + own, slot], first + slot + (slot >= own)
            _show(box, cars[rival])
            if standings[rival].is_out:
                box[X] = box[Y] = NOWHERE


@inline
def _speed_towards(car: Record, other: Record) -> float:
    course = car.heading + car.slip
    speed: float = car.speed * (math.cos(course) * (other.x - car.x) + math.sin(course) * (other.y - car.y))
    return speed


@subroutine
def _find_contacts(
    cars: Array, rewards: Array, boxes: Array, standings: Array, first: int, end: int, rules: Record
) -> None:
    """Contact ends the race for both cars. The one that drove faster towards the other pays the whole penalty."""
    for index in range(first, end):
        for rival in range(index + 1, end):
            car, other = cars[index], cars[rival]
            is_near = abs(car.x - other.x) + abs(car.y - other.y) < 2 * (car.body_length + car.body_width)
            if not is_near or standings[index].is_out or standings[rival].is_out:
                continue
            _show(boxes[index, 0], other)
            if touches(car, boxes[index, 0]):
                closing = _speed_towards(car, other) - _speed_towards(other, car)
                for one, is_to_blame in (index, closing >= 0), (rival, closing <= 0):
                    if not cars[one].crashed:
                        rewards[one] -= rules.crash_penalty * (1.0 if is_to_blame else VICTIMS_SHARE)
                    cars[one].crashed = standings[one].had_contact = True


@inline
def _share_behind(cars: Array, standings: Array, index: int, first: int, end: int) -> float:
    """Of its rivals. A crashed one counts as behind, and one that has finished as ahead."""
    behind = 0
    for rival in range(first, end):
        is_behind = cars[rival].crashed if standings[rival].is_out else cars[rival].progress < cars[index].progress
        behind += rival != index and is_behind
    return behind / (end - first - 1)


@subroutine
def _judge(
    cars: Array, terminated: Array, truncated: Array, standings: Array, first: int, end: int, rules: Record
) -> bool:
    """End the episodes that are due, and say if the race is over. Of the first to reach a limit, the furthest wins."""
    winner, is_decided, is_over = -1, False, True
    for index in range(first, end):
        car, is_racing = cars[index], not standings[index].is_out
        terminated[index] = is_racing and car.crashed
        truncated[index] = is_racing and not car.crashed and is_at_a_limit(car, rules)
        has_finished = truncated[index] and (car.laps >= rules.laps or car.steps >= rules.max_steps)
        if has_finished and (winner < 0 or car.progress > cars[winner].progress):
            winner = index
        is_decided |= standings[index].has_won
        standings[index].is_out = not is_racing or terminated[index] or truncated[index]
        is_over &= standings[index].is_out
    if winner >= 0 and not is_decided:
        standings[winner].has_won = True
    return is_over


@subroutine
def _form_grid(
    cars: Array, standings: Array, first: int, size: int, lanes: int, area: Record, clearance: Array, points: Array
) -> None:
    """Line up copies of the first car, which has been restarted, in a random order. They share one finish line."""
    for index in range(first + 1, first + lanes):
        cars[index] = cars[first]
        cars[index].random_state = new_stream(cars[first])
    pole, side, line = int(uniform(cars[first]) * size), 1 - 2 * (uniform(cars[first]) < 0.5), cars[first].station
    askew = cars[first].heading - point_at(area, points, line)[2]
    for number in range(lanes):
        car, standing, place = cars[first + number], standings[first + number], (number + pole) % size
        standing.is_out, standing.had_contact, standing.has_won = number >= size, False, False
        car.progress = -place * _GRID_SPACING
        car.furthest, car.station = math.floor(car.progress), (line + car.progress) % area.length
        x, y, heading = point_at(area, points, car.station)
        room = max(clearance_at(area, clearance, x, y) - car.body_length, 0.0)
        car.offset = side * (1 - 2 * (place % 2)) * min(_GRID_ASIDE, room)
        car.x, car.y = x - car.offset * math.sin(heading), y + car.offset * math.cos(heading)
        car.heading = wrap_angle(heading + askew)


@kernel
def run(
    job: Array,
    fans: Array,
    actions: Array,
    observations: Array,
    final_observations: Array,
    rewards: Array,
    terminated: Array,
    truncated: Array,
    valid: Array,
    is_over: Array,
    cars: Array,
    finished: Array,
    delayed: Array,
    boxes: Array,
    metrics: Array,
    all_rules: Array,
    directions: Array,
    choices: Array,
    areas: Array,
    squares: Array,
    clearance: Array,
    points: Array,
    starts: Array,
    standings: Array,
    final_standings: Array,
    lanes: int,
) -> int:
    """As `stepping.run`, with a row for each lane. A race restarts when its last car is out, which `is_over` marks."""
    rules, count, size, stepping = all_rules[0], len(rewards), boxes.shape[1] + 1, job[KIND] == STEP
    while True:
        block = WIDTH * atomics.add(job, BLOCKS_TAKEN, 1)
        if block >= count:
            break
        last = min(block + WIDTH, count)
        for index in range(block, last):
            rewards[index] = 0
            cars[index].steps += stepping and not standings[index].is_out
        for _ in range(rules.action_repeat if stepping else 0):
            for index in range(block, last):
                take_action(cars[index], actions[index], delayed[index], rules)
            drive(cars, block, rules)
            for first in range(block, last, lanes):
                for index in range(first, first + size):
                    car, before = cars[index], cars[index].progress
                    if not (standings[index].is_out or car.crashed):
                        rewards[index] += advance(car, boxes[index, :0], areas[car.map], clearance, points, rules)
                        bonus = PLACE_BONUS * _share_behind(cars, standings, index, first, first + size)
                        rewards[index] += (
                            bonus * rules.progress_reward * (car.progress - before) / areas[car.map].length
                        )
                _find_contacts(cars, rewards, boxes, standings, first, first + size, rules)
        for first in range(block, last, lanes):
            is_over[first] = (
                _judge(cars, terminated, truncated, standings, first, first + size, rules)
                if stepping
                else truncated[first]
            )
            _show_rivals(cars, boxes, standings, first, size)
        observe(observations, cars, boxes, block, last, rules, areas, squares, points, directions, fans)

        for first in range(block, last, lanes):
            if is_over[first]:
                atomics.add(job, EPISODES_ENDED, 1)
                for index in range(first, first + size):
                    finished[index], final_standings[index] = cars[index], standings[index]
                    for column in range(observations.shape[1]):
                        final_observations[index, column] = observations[index, column]
            if is_over[first] and (rules.autoreset or not stepping):
                restart(cars[first], choices[first], areas, points, starts, rules)
                _form_grid(cars, standings, first, size, lanes, areas[cars[first].map], clearance, points)
                _show_rivals(cars, boxes, standings, first, size)
                observe(observations, cars, boxes, first, first + size, rules, areas, squares, points, directions, fans)
        atomics.add(job, BLOCKS_DONE, 1)
    atomics.wait_for(job, BLOCKS_DONE, (count + WIDTH - 1) // WIDTH, 1000)
    ended_in_all: int = atomics.load(job, EPISODES_ENDED)
    return ended_in_all
