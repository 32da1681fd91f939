from pathlib import Path
from typing import Annotated, Any

import typer

from corral.cli.options import OwnAlgo, RunArgument, Trust, unless_taken
from corral.core.errors import InputError


def command(
    run: RunArgument,
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="The ONNX file. By default in the run folder, or beside the policy file."),
    ] = None,
    ros: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Write a ROS 2 package that drives the car, for obs=lidar.")
    ] = None,
    agent: Annotated[str | None, typer.Option(metavar="NAME", help="Whose policy, where agents have several.")] = None,
    algo: OwnAlgo = None,
    trust: Trust = False,
) -> None:
    """Write a policy as ONNX, or a racer's as a ROS 2 package."""
    source = Path(run).expanduser()
    if ros:
        if out:
            raise InputError("Give --out or --ros, not both. The package holds the ONNX file.")
        _export_package(_policy(source, agent, algo, trust), ros)
        return
    out = out or unless_taken(source / "policy.onnx" if source.is_dir() else source.with_suffix(".onnx"))

    from corral.integrations.onnx_export import export_onnx

    if source.resolve() == out.expanduser().resolve():
        raise InputError(f"{out} is the policy itself. Choose another name for the ONNX file.")
    print(f"Wrote {export_onnx(_policy(source, agent, algo, trust), out)}. It acts as the policy does in onnxruntime.")


def _policy(source: Path, agent: str | None, algo: str | None, trust: bool) -> Any:
    from corral.runs.storage.loading import load

    policy = load(source, trust, algo=algo, agent=agent)
    if agent is None and policy.lineup and len(policy.lineup.policies) > 1:
        raise InputError(
            f"{source} has several policies. Choose one with --agent: {', '.join(policy.lineup.policies)}."
        )
    return policy


def _export_package(policy: Any, folder: Path) -> None:
    from corral.integrations.ros.export import export_ros

    name = export_ros(policy, folder)
    print(f"Wrote the package {name} to {folder}. Build it with colcon, then: ros2 launch {name} drive.launch.py")
