"""The task: starts, actions, reward and endings, and the one kernel that runs it all."""

import math

from corral.core import atomics
from corral.core.jit import inline, kernel, subroutine
from corral.core.spaces import Array
from corral.sims.racer.course import count_laps, point_at, update_station
from corral.sims.racer.dynamics import drive
from corral.sims.racer.lanes import WIDTH
from corral.sims.racer.lidar import aim, cast
from corral.sims.racer.observation import write_pose_features, write_ranges
from corral.sims.racer.records import Record
from corral.sims.racer.walls import move, wall_distance, wrap_angle
from corral.sims.rng import uniform

METRICS = ("clean_lap", "lap_time", "best_lap_time", "laps", "crashed")

# A job is an int64 array that the threads of one call share.
JOB_SIZE = 4
IS_RESET, BLOCKS_TAKEN, BLOCKS_DONE, EPISODES_ENDED = range(JOB_SIZE)


@inline
def _vary(car: Record, rules: Record) -> float:
    factor: float = 1 + rules.randomization * (2 * uniform(car) - 1)
    return factor


@inline
def _restart(car: Record, choice: Array, areas: Array, points: Array, starts: Array, rules: Record) -> None:
    """`choice` holds the first of the maps that the car draws from, and their count."""
    car.map = choice[0] + int(uniform(car) * choice[1])
    area = areas[car.map]
    car.station = starts[area.first_start + int(uniform(car) * area.starts)] * area.spacing
    car.x, car.y, car.heading = point_at(area, points, car.station)
    car.speed = car.steering = car.yaw_rate = car.slip = car.front_spin = car.rear_spin = 0.0
    car.steer = car.throttle = car.moved_x = car.moved_y = car.turned = 0.0
    car.offset = car.progress = car.lap_started = 0.0
    car.first_lap_time = car.last_lap_time = car.best_lap_time = math.nan
    car.steps = car.ticks = car.laps = car.furthest = car.furthest_at = 0
    car.crashed = False
    car.front_axle = rules.front_axle * _vary(car, rules)
    car.rear_axle = rules.rear_axle * _vary(car, rules)
    car.gravity_height = rules.gravity_height * _vary(car, rules)
    car.mass = rules.mass * _vary(car, rules)
    car.yaw_inertia = rules.yaw_inertia * _vary(car, rules)
    car.wheel_radius = rules.wheel_radius * _vary(car, rules)
    car.wheel_inertia = rules.wheel_inertia * _vary(car, rules)
    car.max_acceleration = rules.max_acceleration * _vary(car, rules)
    car.friction = rules.friction * _vary(car, rules)
    car.stiffness = rules.stiffness * _vary(car, rules)
    if rules.start_angle:
        car.heading = wrap_angle(car.heading + rules.start_angle * (2 * uniform(car) - 1))


@inline
def _control(value: float) -> float:
    """Clip to [-1, 1]; NaN does nothing."""
    return value if abs(value) <= 1 else 1.0 if value > 1 else -1.0 if value < -1 else 0.0


@inline
def _take_action(car: Record, action: Array, delayed: Array) -> None:
    """`delayed` is a ring of the actions that are on their way to the car."""
    car.steer, car.throttle = _control(action[0]), _control(action[1])
    if len(delayed):
        slot, arrived = delayed[car.ticks % len(delayed)], car.ticks >= len(delayed)
        steer, throttle = (_control(slot[0]), _control(slot[1])) if arrived else (0.0, 0.0)
        slot[0], slot[1] = car.steer, car.throttle
        car.steer, car.throttle = steer, throttle


@inline
def _advance(car: Record, area: Record, clearance: Array, points: Array, rules: Record) -> float:
    """Move a car that has been driven, and return its reward."""
    car.ticks += 1
    car.crashed = move(car, area, clearance, rules)
    gained = update_station(car, area, points)
    count_laps(car, area, gained)
    progress = rules.progress_reward * gained / area.length * (1 + rules.speed_bonus * max(car.speed, 0.0))
    nearness = rules.wall_penalty * math.exp(-rules.wall_decay * wall_distance(car, area, clearance))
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
            _take_action(cars[index], actions[index], delayed[index])
        drive(cars, first, rules)
        for index in range(first, last):
            car = cars[index]
            if tick and car.crashed:  # its lane was driven on with the others
                cars[index] = finished[index]
                continue
            rewards[index] += _advance(car, areas[car.map], clearance, points, rules)
            if car.crashed:
                finished[index] = car


@inline
def _is_at_a_limit(car: Record, rules: Record) -> bool:
    idle = car.steps - car.furthest_at
    return bool(car.steps >= rules.max_steps or car.laps >= rules.laps or idle >= rules.max_idle_steps)


@subroutine
def _observe(
    seen: Array,
    cars: Array,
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

    A reset job instead restarts the cars marked in `truncated`, and observes all. Any number of threads may
    call with one job and their own `fans`: each takes blocks of sixteen cars, and returns when all are done.
    """
    rules, count, stepping = all_rules[0], len(rewards), not job[IS_RESET]
    while True:
        first = WIDTH * atomics.add(job, BLOCKS_TAKEN, 1)
        if first >= count:
            break
        last, endings = min(first + WIDTH, count), 0
        if stepping:
            _step(cars, first, last, actions, rewards, delayed, finished, rules, areas, clearance, points)
            for index in range(first, last):
                terminated[index] = cars[index].crashed
                truncated[index] = not cars[index].crashed and _is_at_a_limit(cars[index], rules)
                valid[index] = has_final[index] = True
        _observe(observations, cars, first, last, rules, areas, squares, points, directions, fans)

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
                    _restart(car, choices[index], areas, points, starts, rules)
                    _observe(observations, cars, index, index + 1, rules, areas, squares, points, directions, fans)
        if endings:
            atomics.add(job, EPISODES_ENDED, endings)
        atomics.add(job, BLOCKS_DONE, 1)
    atomics.wait_for(job, BLOCKS_DONE, (count + WIDTH - 1) // WIDTH, 1000)
    ended_in_all: int = atomics.load(job, EPISODES_ENDED)
    return ended_in_all
