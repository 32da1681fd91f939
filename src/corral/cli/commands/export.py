from pathlib import Path
from typing import Annotated

import typer

from corral.cli.options import RunArgument, Trust
from corral.core.errors import InputError


def command(
    run: RunArgument,
    out: Annotated[
        Path | None,
        typer.Option(help="The ONNX file. By default in the run folder, or beside the policy file."),
    ] = None,
    trust: Trust = False,
) -> None:
    """Write a policy as ONNX, to run without PyTorch."""
    source = Path(run).expanduser()
    if out is None:
        out = source / "policy.onnx" if source.is_dir() else source.with_suffix(".onnx")
        if out.exists():
            raise InputError(f"{out} exists. To replace it, name it with --out.")

    from corral.bridges.onnx_export import export_onnx

    print(f"Wrote {export_onnx(source, out, trust)}. It acts as the policy does in onnxruntime.")
