"""What a car sees: ranges, its own motion, its place on the centreline, and the line ahead."""

import math

import numpy as np
from gymnasium.spaces import Box, Dict

from corral.core.jit import inline
from corral.core.spaces import Array
from corral.sims.racer.course import point_at
from corral.sims.racer.lanes import WIDTH, load, maximum, minimum, store
from corral.sims.racer.records import Record
from corral.sims.racer.settings import RacerSettings
from corral.sims.racer.walls import wrap_angle
from corral.sims.rng import happens, noise, noise_at

# Bounds for what has no natural ones. Readings are clipped to them.
MAX_YAW_RATE = 50.0
MAX_OFFSET = 50.0
_ACROSS, _ALONG = 0xFFFE, 0xFFFF  # noise channels, beyond those of the beams
_DROPOUT = 0x8000  # the first beam's channel for that
_LARGEST_FACTOR, _LONGEST_DELAY = 100.0, 600.0


def columns_by_key(settings: RacerSettings) -> dict[str, slice]:
    """Where the keys of `obs=lidar` lie in the row that the kernel writes."""
    beams = settings.beams
    return {"critic": slice(beams + 1, None), "scan": slice(beams), "speed": slice(beams, beams + 1)}


def observation_space(settings: RacerSettings) -> Box | Dict:
    row = row_space(settings)
    if settings.obs != "lidar":
        return row
    return Dict({key: Box(row.low[part], row.high[part]) for key, part in columns_by_key(settings).items()})


def row_space(settings: RacerSettings) -> Box:
    horizon = MAX_OFFSET + settings.lookahead_points * settings.lookahead_spacing
    limits = [
        settings.highest("max_steering"),
        MAX_YAW_RATE,
        math.pi,
        MAX_OFFSET,
        *[horizon] * 2 * settings.lookahead_points,
        *([math.pi, 1, 1, _LARGEST_FACTOR, _LONGEST_DELAY] if settings.obs == "lidar" else []),
    ]
    low = [*[settings.min_range] * settings.beams, settings.min_speed, *(-limit for limit in limits)]
    high = [*[settings.max_range] * settings.beams, settings.max_speed, *limits]
    return Box(np.array(low, np.float32), np.array(high, np.float32))


@inline
def _clip(value: float, low: float, high: float) -> float:
    return low if value < low else high if value > high else value


@inline
def write_ranges(seen: Array, fans: Array, first: int, car: Record, area: Record, rules: Record) -> None:
    beams, low, high = rules.beams, rules.min_range, rules.max_range
    in_whole_fans = 0 if rules.lidar_noise or rules.lidar_dropout else beams - beams % WIDTH
    for index in range(in_whole_fans // WIDTH):
        ranges = load(fans[first + index].travelled, 0) * area.resolution
        store(seen, index * WIDTH, minimum(maximum(ranges, low), high))
    for beam in range(in_whole_fans, beams):
        distance = fans[first + beam // WIDTH].travelled[beam % WIDTH] * area.resolution
        if rules.lidar_noise:
            distance += rules.lidar_noise * noise(car, 2 + beam)
        if rules.lidar_dropout and happens(car, _DROPOUT + beam, rules.lidar_dropout):
            distance = high
        seen[beam] = _clip(distance, low, high)


@inline
def _line_error(car: Record, station: float, channel: int) -> tuple[float, float]:
    """How far the line that this car sees strays here, and the slope of that. It bends once a metre."""
    metre = int(station)
    before, after = noise_at(car, metre, channel), noise_at(car, metre + 1, channel)
    return before + (after - before) * (station - metre), after - before


@inline
def write_pose_features(seen: Array, car: Record, area: Record, points: Array, rules: Record) -> None:
    """Everything that follows the ranges."""
    start = rules.beams
    seen[start] = _clip(car.speed + rules.speed_noise * noise(car, 0), rules.min_speed, rules.max_speed)
    seen[start + 1] = car.steering
    seen[start + 2] = _clip(car.yaw_rate + rules.yaw_rate_noise * noise(car, 1), -MAX_YAW_RATE, MAX_YAW_RATE)
    blur = rules.centerline_noise
    aside, slope = _line_error(car, car.station, _ACROSS) if blur else (0.0, 0.0)
    seen[start + 3] = wrap_angle(point_at(area, points, car.station)[2] + blur * slope - car.heading)
    seen[start + 4] = _clip(car.offset - blur * aside, -MAX_OFFSET, MAX_OFFSET)
    cos, sin = math.cos(car.heading), math.sin(car.heading)
    horizon = MAX_OFFSET + rules.lookahead_points * rules.lookahead_spacing
    for index in range(rules.lookahead_points):
        distance = (index + 1) * rules.lookahead_spacing
        if blur:  # distances along a crooked line are off too, and more so further on
            distance = max(distance + blur * math.sqrt(distance) * _line_error(car, car.station / 8, _ALONG)[0], 0.0)
        x, y, heading = point_at(area, points, car.station + distance)
        east, north = x - car.x, y - car.y
        if blur:
            aside = blur * _line_error(car, car.station + distance, _ACROSS)[0]
            east, north = east - aside * math.sin(heading), north + aside * math.cos(heading)
        seen[start + 5 + 2 * index] = _clip(east * cos + north * sin, -horizon, horizon)
        seen[start + 6 + 2 * index] = _clip(north * cos - east * sin, -horizon, horizon)
    if rules.lidar_only:  # what a critic needs to tell an easy episode from a hard one
        start += 5 + 2 * rules.lookahead_points
        seen[start], seen[start + 1], seen[start + 2] = _clip(car.slip, -math.pi, math.pi), car.steer, car.throttle
        seen[start + 3], seen[start + 4] = min(car.friction, _LARGEST_FACTOR), car.action_delay
