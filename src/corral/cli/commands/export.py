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
    algo: OwnAlgo = None,
    trust: Trust = False,
) -> None:
    """Write a policy as ONNX, to run without PyTorch."""
    source = Path(run).expanduser()
    out = out or unless_taken(source / "policy.onnx" if source.is_dir() else source.with_suffix(".onnx"))

    from corral.integrations.onnx_export import export_onnx
    from corral.runs.storage.loading import load

    if source.resolve() == out.expanduser().resolve():
        raise InputError(f"{out} is the policy itself. Choose another name for the ONNX file.")
    print(f"Wrote {export_onnx(load(source, trust, algo=algo), out)}. It acts as the policy does in onnxruntime.")
