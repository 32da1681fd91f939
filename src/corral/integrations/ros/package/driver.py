"""Drives a car with a policy that Corral trained. It needs only NumPy and onnxruntime.

driver = Driver()
steering_angle, speed = driver.drive(ranges, angle_min, angle_increment, speed)
"""

from __future__ import annotations

import json
import math
from collections import deque
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

_LEAST_VALID = 0.2  # of the beams; with fewer readings the car stops
# It also stops where that wide a sector without a reading lies within this angle of straight ahead.
_BLIND_SECTOR, _AHEAD = math.radians(20), math.radians(45)


class Driver:
    """
    Args:
        model: The ONNX file. By default policy.onnx beside this file.
        max_speed: No command is faster than this, in m/s.
        scan_rate: How often `drive` is called, in Hz. It matters only to a policy with a memory or a frame stack.
    """

    def __init__(self, model: str | Path | None = None, max_speed: float = math.inf, scan_rate: float = 40.0) -> None:
        if not (max_speed >= 0 and 0 < scan_rate <= 1000):
            raise ValueError(f"max_speed must be 0 or more and scan_rate 0 to 1000, not {max_speed} and {scan_rate}.")
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        path = str(model or Path(__file__).with_name("policy.onnx"))
        self._session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        self._inputs = {one.name: one.shape for one in self._session.get_inputs()}
        trained = json.loads(self._session.get_modelmeta().custom_metadata_map["racer"])
        self._angles, (self._min_range, self._max_range) = np.array(trained["beam_angles"]), trained["range_limits"]
        self._speed_limits, self.max_speed = trained["speed_limits"], max_speed
        self._scans_per_step = max(round(scan_rate * trained["step_seconds"]), 1)
        self._geometry: tuple[int, float, float] | None = None
        self.reset()

    def reset(self) -> None:
        """Forget the past, as after a stop or when the car has been moved."""
        blank = np.zeros((1, self._inputs.get("state", (1, 0))[1]), np.float32)
        # Where scans come faster than the policy's steps did, several memories take turns, each at the trained rate.
        self._states = deque([blank] * self._scans_per_step, self._scans_per_step)
        self._steering_angle, self.is_blind = 0.0, False  # whether the latest call of `drive` had nothing to go by

    def drive(self, ranges: Any, angle_min: float, angle_increment: float, speed: float) -> tuple[float, float]:
        """The steering angle, in radians and positive to the left, and the speed in m/s.

        Without a usable scan or speed, it holds the steering and asks for a stop.

        Args:
            ranges: Metres, for any number of beams. NaN and 0 are no reading, and inf is beyond the lidar's reach.
            angle_min: The first beam's angle from straight ahead, anticlockwise.
            angle_increment: From one beam to the next.
            speed: The car's own, in m/s.
        """
        scan = self.resample(ranges, angle_min, angle_increment)
        self.is_blind = scan is None or not math.isfinite(speed)
        if self.is_blind:
            return self._steering_angle, 0.0
        own_speed = np.array([[min(max(speed, self._speed_limits[0]), self._speed_limits[1])]], np.float32)
        offered = {"observation.scan": scan[None], "observation.speed": own_speed, "state": self._states[0]}
        action, *state = self._session.run(None, {name: offered[name] for name in self._inputs})
        self._states.extend(state)
        self._steering_angle, wanted = action[0].tolist()
        return self._steering_angle, float(min(max(wanted, -self.max_speed), self.max_speed))

    def resample(self, ranges: Any, angle_min: float, angle_increment: float) -> Any:
        """The ranges along the policy's own beams, or None if too few can be read.

        Each is the median of the nearest readings, so that a dropped beam changes nothing. Beyond the lidar's field
        of view, its outermost readings go on.
        """
        ranges = np.asarray(ranges, np.float64).ravel()
        if not (len(ranges) and math.isfinite(angle_min + angle_increment) and angle_increment):
            return None
        if self._geometry != (len(ranges), angle_min, angle_increment):
            self._learn_geometry(len(ranges), angle_min, angle_increment)
        ranges = ranges[self._order]
        is_valid = (ranges > 0) | (ranges == -math.inf)  # ROS reports what is too close to measure as -inf
        angles, ranges = self._scan_angles[is_valid], ranges[is_valid]
        widest_gap = np.diff(angles[np.abs(angles) < _AHEAD], prepend=-_AHEAD, append=_AHEAD).max()
        is_blind = widest_gap > min(max(_BLIND_SECTOR, 2.5 * abs(angle_increment)), 1.5 * _AHEAD)
        if is_blind or len(ranges) < _LEAST_VALID * len(is_valid) or not np.isfinite(ranges).any():
            return None
        nearest = np.interp(self._angles, angles, np.arange(len(angles))).round().astype(int)
        windows = np.sort(ranges.take(nearest[:, None] + self._window, mode="clip"), axis=1)
        return windows[:, len(self._window) // 2].clip(self._min_range, self._max_range).astype(np.float32)

    def _learn_geometry(self, beams: int, angle_min: float, angle_increment: float) -> None:
        angles = (angle_min + angle_increment * np.arange(beams) + math.pi) % math.tau - math.pi
        spacing = np.ptp(self._angles) / max(len(self._angles) - 1, 1)
        order = np.argsort(angles)
        self._order = order[np.abs(angles[order]) <= self._angles.max() + spacing]  # further back is the car itself
        self._scan_angles = angles[self._order]
        reach = min(int(spacing / abs(angle_increment) / 2), beams)
        self._window = np.arange(-reach, reach + 1)
        self._geometry = beams, angle_min, angle_increment
