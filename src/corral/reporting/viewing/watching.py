"""Evaluation in a live window."""

import time
from typing import Any

from corral.core.notices import notice
from corral.nn.policy import Policy
from corral.reporting.viewing.pictures import RENDER_MODE, drawing, frame_rate, render
from corral.reporting.viewing.window import Window
from corral.runs.evaluation import Evaluation, changes_since_training, check_evaluation, host_of, play_episodes
from corral.runs.opening import open_envs_for
from corral.runs.players import player_for

_MOST_DRAWS_PER_SECOND = 60


def watch_episodes(
    policy: Policy,
    env: Any = None,
    episodes: int = 10,
    seed: int = 1,
    deterministic: bool = True,
    env_kwargs: dict[str, Any] | None = None,
    against: Any = None,
) -> Evaluation:
    """`evaluate`, an episode at a time, at the env's frame rate. Closing the window skips to the score."""
    check_evaluation(episodes, seed)
    with (
        Window("corral video writes a file instead.") as window,
        drawing(),
        open_envs_for(
            host := host_of(policy, against), env, 1, seed=seed, env_kwargs=env_kwargs, render_mode=RENDER_MODE
        ) as envs,
    ):
        if changes := changes_since_training(host, envs, env):
            notice(changes)
        period, due, drawn = 1 / frame_rate(envs), 0.0, 0.0

        def show() -> None:
            nonlocal due, drawn
            if not window.is_open:
                return
            if due - drawn >= 1 / _MOST_DRAWS_PER_SECOND - 1e-3 or not drawn:
                window.draw(render(envs, [0])[0], envs.name)
                drawn = due
                if not window.is_open:
                    notice("The window is closed. The remaining episodes are scored at full speed.")
            now = time.monotonic()
            due = max(due + period, now)  # after a slow frame, do not rush to catch up
            time.sleep(due - now)

        return play_episodes(
            player_for(policy, envs, deterministic, seed, against=against), episodes, seed, after_step=show
        )
