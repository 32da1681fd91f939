"""When an off-policy algorithm updates, where `train_freq` counts episodes. Rollouts are then one step long."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BeforeValidator

from corral.data.rollout import Rollout


def _read_train_freq(value: Any) -> Any:
    count, unit = value if isinstance(value, list | tuple) and len(value) == 2 else (value, "step")
    unit = str(unit).strip().lower().removesuffix("s")
    is_number = isinstance(count, int | float | np.integer | str) and not isinstance(count, bool)
    if not (is_number and float(count).is_integer() and float(count) >= 1 and unit in ("step", "episode")):
        raise ValueError("should be a positive number of steps, or [N, episode]")
    return int(float(count)) if unit == "step" else (int(float(count)), unit)


TrainFreq = Annotated[int | tuple[int, Literal["episode"]], BeforeValidator(_read_train_freq)]


@dataclass
class EpisodicUpdates:
    """Counts what has been collected since the last update. Its fields go into checkpoints."""

    episodes: int = 0
    steps: int = 0  # over all envs
    rollouts: int = 0
    noise_state: dict[str, Any] | None = None  # of the exploration generator, when it last drew gSDE's noise

    def add(self, rollout: Rollout, episodes_per_update: int) -> int:
        """The steps since the last update if the next one is due, and otherwise 0."""
        self.episodes += int(np.count_nonzero((rollout.terminated | rollout.truncated) & rollout.valid))
        self.steps += int(np.count_nonzero(rollout.valid))
        self.rollouts += 1
        if self.episodes < episodes_per_update:
            return 0
        steps, self.episodes, self.steps, self.rollouts = self.steps, 0, 0, 0
        return steps

    def hold_noise(self, generator: np.random.Generator, sample_freq: int) -> None:
        """gSDE's noise lasts for `sample_freq` steps or until the next update, but a collector draws it for each
        rollout. So this rewinds the generator, which then gives the same noise again."""
        is_due = self.rollouts % sample_freq == 0 if sample_freq > 0 else not self.rollouts
        if is_due or self.noise_state is None:
            self.noise_state = dict(generator.bit_generator.state)
        else:
            generator.bit_generator.state = self.noise_state


def describe_updates(train_freq: TrainFreq, rollout_steps: int, gradient_steps: int, batch_size: int) -> str:
    """A line for the plan. `rollout_steps` counts all envs."""
    number, unit = (rollout_steps, "step") if isinstance(train_freq, int) else train_freq
    period = f"{number:,} {unit}s" if number > 1 else unit
    if gradient_steps < 0 and unit == "episode":
        return f"1 minibatch of {batch_size:,} for every step, after every {period}"
    count = rollout_steps if gradient_steps < 0 else gradient_steps
    return f"{count:,} {'minibatch' if count == 1 else 'minibatches'} of {batch_size:,} for every {period}"
