from pathlib import Path
from typing import Annotated

import typer

from corral.cli.options import RunArgument, Trust, unless_taken


def command(
    run: RunArgument,
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="The ONNX file. By default in the run folder, or beside the policy file."),
    ] = None,
    trust: Trust = False,
) -> None:
    """Write a policy as ONNX, to run without PyTorch."""
    source = Path(run).expanduser()
    out = out or unless_taken(source / "policy.onnx" if source.is_dir() else source.with_suffix(".onnx"))

    from corral.integrations.onnx_export import export_onnx

    print(f"Wrote {export_onnx(source, out, trust)}. It acts as the policy does in onnxruntime.")
