"""A ROS 2 node around `Driver`: LaserScan and Odometry in, AckermannDriveStamped out."""

from __future__ import annotations

import math
import signal
import time
from typing import Any

import numpy as np
import rclpy
from ackermann_msgs.msg import AckermannDriveStamped
from nav_msgs.msg import Odometry
from rcl_interfaces.msg import ParameterDescriptor
from rclpy.clock import Clock, ClockType
from rclpy.node import Node
from rclpy.qos import QoSProfile, ReliabilityPolicy
from rclpy.signals import SignalHandlerOptions
from sensor_msgs.msg import LaserScan

from .driver import Driver

_SECONDS_BETWEEN_CHECKS = 0.02
_PARAMETERS = {"max_speed": 2.0, "timeout": 0.2, "scan_rate": 40.0, "ignore_within": 0.0}
_ENDING_SIGNALS = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP")]


class DriverNode(Node):  # type: ignore[misc]
    """It answers each scan, and asks for a stop while the scans or the odometry are older than `timeout` seconds."""

    def __init__(self) -> None:
        super().__init__("driver")
        for name, default in _PARAMETERS.items():  # with a fixed type, ROS would refuse a max_speed of 3
            descriptor = ParameterDescriptor(dynamic_typing=True, read_only=name == "scan_rate")
            self.declare_parameter(name, default, descriptor)
        self._driver = Driver(scan_rate=self._number("scan_rate"))
        self._speed = self._steering_angle = 0.0
        self._scanned_at = self._measured_at = -math.inf
        self._commands = self.create_publisher(AckermannDriveStamped, "drive", 1)
        newest = QoSProfile(depth=1, reliability=ReliabilityPolicy.BEST_EFFORT)  # it hears reliable publishers too
        self.create_subscription(LaserScan, "scan", self._on_scan, newest)
        self.create_subscription(Odometry, "odom", self._on_odometry, newest)
        self.create_timer(_SECONDS_BETWEEN_CHECKS, self._stop_if_stale, clock=Clock(clock_type=ClockType.STEADY_TIME))

    def _number(self, name: str) -> float:
        """Anything but a positive number counts as 0, which for a limit or a timeout stops the car."""
        value = self.get_parameter(name).value
        return float(value) if isinstance(value, int | float) and value > 0 else 0.0

    def _on_odometry(self, odometry: Any) -> None:
        self._speed, self._measured_at = odometry.twist.twist.linear.x, time.monotonic()

    def _on_scan(self, scan: Any) -> None:
        self._scanned_at = time.monotonic()
        if self._stop_if_stale():
            return
        ranges = np.array(scan.ranges, np.float64)
        ranges[(ranges >= 0) & (ranges < self._number("ignore_within"))] = math.nan
        ranges[(ranges > 0) & (ranges < scan.range_min)] = -math.inf  # too close to measure, but still in the way
        ranges[ranges > (scan.range_max or math.inf)] = math.inf
        self._driver.max_speed = self._number("max_speed")
        self._publish(*self._driver.drive(ranges, scan.angle_min, scan.angle_increment, self._speed))
        if self._driver.is_blind:
            self._say_why_it_stands("The scan or the speed cannot be read")

    def _stop_if_stale(self) -> bool:
        oldest = min(self._scanned_at, self._measured_at)
        if time.monotonic() - oldest <= self._number("timeout"):
            return False
        source = "scan" if oldest == self._scanned_at else "odometry"
        self._say_why_it_stands(f"No fresh {source}")
        self.stop()
        return True

    def _say_why_it_stands(self, reason: str) -> None:
        self.get_logger().warning(f"{reason}, so the car stands still.", throttle_duration_sec=2.0)

    def stop(self) -> None:
        self._driver.reset()
        self._publish(self._steering_angle, 0.0)

    def _publish(self, steering_angle: float, speed: float) -> None:
        command, self._steering_angle = AckermannDriveStamped(), steering_angle
        command.header.stamp, command.header.frame_id = self.get_clock().now().to_msg(), "base_link"
        command.drive.steering_angle, command.drive.speed = steering_angle, speed
        self._commands.publish(command)


def main() -> None:
    # rclpy's own signal handlers would shut it down before the last command, a stop, is sent.
    rclpy.init(signal_handler_options=SignalHandlerOptions.NO)
    for number in _ENDING_SIGNALS:
        signal.signal(number, signal.default_int_handler)
    node = DriverNode()
    try:
        rclpy.spin(node)
    except KeyboardInterrupt:
        pass
    finally:
        for number in _ENDING_SIGNALS:  # a launch file passes Ctrl-C on, so it comes twice
            signal.signal(number, signal.SIG_IGN)
        node.stop()
        time.sleep(0.1)  # for the message to leave
        node.destroy_node()
        rclpy.shutdown()
