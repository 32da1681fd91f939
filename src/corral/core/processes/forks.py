"""Starts many children that each call one function: as forks of one clean interpreter, where that is safe."""

import sys
from collections.abc import Iterator
from typing import Any

from corral.core.processes.children import ChildProcess, python_command, start_process


def start_functions(
    function: str,
    argument_lists: list[list[Any]],
    descriptor_lists: list[list[int]],
    preload: str | None,
    **options: Any,
) -> Iterator[ChildProcess]:
    """Start one child for each list of arguments.

    Args:
        function: As `package.module:name`.
        argument_lists: What each child calls it with, which travels as JSON.
        descriptor_lists: What each child inherits.
        preload: A module that the forks are to share. Without one, each child is a new interpreter.
        options: `grace_seconds` and `variables`, as for `start_process`.
    """
    if sys.platform == "linux" and preload:  # macOS's own libraries do not survive a fork
        from corral.core.processes.posix.launcher import start_forks

        yield from start_forks(function, argument_lists, descriptor_lists, preload=preload, **options)
        return
    for arguments, descriptors in zip(argument_lists, descriptor_lists, strict=True):
        yield start_process(python_command(function, *arguments), descriptors=descriptors, **options)
