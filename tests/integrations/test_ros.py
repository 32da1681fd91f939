"""The exported package. Its node runs on a stand-in for rclpy, with the message types that rosbags defines."""

import copy
import importlib
import math
import runpy
import subprocess
import sys
import time
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import corral
from corral.core.errors import InputError
from corral.integrations.ros.export import export_ros
from corral.sims.racer.env import RacerEnv

pytest.importorskip("onnxscript")
typesys = pytest.importorskip("rosbags.typesys")
HALF = 0.75 * math.pi


@pytest.fixture(scope="module")
def policy():
    settings = {"n_envs": 4, "n_steps": 8, "frame_stack": 2, "ortho_init": False, "verbose": False}
    with corral.Trainer("corral/Racer-v0", env_kwargs={"obs": "lidar", "map": 0}, **settings) as trainer:
        return trainer.learn(1).policy


@pytest.fixture(scope="module")
def package(policy, tmp_path_factory):
    folder = tmp_path_factory.mktemp("workspace") / "My Car"
    assert export_ros(policy, folder) == "my_car"
    return folder


@pytest.fixture(scope="module")
def new_driver(package):
    return runpy.run_path(str(package / "my_car/driver.py"))["Driver"]


def scan(beams=108, field_of_view=2 * HALF, seed=0):
    ranges = RacerEnv(obs="lidar", beams=beams, field_of_view=field_of_view).reset(seed=seed)[0]["scan"]
    return ranges, -field_of_view / 2, field_of_view / (beams - 1)


def test_it_drives_as_the_policy_does_with_its_memory_at_the_trained_rate(policy, new_driver):
    driver, states = new_driver(), [None, None]  # 40 Hz against 20 Hz
    for step in range(6):
        ranges, *angles = scan(seed=step)
        expected, states[step % 2] = policy.predict({"scan": ranges, "speed": [0.5 * step]}, states[step % 2])
        np.testing.assert_allclose(driver.drive(ranges, *angles, 0.5 * step), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("beams", "field_of_view"), [(1080, 4.7), (1081, 2 * HALF), (721, 2 * math.pi), (360, math.pi)]
)
def test_any_lidar_gives_the_policys_beams_in_spite_of_dropped_ones(new_driver, beams, field_of_view):
    ranges, first, increment = scan(beams, field_of_view)
    ranges[::50], ranges[17::50], ranges[31::50] = np.nan, np.inf, 0
    is_seen = np.abs(np.linspace(-HALF, HALF, 108)) < field_of_view / 2
    found = new_driver().resample(ranges, first, increment)
    assert np.quantile(np.abs(found - scan()[0])[is_seen], 0.9) < 0.1
    np.testing.assert_allclose(
        new_driver().resample(ranges, first + 2 * math.pi, increment)[is_seen], found[is_seen], atol=0.1
    )
    backwards = new_driver().resample(ranges[::-1], -first, -increment)
    assert np.quantile(np.abs(backwards - found), 0.9) < 0.05


@given(st.lists(st.floats(width=32), max_size=40), st.floats(width=32), st.floats(width=32), st.floats())
def test_any_input_gives_a_command_within_the_limits(new_driver, ranges, first, increment, speed):
    steering_angle, wanted = new_driver(max_speed=1.5).drive(ranges, first, increment, speed)
    assert (type(steering_angle), type(wanted)) == (float, float)
    assert abs(steering_angle) <= 0.42
    assert 0 <= wanted <= 1.5


def test_it_stops_without_a_usable_scan_or_speed(new_driver):
    driver, (ranges, *angles) = new_driver(), scan()
    steering_angle, speed = driver.drive(ranges, *angles, 1.0)
    assert speed > 0
    blind_ahead = np.where(np.abs(np.linspace(-HALF, HALF, 108)) < 0.2, np.nan, ranges)
    for bad_ranges, bad_speed in (
        (ranges * np.nan, 1.0),
        (ranges * 0, 1.0),
        (ranges * np.inf, 1.0),
        (blind_ahead, 1.0),
        (ranges, math.nan),
    ):
        assert driver.drive(bad_ranges, *angles, bad_speed) == (steering_angle, 0.0)


def test_the_package_is_valid_and_installs_with_its_model(package, tmp_path):
    parsed = pytest.importorskip("catkin_pkg.package").parse_package(str(package))
    parsed.validate()
    assert (parsed.name, parsed.get_build_type()) == ("my_car", "ament_python")
    compile((package / "launch/drive.launch.py").read_text(), "launch", "exec")
    subprocess.run([sys.executable, "setup.py", "-q", "build_py", "-d", tmp_path], cwd=package, check=True)
    program = "import sys, my_car.driver as d; d.Driver(); assert not {'torch', 'corral'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)


def test_what_cannot_drive_a_car_is_refused(policy, package, tmp_path):
    with pytest.raises(InputError, match="Name a new or an empty folder"):
        export_ros(policy, package)
    wrapped = copy.deepcopy(policy)
    wrapped.env["wrappers"] = ["gymnasium.wrappers.RescaleAction"]
    with pytest.raises(InputError, match="trained with wrappers"):
        export_ros(wrapped, tmp_path / "car")
    for env, message in ("corral/Racer-v0", "needs the centreline"), ("Pendulum-v1", "trained on corral/Racer-v0"):
        with corral.Trainer(env, n_envs=1, verbose=False) as trainer, pytest.raises(InputError, match=message):
            export_ros(trainer.policy, tmp_path / "car")
    assert not list(tmp_path.iterdir())


class Messages:
    """ROS 2 Jazzy's types. Each message goes through the wire format, which fails on a wrong field or type."""

    DRIVE = "steering_angle steering_angle_velocity speed acceleration jerk"

    def __init__(self):
        self.store = typesys.get_typestore(typesys.Stores.ROS2_JAZZY)
        fields = "\n".join(f"float32 {name}" for name in self.DRIVE.split())
        for suffix, text in ("", fields), ("Stamped", "std_msgs/Header header\nAckermannDrive drive"):
            self.store.register(typesys.get_types_from_msg(text, f"ackermann_msgs/msg/AckermannDrive{suffix}"))

    def blank(self, name):
        return self.store.types[name](**{field: self._zero(*kind) for field, kind in self.store.fielddefs[name][1]})

    def _zero(self, node, detail):
        if node.name == "NAME":
            return self.blank(detail)
        if node.name == "BASE":
            return "" if detail[0] == "string" else 0
        return np.zeros(detail[1], detail[0][1][0])

    def sent(self, message):
        name = message.__msgtype__
        received = self.store.deserialize_cdr(self.store.serialize_cdr(message, name), name)
        assert vars(received).keys() == vars(message).keys()
        return received


@pytest.fixture
def node(package, monkeypatch):
    messages, clock = Messages(), SimpleNamespace(now=100.0)

    class Node:
        def __init__(self, name):
            self.parameters, self.callbacks, self.published, self.get_logger = {}, {}, [], Mock()

        def declare_parameter(self, name, value, descriptor):
            return self.parameters.setdefault(name, SimpleNamespace(value=value))

        def get_parameter(self, name):
            return self.parameters[name]

        def create_publisher(self, kind, topic, qos):
            return SimpleNamespace(publish=lambda message: self.published.append(messages.sent(message).drive))

        def create_subscription(self, kind, topic, callback, qos):
            self.callbacks[topic] = lambda message: callback(messages.sent(message))

        def create_timer(self, period, callback, clock):
            self.callbacks["timer"] = callback

        def get_clock(self):
            return Mock(now=lambda: Mock(to_msg=lambda: messages.blank("builtin_interfaces/msg/Time")))

    for name in (
        "rcl_interfaces.msg",
        "rclpy",
        "rclpy.clock",
        "rclpy.qos",
        "rclpy.signals",
        "nav_msgs.msg",
        "sensor_msgs.msg",
    ):
        monkeypatch.setitem(sys.modules, name, Mock())
    monkeypatch.setitem(sys.modules, "rclpy.node", Mock(Node=Node))
    stamped = Mock(AckermannDriveStamped=lambda: messages.blank("ackermann_msgs/msg/AckermannDriveStamped"))
    monkeypatch.setitem(sys.modules, "ackermann_msgs.msg", stamped)
    monkeypatch.syspath_prepend(package)
    module = importlib.import_module("my_car.node")
    monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.now, sleep=time.sleep))
    node = module.DriverNode()
    node.clock, node.laser = clock, messages.blank("sensor_msgs/msg/LaserScan")
    node.laser.ranges, node.laser.angle_min, node.laser.angle_increment = scan(1080)
    node.laser.range_min, node.laser.range_max = 0.1, 30.0
    node.odometry = messages.blank("nav_msgs/msg/Odometry")
    node.odometry.twist.twist.linear.x = 1.5
    yield node
    for name in ("my_car", "my_car.node", "my_car.driver"):
        del sys.modules[name]


def test_the_node_drives_within_its_limit_and_stops_when_a_sensor_goes_stale(node, new_driver):
    def speed_after(*topics, seconds=0.025):
        node.clock.now += seconds
        for topic in topics:
            node.callbacks[topic](*{"scan": [node.laser], "odom": [node.odometry], "timer": []}[topic])
        return node.published[-1].speed

    assert speed_after("scan") == 0  # no odometry yet
    assert speed_after("odom", "scan", "timer") == 2
    assert node.published[-1].steering_angle == pytest.approx(new_driver().drive(*scan(1080), 1.5)[0], abs=1e-4)
    node.parameters["max_speed"].value = 1
    assert speed_after("odom", "scan") == 1
    assert speed_after("odom", "timer", seconds=0.3) == 0
    assert speed_after("odom", "scan") == 1
    assert speed_after("scan", seconds=0.3) == 0


def test_the_node_takes_a_reading_below_the_lidars_range_for_an_obstacle(node):
    node._driver.drive = Mock(return_value=(0.0, 0.0))
    node.parameters["ignore_within"].value = 0.03
    node.laser.ranges[:3] = 0.02, 0.05, 31
    node.callbacks["odom"](node.odometry)
    node.callbacks["scan"](node.laser)
    np.testing.assert_equal(node._driver.drive.call_args[0][0][:3], [np.nan, -np.inf, np.inf])
