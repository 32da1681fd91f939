"""Rollouts that stay on the device of a tensor simulator.

No step copies anything to the host or waits for the device. Observations, actions and memory never leave it. After the
last step, a few numbers for each step and env cross in one piece, for the logs, the reward's scale and the advantages.
"""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from corral.core.errors import SimulatorError, TrainingError
from corral.core.spaces import Array
from corral.data.actors import GraphActor
from corral.data.collector import RolloutAbandonedError
from corral.data.local import LocalCollector
from corral.data.own_pace import Hook
from corral.data.recorder import NAN_ACTION
from corral.data.rollout import Rollout
from corral.envs.engine.tensor_steps import TensorSteps
from corral.envs.engine.values import as_array
from corral.nn.policy import Policy

_AGE, _LOG_PROB, _VALUE, _FINAL_VALUE, _REWARD, _TERMINATED, _TRUNCATED = range(7)


class DeviceRollout(Rollout):
    """Its `frames`, `actions` and `states` are tensors on the policy's device. Every step is valid."""

    frames: list[Any]
    actions: Any
    states: Any

    def __init__(self, policy: Policy, steps: int, envs: int, sequence_length: int = 1) -> None:
        super().__init__(policy, steps, envs, sequence_length)
        arrays = self.actions, self.states, *self.frames
        self.actions, self.states, *self.frames = (
            torch.zeros_like(torch.from_numpy(array), device=policy.device) for array in arrays
        )
        self.valid[:] = True


class _Position(NamedTuple):
    """Where the latest rollout ended."""

    ages: Tensor
    stacks: list[Tensor]
    state: Tensor
    observations: dict[str, Tensor]  # the simulator's own, by leaf


class DeviceCollector(LocalCollector):
    """Fills a `DeviceRollout` on the device, and any other rollout as its base does."""

    _position: _Position | None = None  # while it is set, the host's copy of all that is out of date

    def fill(self, rollout: Rollout, after_steps: Hook = None, noise: Array | None = None) -> None:
        if not isinstance(rollout, DeviceRollout):
            self.catch_up()
            return super().fill(rollout, after_steps, noise)
        engine, device = self.envs.engine, self.policy.device
        start, self._position, engine.before_next_call = self._position or self._position_from_host(), None, None
        noises = np.stack(list(self.network.noise(self.generator, rollout.envs, rollout.steps)))
        simulator, rollout.first_step = TensorSteps(engine), self.env_steps
        numbers, end = self.take_steps(rollout, simulator, start, torch.from_numpy(noises).to(device))
        _store_numbers(rollout, numbers.cpu().numpy())
        self._check(rollout)
        simulator.account(rollout.rewards, rollout.terminated, rollout.truncated)
        self.env_steps, self.was_reset = self.env_steps + rollout.steps, False
        self._position, engine.before_next_call = end, self.catch_up
        return None

    @torch.no_grad()
    def take_steps(
        self, rollout: DeviceRollout, simulator: TensorSteps, start: _Position, noises: Tensor
    ) -> tuple[Tensor, _Position]:
        """Fill the rollout's tensors. Returns its other numbers as (kinds, steps + 1, envs), and where it ended."""
        policy, stack, width = self.policy, rollout.stack, self.policy.coding.width
        explore, no_noise = self._explorer(rollout), torch.zeros_like(noises[0])
        numbers = torch.zeros(7, rollout.steps + 1, rollout.envs, dtype=torch.float64, device=policy.device)
        ages, stacks, state, observations = start

        def write(slot: int, leaves: dict[str, Tensor]) -> None:
            for frames, frame in zip(rollout.frames, policy.preprocessor.to_frames(leaves), strict=True):
                frames[slot] = frame

        for frames, latest in zip(rollout.frames, stacks, strict=True):
            frames[:stack] = latest
        for step, noise in enumerate(noises):
            if step % rollout.sequence_length == 0:
                rollout.states[step // rollout.sequence_length] = state
            outputs, row = explore(step, ages, state, noise), numbers[:, step]
            rollout.actions[step], state = outputs[:, :width], outputs[:, width + 2 :]
            row[_AGE], row[_LOG_PROB], row[_VALUE] = ages, outputs[:, width], outputs[:, width + 1]
            # A NaN is reported after the rollout. Until then it must not reach the simulator.
            actions = policy.coding(rollout.actions[step].nan_to_num(0, 0, 0))
            started = time.perf_counter()
            if time.monotonic() > self.deadline:
                raise RolloutAbandonedError
            observations, outcome, finals, has_final = simulator.step(actions)
            self.env_seconds += time.perf_counter() - started
            rewards, terminated, truncated = (torch.as_tensor(column, device=policy.device) for column in outcome)
            row[_REWARD], row[_TERMINATED], row[_TRUNCATED] = rewards, terminated, truncated
            row[_FINAL_VALUE] = row[_VALUE]  # all that is known where the simulator hides the end
            if finals is not None:  # finding out whether any episode was truncated would make the host wait
                write(step + stack, finals)
                values = explore(step + 1, ages + 1, state, no_noise)[:, width + 1]
                rows = truncated if has_final is None else torch.as_tensor(has_final, device=policy.device)
                row[_FINAL_VALUE] = torch.where(rows, values, row[_VALUE])
            write(step + stack, observations)
            ages = (ages + 1) * ~(terminated | truncated)
        numbers[_AGE, -1], numbers[_VALUE, -1] = ages, explore(rollout.steps, ages, state, no_noise)[:, width + 1]
        return numbers, _Position(ages, [frames[-stack:].clone() for frames in rollout.frames], state, observations)

    def _explorer(self, rollout: DeviceRollout) -> Callable[[int, Tensor, Tensor, Tensor], Tensor]:
        """A function from a step, ages, the state and noise to the network's outputs, side by side."""
        actor = self.actor if isinstance(self.actor, GraphActor) else GraphActor(self.policy, rollout.envs, False)
        no_masks = torch.zeros(rollout.envs, 0, dtype=torch.bool, device=self.policy.device)

        @torch.inference_mode()
        def explore(step: int, ages: Tensor, state: Tensor, noise: Tensor) -> Tensor:
            stacks = (frames[step : step + rollout.stack] for frames in rollout.frames)
            return actor.graph(ages, no_masks, state, noise, *stacks)

        return explore

    def _position_from_host(self) -> _Position:
        ages, _, *stacks, state = (torch.tensor(x, device=self.policy.device) for x in (*self.tail, self.actor.state))
        return _Position(ages[0], stacks, state, {})

    def catch_up(self) -> None:
        """Bring the latest step to the host, for a checkpoint or for whatever steps the envs next."""
        if (position := self._position) is None:
            return
        self._position = self.envs.engine.before_next_call = None
        self.tail = [as_array(position.ages)[None], self.tail[1], *map(as_array, position.stacks)]
        self.actor.state = as_array(position.state).copy()
        for buffer, values in zip(self.envs.buffers.observations, position.observations.values(), strict=True):
            torch.from_numpy(buffer).copy_(values)

    def _check(self, rollout: DeviceRollout) -> None:
        """Name the first value that is not finite. Those after it may only be its effects."""
        preprocessor, faults = self.policy.preprocessor, []
        names = [None, *(image.leaf.name for image in preprocessor.images)]
        for name, frames in zip(names, rollout.frames, strict=True):
            if frames.is_floating_point() and not (finite := frames[rollout.stack :].flatten(2).isfinite()).all():
                step, env, entry = np.unravel_index(int(finite.flatten().byte().argmin()), finite.shape)
                value = frames[rollout.stack + step, env].flatten()[entry].item()
                if name is None:
                    vector = next(vector for vector in preprocessor.vectors if entry < vector.columns.stop)
                    name, entry = vector.leaf.name, entry - vector.start
                where = f"observation key {name!r}" if name else "its observation"
                faults.append((step, env, f"{value} (entry {entry}) in {where}"))
        for step, env in np.argwhere(~np.isfinite(rollout.rewards))[:1]:
            faults.append((step, env, f"the reward {rollout.rewards[step, env]}"))
        unusable = rollout.truncated & ~rollout.terminated & np.isfinite(rollout.values[:-1])
        for step, env in np.argwhere(unusable & ~np.isfinite(rollout.final_values))[:1]:
            faults.append((step, env, "a final observation that is not finite"))
        for step, env, problem in sorted(faults)[:1]:
            raise SimulatorError(f"Env {env} returned {problem} at step {rollout.first_step + step + 1}.")
        if not np.isfinite(rollout.log_probs).all():
            raise TrainingError(NAN_ACTION)


def _store_numbers(rollout: Rollout, numbers: Array) -> None:
    rollout.ages[:], rollout.values[:] = numbers[_AGE], numbers[_VALUE]
    each_step = numbers[:, :-1]
    rollout.log_probs[:], rollout.final_values[:] = each_step[_LOG_PROB], each_step[_FINAL_VALUE]
    rollout.rewards[:], rollout.terminated[:], rollout.truncated[:] = each_step[_REWARD:]
    rollout.cursors.fill(rollout.steps)
