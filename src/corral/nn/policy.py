"""A policy: from an env's raw observations to its actions, with all preprocessing and state inside."""

import copy
import pickle
from collections.abc import Mapping
from multiprocessing.reduction import ForkingPickler
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Box, Dict
from torch import Tensor, nn

from corral.core.cores import torch_threads
from corral.core.errors import InputError
from corral.core.openmp import spinning_only_if_spare
from corral.core.spaces import Array, Space, describe
from corral.envs.fingerprint import Fingerprint
from corral.nn.action_tables import ActionKind, check_mask_of_table
from corral.nn.actions import ActionCoding
from corral.nn.compiled_policy import MOST_ROWS, PolicyPrograms, Prediction, State
from corral.nn.lineup import Lineup
from corral.nn.network import Network, NetworkSpec
from corral.nn.observations import read_observation
from corral.nn.preprocessing import MASK_KEY, Preprocessor
from corral.nn.settings import PolicySettings


class Policy(nn.Module):
    """Use `predict` to act. `forward` is the same computation on tensors, and is what gets exported.

    Args:
        observation_space: That of one env.
        action_space: That of one env.
        settings: Shape the preprocessing and the network.
        network_class: The algorithm's network.
        action_kind: The kind of actions that this network gives.
    """

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        settings: PolicySettings,
        network_class: type[Network],
        action_kind: ActionKind,
    ) -> None:
        super().__init__()
        if torch.get_default_dtype() != torch.float32:
            raise InputError(f"Corral computes in float32, and PyTorch's default type is {torch.get_default_dtype()}.")
        self.observation_space, self.action_space, self.settings = observation_space, action_space, settings
        self.preprocessor = Preprocessor(observation_space, settings)
        self.coding = ActionCoding(action_space, settings, action_kind)
        mask = self.preprocessor.mask_leaf
        if mask and self.coding.table is not None:
            check_mask_of_table(self.coding.layout, self.coding.table, mask)
        if mask and mask.size != self.coding.logits:
            raise InputError(
                f"The mask {mask.name!r} has {mask.size} entries, and the actions {describe(action_space)} "
                f"need {self.coding.logits}. Set action_mask=none if it is no mask."
            )
        self.network = network_class(NetworkSpec(self.preprocessor, self.coding, settings))
        self.env: dict[str, Any] = {}  # how to rebuild the env that it was trained on
        self.simulator = Fingerprint()  # of that env's code, as it was then
        self.lineup: Lineup | None = None  # where that env has several agents
        self.trusted = False  # whether the code that `env` names may run
        self.steps = 0  # env steps that it was trained for
        self.generator = np.random.default_rng()  # for `deterministic=False`
        self.programs = PolicyPrograms()
        self.eval()

    def __getstate__(self) -> dict[str, Any]:
        """A copy compiles its own programs, since these hold the addresses of the original's weights."""
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        return {name: value for name, value in state.items() if name != "programs"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({**state, "programs": PolicyPrograms()})  # type: ignore[no-untyped-call]

    @property
    def device(self) -> torch.device:
        return self.preprocessor.recency.device

    def initial_state(self, rows: int) -> dict[str, Tensor]:
        """All zeros, which is also how an episode starts. Empty without frame stacking and memory."""
        state = {}
        if (older := self.preprocessor.stack - 1) > 0:
            state["age"] = np.zeros(rows, np.int64)
            for index, (shape, dtype) in enumerate(self.preprocessor.frame_types):
                if all(shape):
                    state[f"frames_{index}"] = np.zeros((rows, older, *shape), dtype)
        if self.network.actor_state_size:
            state["memory"] = np.zeros((rows, self.network.actor_state_size), np.float32)
        return {name: torch.from_numpy(value).to(self.device) for name, value in state.items()}

    def _encode(self, observation: dict[str, Tensor], state: dict[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        """The encoder's output, and the state with these frames added."""
        state = dict(state)
        stacks = [frame[:, None] for frame in self.preprocessor.to_frames(observation)]
        ages = state.get("age")
        if ages is not None:
            state["age"] = ages + 1
            for index, newest in enumerate(stacks):
                if (name := f"frames_{index}") in state:
                    stacks[index] = torch.cat([state[name], newest], dim=1)
                    state[name] = stacks[index][:, 1:]
        return self.network.encoder(self.preprocessor.to_inputs(stacks, ages)), state

    def forward(
        self,
        observation: dict[str, Tensor],
        state: dict[str, Tensor],
        episode_start: Tensor | None = None,
        noise: Tensor | None = None,
    ) -> tuple[list[Tensor], dict[str, Tensor]]:
        """From a batch of each observation leaf, by name, to a batch of each action leaf and the new state."""
        if episode_start is not None:
            state = {
                name: value * (~episode_start).reshape(-1, *[1] * (value.ndim - 1)).to(value.dtype)
                for name, value in state.items()
            }
        features, state = self._encode(observation, state)
        mask_leaf = self.preprocessor.mask_leaf
        mask = observation[mask_leaf.name].reshape(-1, mask_leaf.size).bool() if mask_leaf else None
        actions, memory = self.network.predict(features, state.get("memory", features), mask, noise)
        if "memory" in state:
            state["memory"] = memory
        return self.coding(actions), state

    def predict(
        self,
        observation: Any,
        state: State | None = None,
        episode_start: Any = None,
        deterministic: bool = True,
        action_masks: Any = None,
    ) -> tuple[Any, State | None]:
        """The action for one observation or a batch, and the state to pass in next time.

        Args:
            observation: As the env gives it. Keys that only the critic sees may be left out.
            state: None at first, and always for a policy with no frame stack and no memory.
            episode_start: Marks the rows whose state is to be cleared.
            deterministic: Take the best action. Otherwise explore as in training.
            action_masks: The allowed actions, for a policy with `action_mask="env"`.
        """
        if action_masks is not None:
            if self.settings.action_mask != "env":
                raise InputError("action_masks is only for a policy that was trained with action_mask=env.")
            observation = {"observation": observation, MASK_KEY: action_masks}
        observation = self.as_trained(observation) if self.lineup else observation
        prediction = self.programs.predict(self, observation, state, episode_start, bool(deterministic), self.generator)
        return prediction or self.predict_in_torch(observation, state, episode_start, deterministic)

    def predict_with(
        self, generator: np.random.Generator, observation: Any, state: State | None, start: Array, deterministic: bool
    ) -> Prediction:
        """`predict`, with noise that leaves the policy's own generator alone."""
        prediction = self.programs.predict(self, observation, state, start, deterministic, generator)
        return prediction or self.predict_in_torch(observation, state, start, deterministic, generator)

    def as_trained(self, own: Any) -> Any:
        """An agent's observation or its space. Beside the critic's `state`, one that is no Dict has a key too."""
        space = self.observation_space
        if isinstance(own, Mapping) or not (
            isinstance(space, Dict) and space.spaces.keys() == {"observation", "state"}
        ):
            return own
        return Dict(observation=own) if isinstance(own, gymnasium.Space) else {"observation": own}

    @torch.no_grad()
    def predict_in_torch(
        self,
        observation: Any,
        state: State | None = None,
        episode_start: Any = None,
        deterministic: bool = True,
        generator: np.random.Generator | None = None,
    ) -> Prediction:
        """`predict` without the kernels. It defines what they compute, and explains any bad input."""
        tensors, rows, single = self._read(observation)
        if mask := self.preprocessor.mask_leaf:
            for row in self.coding.without_a_choice(tensors[mask.name].reshape(rows, mask.size).cpu().numpy()):
                raise InputError(f"The mask of observation {row} allows no action.")
        start = None
        if episode_start is not None and state is not None:
            if np.size(episode_start) not in (1, rows):
                raise InputError(f"episode_start has {np.size(episode_start)} entries for {rows} observations.")
            start = torch.tensor(np.ravel(episode_start), dtype=torch.bool, device=self.device)
        noise = None
        if not deterministic:
            noise = torch.from_numpy(next(self.network.noise(generator or self.generator, rows, 1))).to(self.device)
        # On a busy machine, threads that meet at every small operation make it a hundred times slower.
        is_large = self.preprocessor.images or rows > MOST_ROWS
        with spinning_only_if_spare(torch.get_num_threads()) if is_large else torch_threads(1):
            parts, new_state = self(tensors, self._read_state(state, rows), start, noise)

        layout = self.coding.layout
        batches = [part.cpu().numpy().astype(leaf.dtype) for part, leaf in zip(parts, layout.leaves, strict=True)]
        if single:
            batches = [
                batch[0, ...] if isinstance(leaf.space, Box) else batch[0]
                for batch, leaf in zip(batches, layout.leaves, strict=True)
            ]
        return layout.unflatten(batches), {name: value.cpu().numpy() for name, value in new_state.items()} or None

    @torch.no_grad()
    def features(self, observation: Any, state: State | None = None) -> Array:
        """The encoder's output for one observation or a batch. `state` supplies the earlier frames."""
        tensors, rows, single = self._read(observation)
        features = self._encode(tensors, self._read_state(state, rows))[0].cpu().numpy().copy()
        return features[0] if single else features

    def _read(self, observation: Any) -> tuple[dict[str, Tensor], int, bool]:
        arrays, rows, single = read_observation(self.preprocessor, observation)
        return {name: torch.from_numpy(array).to(self.device) for name, array in arrays.items()}, rows, single

    def _read_state(self, state: State | None, rows: int) -> dict[str, Tensor]:
        blank = self.initial_state(rows)
        if state is None or not blank:
            return blank
        fits = isinstance(state, Mapping) and state.keys() == blank.keys()
        if not fits or any(np.shape(state[name]) != value.shape for name, value in blank.items()):
            raise InputError(f"The state is not one that this policy returned for {rows} observation(s).")
        return {name: torch.tensor(state[name], dtype=value.dtype, device=self.device) for name, value in blank.items()}


def _for_another_process(policy: Policy) -> Any:
    """Send a copy, unless the user has shared its memory.

    PyTorch would move the tensors into shared memory, from a queue's thread, while the kernels may be using them.
    """
    if policy.preprocessor.recency.is_shared():
        return policy.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
    return pickle.loads, (pickle.dumps(copy.deepcopy(policy)),)  # or each parameter would bring the optimiser's vector


ForkingPickler.register(Policy, _for_another_process)
