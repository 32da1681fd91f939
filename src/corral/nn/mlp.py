"""Hidden layers: linear ones with an activation, and optionally LayerNorm and residual blocks."""

from collections.abc import Sequence

from torch import Tensor, nn

from corral.nn.settings import PolicySettings

ACTIVATIONS = {"tanh": nn.Tanh, "relu": nn.ReLU, "gelu": nn.GELU, "elu": nn.ELU, "silu": nn.SiLU}


def dense(inputs: int, outputs: int) -> nn.Linear:
    """A Linear whose weight lies in memory as (inputs, outputs), which the kernels read without a transposition."""
    layer = nn.Linear(inputs, outputs)
    layer.weight = nn.Parameter(layer.weight.new_empty(inputs, outputs).copy_(layer.weight.detach().T).T)
    return layer


class ResidualBlock(nn.Sequential):
    """x + layers(x)"""

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = inputs
        for layer in self:
            outputs = layer(outputs)
        return inputs + outputs


class MLP(nn.Sequential):
    """Each layer is a Linear, then with `layer_norm` a LayerNorm, then the activation.

    With `residual`, each layer after the first that keeps its width becomes x + Linear(that layer(x)).
    """

    def __init__(self, inputs: int, widths: Sequence[int], settings: PolicySettings) -> None:
        super().__init__()
        for depth, width in enumerate(widths):
            norm = [nn.LayerNorm(width)] if settings.layer_norm else []
            layer = [dense(inputs, width), *norm, ACTIVATIONS[settings.activation]()]
            if settings.residual and depth and width == inputs:
                layer = [ResidualBlock(*layer, dense(width, width))]
                layer[0][-1].orthogonal_gain = 0.1  # type: ignore[index]  # so that the block starts near the identity
            for module in layer:
                self.append(module)
            inputs = width
        self.width = inputs
