"""The task: its reward and its endings, and the one kernel that runs it all."""

import math

from corral.core import atomics
from corral.core.jit import inline, kernel, subroutine
from corral.core.spaces import Array
from corral.sims.racer.boxes import distance_to, stop_beams, touches
from corral.sims.racer.controls import take_action
from corral.sims.racer.course import count_laps, update_station
from corral.sims.racer.dynamics import drive
from corral.sims.racer.lanes import WIDTH
from corral.sims.racer.lidar import aim, cast
from corral.sims.racer.observation import write_pose_features, write_ranges
from corral.sims.racer.obstacles import scatter
from corral.sims.racer.opponents import drive_opponents, line_up
from corral.sims.racer.records import Record
from corral.sims.racer.settings import TICKS_PER_SECOND
from corral.sims.racer.starting import restart
from corral.sims.racer.walls import clearance_at, move

METRICS = ("clean_lap", "lap_time", "best_lap_time", "laps", "crashed")

# A job is an int64 array that the threads of one call share.
JOB_SIZE = 4
KIND, BLOCKS_TAKEN, BLOCKS_DONE, EPISODES_ENDED = range(JOB_SIZE)
STEP, RESET, SCATTER = range(3)  # the kinds


@inline
def advance(car: Record, boxes: Array, area: Record, clearance: Array, points: Array, rules: Record) -> float:
    """Move a car that has been driven, and return its reward."""
    car.ticks += 1
    car.crashed = move(car, area, clearance)
    car.crashed |= car.ticks - car.furthest_at * rules.action_repeat >= rules.max_stall_time * TICKS_PER_SECOND
    room = clearance_at(area, clearance, car.x, car.y)
    for index in range(len(boxes)):
        distance = distance_to(boxes[index], car.x, car.y)
        room = min(room, distance)
        car.crashed |= distance < car.body_length + car.body_width and touches(car, boxes[index])
    gained = update_station(car, area, points)
    count_laps(car, area, gained)
    progress = rules.progress_reward * gained / area.length * (1 + rules.speed_bonus * max(car.speed, 0.0))
    nearness = rules.wall_penalty * math.exp(-rules.wall_decay * room)
    reward: float = progress - nearness - rules.crash_penalty * car.crashed
    return reward


@inline
def _step(
    cars: Array,
    first: int,
    last: int,
    actions: Array,
    rewards: Array,
    delayed: Array,
    boxes: Array,
    finished: Array,
    rules: Record,
    areas: Array,
    clearance: Array,
    points: Array,
) -> None:
    """Hold the actions of up to sixteen cars for a step's ticks, and sum their rewards."""
    for index in range(first, last):
        cars[index].steps += 1
        rewards[index] = 0
    for tick in range(rules.action_repeat):
        for index in range(first, last):
            take_action(cars[index], actions[index], delayed[index], rules)
        drive(cars, first, rules)
        for index in range(first, last):
            car = cars[index]
            if tick and car.crashed:  # its lane was driven on with the others
                cars[index] = finished[index]
                continue
            if rules.opponents:
                drive_opponents(boxes[index, rules.obstacles :], car, areas[car.map], clearance, points)
            rewards[index] += advance(car, boxes[index], areas[car.map], clearance, points, rules)
            if car.crashed:
                finished[index] = car


@inline
def is_at_a_limit(car: Record, rules: Record) -> bool:
    is_idle = car.steps - car.furthest_at >= rules.max_idle_steps
    return bool(car.steps >= rules.max_steps or car.laps >= rules.laps or is_idle)


@subroutine
def observe(
    seen: Array,
    cars: Array,
    boxes: Array,
    first: int,
    last: int,
    rules: Record,
    areas: Array,
    squares: Array,
    points: Array,
    directions: Array,
    fans: Array,
) -> None:
    """Fill the rows of `seen` for up to sixteen cars."""
    fans_each = directions.shape[1] // WIDTH
    for index in range(first, last):
        aim(fans, (index - first) * fans_each, cars[index], areas[cars[index].map], directions, rules)
    cast(fans, (last - first) * fans_each, squares)
    for index in range(first, last):
        car, area = cars[index], areas[cars[index].map]
        for number in range(boxes.shape[1]):
            if distance_to(boxes[index, number], car.x, car.y) < rules.max_range + abs(car.lidar_offset):
                stop_beams(fans, (index - first) * fans_each, car, boxes[index, number], area, directions)
        write_ranges(seen[index], fans, (index - first) * fans_each, car, area, rules)
        write_pose_features(seen[index], car, area, points, rules)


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
    has_final: Array,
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
) -> int:
    """Step every car, and return how many episodes ended. `finished` keeps those cars as they ended.

    A RESET job instead restarts the cars marked in `truncated`, and observes all. SCATTER gives them new obstacles,
    and leaves them where they are. Any number of threads may call with one job and their own `fans`: each takes
    blocks of sixteen cars, and returns when all are done.
    """
    rules, count, stepping = all_rules[0], len(rewards), job[KIND] == STEP
    while True:
        first = WIDTH * atomics.add(job, BLOCKS_TAKEN, 1)
        if first >= count:
            break
        last, endings = min(first + WIDTH, count), 0
        if stepping:
            _step(cars, first, last, actions, rewards, delayed, boxes, finished, rules, areas, clearance, points)
            for index in range(first, last):
                terminated[index] = cars[index].crashed
                truncated[index] = not terminated[index] and is_at_a_limit(cars[index], rules)
                valid[index] = has_final[index] = True
        observe(observations, cars, boxes, first, last, rules, areas, squares, points, directions, fans)

        for index in range(first, last):
            car, ended = cars[index], truncated[index] or (stepping and terminated[index])
            metrics[0, index] = (car.laps > 0) * 1.0 if ended else math.nan
            metrics[1, index] = car.first_lap_time if ended else math.nan
            metrics[2, index] = car.best_lap_time if ended else math.nan
            metrics[3, index] = car.laps if ended else math.nan
            metrics[4, index] = car.crashed * 1.0 if ended else math.nan
            if ended:
                endings += 1
                if stepping:
                    finished[index] = car
                for column in range(observations.shape[1]):
                    final_observations[index, column] = observations[index, column]
                if rules.autoreset or not stepping:
                    if job[KIND] != SCATTER:
                        restart(car, choices[index], areas, points, starts, rules)
                    scatter(boxes[index, : rules.obstacles], car, areas[car.map], clearance, points, rules)
                    line_up(boxes[index, rules.obstacles :], car, areas[car.map], clearance, points, rules)
                    observe(
                        observations, cars, boxes, index, index + 1, rules, areas, squares, points, directions, fans
                    )
        if endings:
            atomics.add(job, EPISODES_ENDED, endings)
        atomics.add(job, BLOCKS_DONE, 1)
    atomics.wait_for(job, BLOCKS_DONE, (count + WIDTH - 1) // WIDTH, 1000)
    ended_in_all: int = atomics.load(job, EPISODES_ENDED)
    return ended_in_all
