"""Writes the package."""

import json
import keyword
import re
import shutil
import sys
from importlib import resources
from pathlib import Path
from string import Template

from corral.core.errors import InputError
from corral.core.files import partial_name, writing
from corral.integrations.onnx_export import to_onnx
from corral.nn.policy import Policy
from corral.runs.storage.stored_config import with_tuples
from corral.sims.racer.lidar import beam_angles
from corral.sims.racer.settings import MAP_ARGUMENTS, TICKS_PER_SECOND, RacerSettings

_RACER = r"corral/Racer?(-v\d+)?|corral\.sims\.racer\.env:Racer(Vector)?Env"
_TEMPLATES = ("package.xml", "setup.py", "setup.cfg", "README.md", "launch/drive.launch.py")
_IMPORTED = {
    *("launch", "launch_ros", "numpy", "onnxruntime", "rclpy"),
    *("ackermann_msgs", "nav_msgs", "rcl_interfaces", "sensor_msgs"),
}


def export_ros(policy: Policy, out: Path) -> str:
    """Write the package into a new or empty folder, whole or not at all. Returns its name, which is the folder's."""
    out, settings = out.expanduser().resolve(), _racer_settings(policy)
    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        raise InputError(f"{out} exists. Name a new or an empty folder for the package.")
    name, sources = _package_name(out.name), resources.files("corral.integrations.ros.package")
    trained = {
        "beam_angles": beam_angles(settings).tolist(),
        "range_limits": [settings.min_range, settings.max_range],
        "speed_limits": [settings.min_speed, settings.max_speed],
        "step_seconds": settings.action_repeat / TICKS_PER_SECOND,
    }
    files = {f"{name}/policy.onnx": to_onnx(policy, {"racer": json.dumps(trained)})}
    files |= {f"{name}/__init__.py": b"", f"resource/{name}": b""}
    files |= {f"{name}/{module}": (sources / module).read_bytes() for module in ("driver.py", "node.py")}
    for path in _TEMPLATES:
        files[path] = Template((sources / f"{Path(path).name}.in").read_text("utf-8")).substitute(name=name).encode()

    staged = partial_name(out)
    try:
        with writing(out):
            for path, data in files.items():
                (staged / path).parent.mkdir(parents=True, exist_ok=True)
                (staged / path).write_bytes(data)
            out.mkdir(exist_ok=True)  # an empty one stays, since it may be someone's working folder
            for entry in staged.iterdir():
                entry.rename(out / entry.name)
    finally:
        shutil.rmtree(staged, ignore_errors=True)
    return name


def _racer_settings(policy: Policy) -> RacerSettings:
    arguments = with_tuples(policy.env.get("env_kwargs") or {})
    seen = {leaf.name for leaf in policy.preprocessor.used_leaves}
    advice = "Train one with: corral train corral/Racer-v0 --env-arg obs=lidar"
    if not re.fullmatch(_RACER, str(policy.env.get("env"))):
        raise InputError(f"--ros takes a policy that was trained on corral/Racer-v0, given by that name. {advice}")
    if not seen <= {"scan", "speed"}:
        raise InputError(f"This policy needs the centreline, which a real car does not have. {advice}")
    if policy.env.get("wrappers"):
        raise InputError("This policy was trained with wrappers, which the car would lack. Train one without them.")
    others = (*MAP_ARGUMENTS, "num_envs", "render_mode", "cars")
    own = {name: value for name, value in arguments.items() if name not in others}
    return RacerSettings.parse({"obs": "lidar"} | own)


def _package_name(folder: str) -> str:
    """ROS allows lower-case letters, digits and underscores, and it must hide no module that the node imports."""
    name = re.sub("[^a-z0-9]+", "_", folder.lower()).strip("_")
    is_taken = keyword.iskeyword(name) or name in _IMPORTED or name in sys.stdlib_module_names
    return name if re.match("[a-z].", name) and not is_taken else f"corral_{name or 'driver'}"
