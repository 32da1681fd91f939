"""The trials that a simulator goes through. Each is bounded in steps and in time."""

import re
import time
from collections.abc import Iterator

import numpy as np
from gymnasium import spaces
from gymnasium.wrappers import TimeLimit

from corral.envs.adapters.tensors import tensor_device
from corral.envs.checker.findings import CheckFinding
from corral.envs.checker.ranges import Series
from corral.envs.checker.resets import RuleWatcher
from corral.envs.checker.subject import Subject
from corral.envs.checker.values import judge_endings, judge_frames, judge_metrics, name_of_leaf
from corral.envs.engine.infos import row_of
from corral.envs.engine.wrapper_chains import owner_of, wrapper_chain

LONGEST_EPISODE = 30_000  # where evaluation gives up
_ENOUGH_EPISODES, _ENOUGH_STEPS = 50, 2_000
_FRAMES = 5
_NO_DISPLAY = re.compile(r"OpenGL|GLFW|gladLoad|\bEGL\b|OSMesa|DISPLAY|video device", re.IGNORECASE)


def bounded_steps(most: int, seconds: float) -> Iterator[int]:
    deadline = time.monotonic() + seconds
    for number in range(1, most + 1):
        yield number
        if time.monotonic() > deadline:
            return


def try_spaces(subject: Subject) -> None:
    if tensor_device(subject.env):  # by their convention, such simulators scale and clip actions themselves
        return
    for leaf in subject.action_layout.leaves:
        if isinstance(leaf.space, spaces.Box) and not leaf.space.is_bounded():
            subject.note(CheckFinding("action-bounds", "The action space is unbounded.", is_fault=False))


def try_episodes(subject: Subject, seconds: float) -> str:
    """Returns a line on how much was played."""
    starts = subject.reset(seed=0)
    leaves = subject.layout.leaves
    series = [*(Series(name_of_leaf(leaf), leaf.shape) for leaf in leaves), Series("The reward", ())]
    rule = RuleWatcher(subject, starts) if subject.rule != "disabled" else None
    lengths = np.zeros(subject.count, int)
    endings: list[tuple[int, bool]] = []
    for steps in bounded_steps(4 * LONGEST_EPISODE, seconds):
        step = subject.step()
        counted = ~rule.after_step(step) if rule else np.ones(subject.count, bool)
        for one, values in zip(series, (*step.observations, step.rewards), strict=True):
            one.add(values)
        ended = (step.terminated | step.truncated) & counted
        for row in np.flatnonzero(ended).tolist():
            info = row_of(step.info, row, subject.count) if subject.batched else step.info
            subject.note(*judge_metrics(info | (info.get("final_info") or {})))
        subject.reset_ended(step)
        if subject.observations is not step.observations:
            for one, values in zip(series, subject.observations, strict=False):
                one.add(values, is_typical=False)
        lengths += counted
        endings += zip(lengths[ended].tolist(), step.terminated[ended].tolist(), strict=True)
        lengths[ended] = 0
        if lengths.max() >= LONGEST_EPISODE or (len(endings) >= _ENOUGH_EPISODES and steps >= _ENOUGH_STEPS):
            break

    subject.note(*judge_endings(endings), *(rule.judge() if rule else ()))
    for one in series:
        subject.note(*one.judge())
    has_limit = any(isinstance(layer, TimeLimit) for layer in wrapper_chain(subject.env))
    if not has_limit and (not endings or lengths.max() >= LONGEST_EPISODE):
        problem = f"An episode had not ended after {lengths.max():,} steps"
        if lengths.max() >= LONGEST_EPISODE:
            subject.note(CheckFinding("never-ends", f"{problem}."))
        else:
            subject.note(CheckFinding("never-ends", f"{problem}, when the check's time ran out.", is_fault=False))
    return f"{steps * subject.count:,} random steps and {len(endings):,} episodes"


def try_rendering(subject: Subject) -> None:
    subject.reset(seed=0)
    frames = []
    for _ in range(_FRAMES):
        subject.advance()
        env, subject.call = subject.env, "render()"
        frame = (
            owner.render_envs([0]) if hasattr(owner := owner_of(env, "render_envs"), "render_envs") else env.render()
        )
        if subject.batched and (isinstance(frame, list | tuple) or np.ndim(frame) == 4) and len(frame):
            frame = frame[0]
        frames.append(frame.copy() if isinstance(frame, np.ndarray) else frame)
    subject.note(*judge_frames(frames))


def rendering_failure(message: str) -> CheckFinding:
    """A machine without a display or a drawing package is no fault of the simulator's."""
    if _NO_DISPLAY.search(message):
        cure = "This machine may lack a display. For MuJoCo, set MUJOCO_GL to egl or osmesa."
        return CheckFinding("render", message.splitlines()[0], False, cure)
    if re.search("DependencyNotInstalled|ModuleNotFoundError", message):
        return CheckFinding("render", message.splitlines()[0], False, "Install the package that it draws with.")
    return CheckFinding("render", message)
