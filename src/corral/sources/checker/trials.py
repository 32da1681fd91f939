"""The trials that a simulator goes through. Each is bounded in steps and in time."""

import re
import time
from collections.abc import Iterator

import numpy as np
from gymnasium import spaces
from gymnasium.wrappers import TimeLimit

from corral.core.spaces import Array
from corral.sources.checker.findings import Finding
from corral.sources.checker.subject import Subject
from corral.sources.checker.values import judge_endings, judge_frames
from corral.vector.block import wrapper_chain

LONGEST_EPISODE = 30_000  # where evaluation gives up
_ENOUGH_EPISODES, _ENOUGH_STEPS = 50, 2_000
_REPLAYED_STEPS, _FRAMES = 200, 5
_NO_DISPLAY = re.compile(r"OpenGL|GLFW|gladLoad|\bEGL\b|OSMesa|DISPLAY|video device", re.IGNORECASE)


def _steps(most: int, seconds: float) -> Iterator[int]:
    deadline = time.monotonic() + seconds
    for number in range(1, most + 1):
        yield number
        if time.monotonic() > deadline:
            return


def try_spaces(subject: Subject) -> None:
    for leaf in subject.action_layout.leaves:
        if isinstance(leaf.space, spaces.Box) and not leaf.space.is_bounded():
            subject.note(Finding("action-bounds", "The action space is unbounded.", is_fault=False))
    if subject.rule is None:
        problem = "This batched env does not say when it resets, so same-step resets are assumed."
        subject.note(Finding("reset-rule", problem, is_fault=False))


def try_episodes(subject: Subject, seconds: float) -> str:
    """Returns a line on how much was played."""
    subject.reset(seed=0)
    lengths, resetting = np.zeros(subject.count, int), np.zeros(subject.count, bool)
    endings: list[tuple[int, bool]] = []
    for steps in _steps(4 * LONGEST_EPISODE, seconds):
        step = subject.advance()
        ended = step.terminated | step.truncated
        if (resetting & (step.rewards != 0)).any():
            problem = "It declares next-step resets, but pays a reward in the step after an episode's end."
            subject.note(Finding("reset-rule", problem))
        shows_final = subject.info.keys() & {"final_obs", "final_observation"}
        if subject.rule in (None, "same_step") and step.truncated.any() and not shows_final:
            problem = "It hides the last observation at a time limit, so the one before is bootstrapped from."
            subject.note(Finding("final-observation", problem, is_fault=False))
        lengths += ~resetting
        endings += zip(lengths[ended].tolist(), step.terminated[ended].tolist(), strict=True)
        lengths[ended] = 0
        resetting = ended & (subject.rule == "next_step")
        if lengths.max() >= LONGEST_EPISODE or (len(endings) >= _ENOUGH_EPISODES and steps >= _ENOUGH_STEPS):
            break

    subject.note(*judge_endings(endings))
    has_limit = any(isinstance(layer, TimeLimit) for layer in wrapper_chain(subject.env))
    if not has_limit and (not endings or lengths.max() >= LONGEST_EPISODE):
        problem = f"An episode had not ended after {lengths.max():,} steps"
        if lengths.max() >= LONGEST_EPISODE:
            subject.note(Finding("never-ends", f"{problem}."))
        else:
            subject.note(Finding("never-ends", f"{problem}, when the check's time ran out.", is_fault=False))
    return f"{steps * subject.count:,} random steps and {len(endings):,} episodes"


def try_seeds(subject: Subject, seconds: float) -> None:
    if not getattr(subject.env, "metadata", {}).get("seedable", True):
        cure = "Seed it in its constructor, through env_kwargs."
        subject.note(Finding("seed", "Its API takes no seeds, so runs will not repeat.", False, cure))
        return

    def replay(seed: int, most: int, seconds: float) -> list[list[Array]]:
        start = subject.reset(seed)
        steps = (subject.advance() for _ in _steps(most, seconds))
        return [start, *([*step.observations, *step[1:]] for step in steps)]

    first = replay(1, _REPLAYED_STEPS, seconds / 2)
    for number, (before, now) in enumerate(zip(first, replay(1, len(first) - 1, seconds), strict=False)):
        if not all(np.allclose(*pair, atol=1e-6, equal_nan=True) for pair in zip(before, now, strict=True)):
            when = f"at step {number}" if number else "from the first observation"
            subject.note(Finding("seed", f"Two runs with the same seed and the same actions differ {when}."))
            return


def try_rendering(subject: Subject) -> None:
    subject.reset(seed=0)
    frames = []
    for _ in range(_FRAMES):
        subject.advance()
        env, subject.call = subject.env, "render()"
        frame = env.render_envs([0]) if hasattr(env, "render_envs") else env.render()
        if subject.batched and (isinstance(frame, list | tuple) or np.ndim(frame) == 4) and len(frame):
            frame = frame[0]
        frames.append(frame.copy() if isinstance(frame, np.ndarray) else frame)
    subject.note(*judge_frames(frames))


def rendering_failure(message: str) -> Finding:
    """A machine without a display or a drawing package is no fault of the simulator's."""
    if _NO_DISPLAY.search(message):
        cure = "This machine may lack a display. For MuJoCo, set MUJOCO_GL to egl or osmesa."
        return Finding("render", message.splitlines()[0], False, cure)
    if re.search("DependencyNotInstalled|ModuleNotFoundError", message):
        return Finding("render", message.splitlines()[0], False, "Install the package that it draws with.")
    return Finding("render", message)
