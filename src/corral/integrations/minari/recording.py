"""`corral.record`: plays episodes as `corral.evaluate` does, and keeps every step."""

from pathlib import Path
from typing import Any

import numpy as np

from corral.core.errors import InputError
from corral.core.spaces import Array
from corral.data.demonstrations import Demonstration
from corral.envs.engine.block import Info
from corral.envs.engine.buffers import Episode
from corral.envs.engine.envs import Envs
from corral.envs.multi_agent.views import roster_of
from corral.envs.normalizers import has_normalizer, without_normalizers
from corral.envs.wrapper_effects import OBSERVATIONS, REWARDS
from corral.integrations.minari.writing import DatasetWriter
from corral.runs.evaluation import MAX_EPISODE_STEPS, Evaluation, evaluate_and_record


def record(
    controller: Any,
    env: Any,
    out: str | Path,
    episodes: int = 20,
    seed: int = 2,  # other episodes than those that `evaluate` plays by default
    deterministic: bool = True,
    *,
    max_episode_steps: int = MAX_EPISODE_STEPS,
    **make_options: Any,
) -> Evaluation:
    """Store a controller's episodes as a Minari dataset, and return their scores.

    Args:
        controller: Anything that `corral.evaluate` takes: a function, an object with `predict`, or a policy.
        env: The simulator. For a trained policy, None stands for the one that it records.
        out: A new or an empty folder. After a failure or Ctrl-C, it holds the episodes that had ended.
        episodes: How many to play.
        seed: Fixes the episodes, and the actions if they are sampled.
        deterministic: Take a policy's most likely actions, and not sampled ones.
        max_episode_steps: The length at which an episode is cut short. It is stored as truncated.
        make_options: Options of `corral.make`, such as `env_kwargs`.
    """
    recorder = _Recorder(DatasetWriter(out))
    return evaluate_and_record(
        controller, env, episodes, seed, deterministic, max_episode_steps, make_options, recorder
    )


class _Recorder:
    """A `StepListener`. Each episode is written when it ends."""

    wants_numbers = False

    def __init__(self, writer: DatasetWriter) -> None:
        self._writer = writer

    def begin(self, envs: Envs) -> None:
        if roster_of(envs):
            raise InputError(f"{envs.name} has several agents, and a Minari dataset holds the episodes of one.")
        self._envs, made_with = envs, envs.arguments or {}
        for part in (OBSERVATIONS, REWARDS):
            if has_normalizer(envs, part):
                raise InputError(
                    f"{envs.name} has a wrapper that normalises {part}. Training leaves that out, so the recording "
                    "would not match what a policy sees. Record without it."
                )
        is_plain = all(one is without_normalizers for one in made_with.get("wrappers") or ())
        env, arguments = made_with.get("env") if is_plain else None, dict(made_with.get("env_kwargs") or {})
        self._writer.describe_env(envs.single_observation_space, envs.single_action_space, env, arguments)

    def begin_round(self, wanted: int) -> None:
        self._steps: dict[int, list[tuple[list[Array], list[Array], float]]] = {env: [] for env in range(wanted)}
        self._seen = [leaf.copy() for leaf in self._envs.buffers.observations]

    def add_step(self, numbers: Info) -> None:
        buffers = self._envs.buffers
        for env, steps in self._steps.items():
            if buffers.valid[env]:
                actions = [leaf[env].copy() for leaf in buffers.actions]
                steps.append(([leaf[env].copy() for leaf in self._seen], actions, buffers.rewards[env]))
            else:  # the simulator has been restarted
                steps.clear()
        self._seen = [leaf.copy() for leaf in buffers.observations]

    def note_end(self, env: int) -> None:
        buffers, steps = self._envs.buffers, self._steps[env]
        # Where the simulator hides the last observation, or has blown up, the one before it stands in.
        last = [leaf[env] for leaf in buffers.final_observations]
        is_usable = buffers.has_final[env] and all(np.isfinite(leaf).all() for leaf in last)
        self._write(env, last if is_usable else steps[-1][0], bool(buffers.terminated[env]))

    def end_round(self, episodes: list[Episode]) -> None:
        for env in [env for env, steps in self._steps.items() if steps]:
            self._write(env, [leaf[env] for leaf in self._seen], terminated=False)

    def _write(self, env: int, last: list[Array], terminated: bool) -> None:
        seen, actions, rewards = zip(*self._steps.pop(env), strict=True)
        layouts = self._envs.observation_layout, self._envs.action_layout
        self._writer.add(Demonstration.from_steps(layouts, [*seen, last], actions, rewards, terminated))
