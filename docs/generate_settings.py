"""Writes settings.md from the config's own fields: python docs/generate_settings.py"""

import json
from pathlib import Path

from corral.algorithms.off_policy import ActorCriticSettings, OffPolicySettings
from corral.algorithms.on_policy import OnPolicySettings
from corral.algorithms.registry import ALGORITHMS, algorithms_using
from corral.algorithms.settings import AlgorithmSettings
from corral.nn.settings import PolicySettings
from corral.runs.config import Config, EnvSettings, RunSettings
from corral.runs.ray_settings import RaySettings

GROUPS = {
    "The env": EnvSettings,
    "The run": RunSettings,
    "The policy": PolicySettings,
    "Every algorithm": AlgorithmSettings,
    "On-policy algorithms": OnPolicySettings,
    "Off-policy algorithms": OffPolicySettings,
    "Off-policy, with continuous actions": ActorCriticSettings,
    **{one.__name__: one.Settings for one in ALGORITHMS.values() if "Settings" in vars(one) and one.learns_from_envs},
    "Ray": RaySettings,
}
SHARED = AlgorithmSettings.model_fields.keys()
LEARNERS = sum(one.learns_from_envs for one in ALGORITHMS.values())
INTRODUCTION = """# Settings

Generated from the config by `docs/generate_settings.py`. These are the plain defaults; presets, the algorithm and the
kind of space [change some of them](training.md#settings-and-defaults).
"""


def page() -> str:
    lines = [INTRODUCTION]
    for title, group in GROUPS.items():
        lines += [f"## {title}", "", "| Setting | Default | Meaning |", "|---|---|---|"]
        for name in group.__annotations__:
            field = Config.model_fields[name]
            users = algorithms_using(name, field.default) if name in group.model_fields.keys() & SHARED else ALGORITHMS
            only = f" For {', '.join(users)}." if len(users) < LEARNERS else ""
            default = "" if field.default is None else f"`{json.dumps(field.default).strip(chr(34))}`"
            lines.append(f"| `{name}` | {default} | {field.description}{only} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    Path(__file__).with_name("settings.md").write_text(page(), encoding="utf-8")
