"""A classic controller for the racer, as a baseline or a teacher.

corral record examples/follow_the_gap.py:follow_the_gap corral/Racer-v0 --env-arg obs=lidar --env-arg laps=1 --out demos
"""

import numpy as np

import corral

HALF_WIDTH = 0.4  # of the corridor that the car wants, in metres
WHEELBASE, MAX_STEERING = 0.33, 0.4189


def follow_the_gap(observation, lookahead=1.5, cornering=6.0, braking=2.5):
    """Steer into the direction in which the car could go furthest, and no faster than it can turn or stop."""
    ranges = observation["scan"]
    angles = np.linspace(-0.75 * np.pi, 0.75 * np.pi, len(ranges))
    headings = angles[np.abs(angles) < np.pi / 2]
    apart = angles - headings[:, None]
    is_in_the_way = (np.abs(apart) < np.pi / 2) & (np.abs(ranges * np.sin(apart)) < HALF_WIDTH)
    free = np.where(is_in_the_way, ranges * np.cos(apart), ranges.max()).min(axis=1)
    best = np.argmax(free * np.cos(headings / 2))
    curvature = 2 * np.sin(headings[best]) / np.clip(free[best], 0.5, lookahead)
    steering = np.clip(np.arctan(WHEELBASE * curvature), -MAX_STEERING, MAX_STEERING)
    speed = min(np.sqrt(cornering / max(abs(curvature), 1e-3)), np.sqrt(2 * braking * free[len(free) // 2]))
    return np.array([steering, max(speed, 1.0)], np.float32)


if __name__ == "__main__":
    print(corral.evaluate(follow_the_gap, "corral/Racer-v0", 3, env_kwargs={"obs": "lidar", "laps": 1}))
