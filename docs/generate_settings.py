"""Writes settings.md from the config's own fields: python docs/generate_settings.py"""

import json
from pathlib import Path

from corral.algos.dqn import DQNSettings
from corral.algos.learner import LearnerSettings
from corral.algos.off_policy import OffPolicySettings
from corral.algos.ppo import PPOSettings
from corral.algos.sac import SACSettings
from corral.collect.remote.settings import RaySettings
from corral.policy.settings import PolicySettings
from corral.runs.config import EnvSettings, RunSettings

GROUPS = {
    "The env": EnvSettings,
    "The run": RunSettings,
    "The policy": PolicySettings,
    "Every algorithm": LearnerSettings,
    "PPO and A2C": PPOSettings,
    "DQN and SAC": OffPolicySettings,
    "DQN": DQNSettings,
    "SAC": SACSettings,
    "Ray": RaySettings,
}
INTRODUCTION = """# Settings

Generated from the config by `docs/generate_settings.py`. These are the plain defaults; presets, the algorithm and the
kind of space [change some of them](training.md#settings-and-defaults).
"""


def page() -> str:
    lines = [INTRODUCTION]
    for title, group in GROUPS.items():
        lines += [f"## {title}", "", "| Setting | Default | Meaning |", "|---|---|---|"]
        for name in group.__annotations__:
            field = group.model_fields[name]
            default = "" if field.default is None else f"`{json.dumps(field.default).strip(chr(34))}`"
            lines.append(f"| `{name}` | {default} | {field.description} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    Path(__file__).with_name("settings.md").write_text(page(), encoding="utf-8")
