"""Laps in cars that no policy trains on: the single-track model of the F1TENTH league's simulator, written anew.

Its tyres are linear (Althoff and Würsching, "CommonRoad: Vehicle Models", model ST), its servo turns at full rate, and
its motor has the league's gains. Corral's racer gives only the scans, the obstacles and the collisions.
"""

import math
import statistics
from collections import deque

import gymnasium
import numba
import numpy as np
from scipy.spatial import KDTree

import corral  # noqa: F401

BEAMS, FIELD_OF_VIEW, REACH, SCAN_SECONDS = 1080, 4.7, 30.0, 0.025
DROPPED, NOISE, DELAYED_SCANS = 0.01, 0.01, 3  # 75 ms
# Friction, front and rear cornering stiffness, the distances to the two axles, height, mass and yaw inertia.
NOMINAL = np.array([1.0489, 4.718, 5.4562, 0.15875, 0.17145, 0.074, 3.74, 0.04712])
SPREAD = np.array([0.15, 0.05, 0.05, 0.05, 0.05, 0.1, 0.1, 0.1])
LOCK, STEERING_RATE, ACCELERATION, POWER_SPEED = 0.4189, 3.2, 9.51, 7.319
SUBSTEPS = 25
SLOWEST_LAP = 1.5  # m/s


@numba.njit(cache=True)
def advance(states, cars, commands):
    """One scan's time, by Euler steps of 1 ms. A state is x, y, heading, speed, steering, yaw rate and slip."""
    step = SCAN_SECONDS / SUBSTEPS
    for row in range(len(states)):
        x, y, heading, speed, steering, yaw_rate, slip = states[row]
        friction, front_stiffness, rear_stiffness, front, rear, height, mass, inertia = cars[row]
        base = front + rear
        for _ in range(SUBSTEPS):
            error = commands[row, 1] - speed
            push = 10 * ACCELERATION * error / (20 if error > 0 else 5)
            push = min(max(push, -ACCELERATION), ACCELERATION * min(1, POWER_SPEED / max(speed, 1e-6)))
            turn = min(max(commands[row, 0], -LOCK), LOCK) - steering
            steering += min(max(turn, -STEERING_RATE * step), STEERING_RATE * step)
            if speed < 0.5:
                yaw_rate, slip = speed * math.tan(steering) / base, 0.0
            else:  # side forces, over the mass
                front_angle, rear_angle = steering - slip - front * yaw_rate / speed, rear * yaw_rate / speed - slip
                at_front = friction * front_stiffness * (9.81 * rear - push * height) / base * front_angle
                at_rear = friction * rear_stiffness * (9.81 * front + push * height) / base * rear_angle
                slip += step * ((at_front + at_rear) / speed - yaw_rate)
                yaw_rate += step * mass / inertia * (front * at_front - rear * at_rear)
            x, y = x + step * speed * math.cos(heading + slip), y + step * speed * math.sin(heading + slip)
            heading, speed = heading + step * yaw_rate, speed + step * push
        states[row] = x, y, heading, speed, steering, yaw_rate, slip


def drive_laps(new_driver, track, starts: int = 100, obstacles: int = 0, seed: int = 1000) -> tuple[int, float]:
    """Clean laps from standing starts, and their mean time. `new_driver()` gives something with `Driver`'s `drive`."""
    sensors = {"beams": BEAMS, "field_of_view": FIELD_OF_VIEW, "max_range": REACH, "lidar_offset": [0, 0.275]}
    world = gymnasium.make_vec("corral/Racer-v0", starts, map=track, obs="lidar", obstacles=obstacles, **sensors)
    observations, info = world.reset(seed=seed)
    generator, states, placed = np.random.default_rng(seed), info["state"], world.get_state()
    cars = NOMINAL * (1 + SPREAD * generator.uniform(-1, 1, (starts, len(NOMINAL))))
    drivers, standing = [new_driver() for _ in range(starts)], np.zeros((starts, 2))
    commands, tree, points = deque([standing] * DELAYED_SCANS), KDTree(world.centerline), len(world.centerline)
    last, driven, racing, times = tree.query(states[:, :2])[1], np.zeros(starts), np.ones(starts, bool), []
    for scan in range(1, round(world.track_length / SLOWEST_LAP / SCAN_SECONDS)):
        ranges = observations["scan"][racing]
        ranges = np.where(ranges < REACH, ranges + NOISE * generator.standard_normal(ranges.shape, np.float32), np.inf)
        dropped = generator.integers(ranges.size, size=generator.binomial(ranges.size, DROPPED))
        ranges.flat[dropped] = generator.choice([np.inf, np.nan, 0.0], len(dropped))
        commands.append(standing.copy())
        for row, own in zip(np.flatnonzero(racing), ranges, strict=True):
            commands[-1][row] = drivers[row].drive(own, -FIELD_OF_VIEW / 2, FIELD_OF_VIEW / (BEAMS - 1), states[row, 3])
        advance(states, cars, commands.popleft())
        placed["x"][racing], placed["y"][racing], placed["heading"][racing] = states[racing, :3].T
        world.set_state(placed)
        observations, _, crashed, _, _ = world.step(standing)
        nearest = tree.query(np.column_stack([placed["x"], placed["y"]]))[1]
        driven, last = driven + (nearest - last + points // 2) % points - points // 2, nearest
        racing &= ~crashed & (driven > -points / 10)
        times += [scan * SCAN_SECONDS] * np.count_nonzero(racing & (driven >= points))
        racing &= driven < points
        if not racing.any():
            break
    world.close()
    return len(times), statistics.fmean(times or [math.nan])
