"""The base of an off-policy algorithm's network. It mixes in the uniformly random actions of the warm-up."""

from abc import abstractmethod

import torch
from torch import Tensor

from corral.core.errors import InputError
from corral.nn.network import Exploration, Network, NetworkSpec


def best_allowed(values: Tensor, mask: Tensor | None) -> Tensor:
    """The column of each row's highest value among those that the mask allows, as (rows, 1)."""
    return (values if mask is None else torch.where(mask, values, -torch.inf)).argmax(1, keepdim=True)


class OffPolicyNetwork(Network):
    """Build the layers in `__init__`, on `self.encoder`, and define `act`."""

    off_policy = True
    exploration_rate: Tensor  # the share of uniformly random actions

    def __init__(self, spec: NetworkSpec) -> None:
        super().__init__(spec)
        self.choices = spec.choices
        self.noise_size = 0 if spec.choices else spec.action_size  # normal numbers that `act` takes for each row
        self.register_buffer("exploration_rate", torch.tensor(0.0))

    @abstractmethod
    def act(self, features: Tensor, mask: Tensor | None, noise: Tensor | None) -> Tensor:
        """The actions, as (rows, action size): between -1 and 1, or the index of a choice.

        Args:
            features: The output of `self.encoder`, as (rows, its width).
            mask: The choices that are allowed, as (rows, choices), where the env has a mask.
            noise: Standard normal numbers to explore with, as (rows, `noise_size`). None asks for the best actions.
        """

    def imitation_loss(
        self,
        inputs: dict[str, Tensor],
        mask: Tensor | None,
        actions: Tensor,
        memory: tuple[Tensor | None, Tensor | None] = (None, None),
        ent_coef: Tensor | float = 0.0,
    ) -> Tensor:
        """Half the squared error of `act`. A network that makes choices needs a loss of its own."""
        return 0.5 * (self.act(self.encoder(inputs), mask, None) - actions).square().sum(1)

    @property
    def can_imitate(self) -> bool:
        return not self.choices or type(self).imitation_loss is not OffPolicyNetwork.imitation_loss

    @property
    def noise_columns(self) -> tuple[int, int]:
        return self.noise_size, 1 + (self.choices or self.action_size)

    def predict(
        self, features: Tensor, memory: Tensor, mask: Tensor | None, noise: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        if noise is None:
            return self._checked_act(features, mask, None), memory
        uniform = (-noise[:, self.noise_size :]).exp()
        at_random = best_allowed(uniform[:, 1:], mask).float() if self.choices else 2 * uniform[:, 1:] - 1
        chosen = self._checked_act(features, mask, noise[:, : self.noise_size])
        return torch.where(uniform[:, :1] <= self.exploration_rate, at_random, chosen), memory

    def _checked_act(self, features: Tensor, mask: Tensor | None, noise: Tensor | None) -> Tensor:
        """Another shape would broadcast against the random actions, and give wrong ones with no error."""
        actions = self.act(features, mask, noise)
        if not isinstance(actions, Tensor) or actions.shape[1:] != (self.action_size,):
            found = f"shape {tuple(actions.shape)}" if isinstance(actions, Tensor) else type(actions).__name__
            meaning = "the index of a choice" if self.choices else "values between -1 and 1"
            wanted = f"a tensor of shape (rows, {self.action_size}) with {meaning}"
            raise InputError(f"{type(self).__qualname__}.act must return {wanted}, not {found}.")
        return actions.float()

    def describe_layers(self) -> list[str]:
        settings = self.settings
        return [self.describe_widths(actor=settings.hidden_widths("pi"), critics=settings.hidden_widths("vf"))]

    def explore(self, inputs: dict[str, Tensor], state: Tensor, mask: Tensor | None, noise: Tensor) -> Exploration:
        return Exploration(self.predict(self.encoder(inputs), state, mask, noise)[0], None, None, state)
