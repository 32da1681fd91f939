import textwrap
from typing import Annotated

import typer

from corral.cli.options import EnvArgs, EnvArgument, Settings, check_names, parse_pairs
from corral.core.credentials import scrubbed

_SETTINGS = ("n_envs", "step_timeout", "wrappers", "source_autoreset", "vector_entry_point")


def command(
    env: EnvArgument,
    env_args: EnvArgs = None,
    settings: Settings = None,
    seconds: Annotated[
        float, typer.Option(min=0.1, max=3600, metavar="N", help="The longest time to play for.")
    ] = 10.0,
    allow: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A fault that is meant, such as time-limit.")
    ] = None,
) -> None:
    """Say what is wrong with a simulator, and how to fix it.

    A fault makes the exit status 1.
    """
    from corral.envs.checker.check import check
    from corral.envs.checker.findings import CURES

    options, allowed = parse_pairs(settings, "--set"), allow or []
    check_names(options, _SETTINGS, "check")
    check_names(allowed, CURES, "check", "finding")

    verdict = check(env, seconds=seconds, env_kwargs=parse_pairs(env_args, "--env-arg"), **options)
    findings = [finding for finding in verdict.findings if finding.name not in allowed]
    for finding in findings:
        print(f"{'FAULT' if finding.is_fault else 'warning'} [{finding.name}]")
        print(textwrap.indent(scrubbed(f"{finding.problem}\n{finding.cure}\n"), "  "))
    faults = sum(finding.is_fault for finding in findings)
    counts = f"{_count(faults, 'fault')} and {_count(len(findings) - faults, 'warning')}"
    print(f"{scrubbed(env)}: {counts}" + (f" in {verdict.played}." if verdict.played else "."))
    if faults:
        raise typer.Exit(1)


def _count(number: int, noun: str) -> str:
    return f"{number or 'no'} {noun}{'' if number == 1 else 's'}"
