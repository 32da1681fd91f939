from pathlib import Path
from typing import Annotated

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
    algo: OwnAlgo = None,
    trust: Trust = False,
) -> None:
    """Write a policy as ONNX, to run without PyTorch, or a racer's as a ROS 2 package."""
    source = Path(run).expanduser()
    if ros:
        if out:
            raise InputError("Give --out or --ros, not both. The package holds the ONNX file.")
        _export_package(source, ros, algo, trust)
        return
    out = out or unless_taken(source / "policy.onnx" if source.is_dir() else source.with_suffix(".onnx"))

    from corral.integrations.onnx_export import export_onnx
    from corral.runs.storage.loading import load

    if source.resolve() == out.expanduser().resolve():
        raise InputError(f"{out} is the policy itself. Choose another name for the ONNX file.")
    print(f"Wrote {export_onnx(load(source, trust, algo=algo), out)}. It acts as the policy does in onnxruntime.")


def _export_package(source: Path, folder: Path, algo: str | None, trust: bool) -> None:
    from corral.integrations.ros.export import export_ros
    from corral.runs.storage.loading import load

    name = export_ros(load(source, trust, algo=algo), folder)
    print(f"Wrote the package {name} to {folder}. Build it with colcon, then: ros2 launch {name} drive.launch.py")
