"""The interface for users' algorithms and modules. Whatever they write, the kernels give what autograd gives."""

import json

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import corral
from corral.algorithms import PPO, OffPolicy, OnPolicy
from corral.backends import stages
from corral.core.errors import InputError
from tests.algorithms import own
from tests.algorithms.own import AdvantageWeighted, Predicting, SoftQ
from tests.tasks import Sampler, Seeing, fill, replaying, trainer_for, weights


def env():
    return Sampler(spaces.Box(-3, 3, (4,)), spaces.Discrete(3))


def new_trainer(algo, source=env, **settings):
    if issubclass(algo, OffPolicy):
        return replaying(source, algo, **settings)
    return trainer_for(source, algo=algo, **{"net_arch": [8], "learning_rate": 0.01, **settings})


def path_after_equal_runs(algo=PPO, change=None, **settings):
    """Train with and without the kernels, which must agree. Returns why the first run left them, or None."""

    class Changing(corral.Callback):
        def on_update(self, trainer):
            if change and trainer.progress.updates == 3:
                change(trainer._agent.algorithm)

    results, reasons = [], []
    for kernels in (True, False):
        with new_trainer(algo, kernels=kernels, callbacks=[Changing()], **settings) as trainer:
            trainer.learn(40 if issubclass(algo, OffPolicy) else 256)
            results.append(weights(trainer))
            reasons.append(trainer._agent.algorithm.backend.fallback_reason)
    torch.testing.assert_close(*results, atol=2e-4, rtol=1e-3)
    return reasons[0]


@pytest.mark.parametrize(
    ("algo", "settings"), [(Predicting, {}), (AdvantageWeighted, {"temperature": [2, 1]}), (SoftQ, {"alpha": 0.3})]
)
def test_an_algorithm_runs_on_the_kernels_resumes_exactly_and_loads(algo, settings, tmp_path):
    assert path_after_equal_runs(algo, **settings) is None
    settings = settings | {"total_steps": 128, "action_grid": 2}
    with new_trainer(algo, "corral/Racer-v0", **settings) as unbroken:
        unbroken.learn(128)
    with new_trainer(algo, "corral/Racer-v0", out=tmp_path, **settings) as trainer:
        trainer.learn(64)
    with corral.Trainer.resume(tmp_path, verbose=False) as trainer:
        assert weights(trainer.learn(64)).equal(weights(unbroken))
    if algo is SoftQ:
        with pytest.raises(InputError, match="names code"):
            corral.load(tmp_path / "policy.safetensors")
    policy = corral.load(tmp_path / "policy.safetensors", algo=algo if algo is SoftQ else None)
    observations = policy.observation_space.sample()
    np.testing.assert_equal(policy.predict(observations), unbroken.policy.predict(observations))


def test_the_commands_take_an_algorithm_from_a_file(run_corral, tmp_path):
    settings = "--set", "alpha=0.2", "--set", "net_arch=[8]", "--set", "eval_every=0"
    result = run_corral(
        "train", "CartPole-v1", "--algo", f"{own.__file__}:SoftQ", "--steps", 150, "--out", "r", *settings
    )
    assert result.returncode == 0, result.stderr
    assert "train/loss" in (tmp_path / "r/progress.csv").read_text()
    assert json.loads(run_corral("eval", "r", "--episodes", 1, "--json").stdout)["mean"] > 5


def test_an_added_module_learns():
    with new_trainer(Predicting) as trainer:
        before = trainer._agent.algorithm.head.weight.clone()
        assert not trainer.learn(64)._agent.algorithm.head.weight.equal(before)


def with_term(term):
    return type("Mine", (PPO,), {"extra_loss": lambda self, batch, distribution, values: term(self, batch, values)})


class AddedTooLate(Predicting):
    def setup(self):
        PPO.setup(self)
        self.head = self.add_module("head", nn.Linear(4, 1))


class NotAdded(Predicting):
    def setup(self):
        self.head = nn.Linear(4, 1)
        self.add_loss(self.loss, self.add_optimizer(), self.add_optimizer("head", self.head))


class HalfTrained(SoftQ):
    def setup(self):
        self.target = self.add_target(self.network)
        self.add_loss(self.loss, self.add_optimizer("output", self.network.output))


class UnusedOptimizer(SoftQ):
    def setup(self):
        self.add_optimizer("hidden", self.network.hidden)
        super().setup()


class ActingWithValues(SoftQ):
    class Network(SoftQ.Network):
        def act(self, features, mask, noise):
            return self(features)


@pytest.mark.parametrize(
    ("algo", "cause"),
    [
        (AddedTooLate, "no loss trains head.weight"),
        (HalfTrained, "no loss trains network.hidden.0.weight"),
        (UnusedOptimizer, "no loss trains network.hidden.0.weight"),
        (NotAdded, "self.head.* add_module"),
        (ActingWithValues, r"shape \(rows, 1\) with the index of a choice"),
        (with_term(lambda self, batch, values: values[:, None] - batch.returns), "one value for each row"),
        (with_term(lambda self, batch, values: self.scheduled("typo") * values), "not 'typo'"),
        (type("Mine", (OnPolicy,), {"loss": lambda self, batch: batch.returns.mean()}), "has no gradient"),
        (type("Mine", (OnPolicy,), {"loss": lambda self, batch: self.evaluate(batch)[1]}), "holds one number"),
        (type("Mine", (OnPolicy,), {}), "must define loss"),
        (type("Mine", (PPO,), {"Settings": type("Settings", (), {})}), "subclass of PPO.Settings"),
        (type("Mine", (SoftQ,), {"Network": nn.Linear}), "subclass of OffPolicyNetwork"),
        (type("Mine", (PPO,), {"defaults": {"learning_rte": 1}}), "learning_rte"),
    ],
)
def test_a_mistake_is_named(algo, cause):
    with pytest.raises(InputError, match=cause), new_trainer(algo) as trainer:
        trainer.learn(1)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, inputs):
        return inputs.view_as(inputs)

    @staticmethod
    def backward(context, gradient):
        return -gradient


def with_hooked_gradient(self, x):
    if (y := self.linear(x)).requires_grad:
        y.register_hook(lambda gradient: gradient.flip(1))
    return y


def with_running_mean(self, x):
    if self.training:
        self.shift = 0.5 * self.shift + 0.5 * (x.mean(0) + 1)
    return self.linear(x - self.shift)


def with_a_counter(self, x):
    if self.training:
        self.gain += 0.1
    return self.linear(x) * self.gain


def catching_errors(self, x):
    try:
        return self.linear(x).sin()
    except Exception:
        return self.linear(x)


def clamped_in_secret(self, x):
    y = self.linear(x) + 1
    y.data.clamp_(max=1)
    return y


def with_a_view_without_gradient(self, x):
    y = self.linear(x)
    with torch.no_grad():
        first = y[:, :1]
    return y * first


def encoder(forward):
    class Encoder(nn.Module):
        def __init__(self, space):
            super().__init__()
            self.linear, self.norm, self.batch_norm = nn.Linear(4, 4), nn.LayerNorm(4), nn.BatchNorm1d(4)
            self.frozen = nn.Linear(4, 4).requires_grad_(False)
            self.sparse = nn.Parameter(torch.randn(4, 40)[:, ::10])
            self.register_buffer("shift", torch.zeros(4))
            self.register_buffer("order", torch.arange(4))
            self.gain, self.options = 1.0, {"gain": 1.0}

    Encoder.forward = forward
    return Encoder


ENCODERS = {
    "residual and shared": (lambda self, x: x + self.linear(self.norm(self.linear(x)).relu_()), None),
    "frozen": (lambda self, x: self.frozen(self.linear(x)), None),
    "a parameter with gaps": (lambda self, x: self.linear(x @ self.sparse), None),
    "a table from NumPy": (lambda self, x: self.linear(x * torch.from_numpy(np.float32([1, 2, 3, 4]))), None),
    "a sum of booleans": (lambda self, x: self.linear(x) * ((x > 0) + (x > -1)), None),
    "a view without gradient": (with_a_view_without_gradient, None),
    "an unknown module": (lambda self, x: nn.Softsign()(nn.Hardswish()(self.linear(x))), "hardswish"),
    "dropout": (lambda self, x: nn.functional.dropout(self.linear(x), 0.5, self.training), "it uses"),
    "batch normalisation": (lambda self, x: self.batch_norm(x), "a buffer"),
    "NumPy": (lambda self, x: self.linear(x + torch.from_numpy(np.sin(x.numpy()))), "reads a tensor's value"),
    "a list": (lambda self, x: self.linear(x + torch.tensor(x.tolist())), "reads a tensor's value"),
    "a list of tensors": (lambda self, x: self.linear(x) * torch.tensor([x.std()]), "reads a tensor's value"),
    "large integers": (lambda self, x: self.linear((x.long() * 99_999_989 % 7).float()), "large integers"),
    "bytes that wrap": (lambda self, x: self.linear(((x > 0).byte() - 1) / 255), "uint8"),
    "its own gradient": (lambda self, x: Reversed.apply(self.linear(x)), "Reversed has a gradient"),
    "a hook on a gradient": (with_hooked_gradient, "hook"),
    "a replaced buffer": (with_running_mean, "changes shift"),
    "a counter": (with_a_counter, "changes gain"),
    "a caught error": (catching_errors, "sin"),
    "a hidden change": (clamped_in_secret, "hides clamp_"),
}


@pytest.mark.parametrize(("forward", "reason"), ENCODERS.values(), ids=list(ENCODERS))
def test_an_encoder_is_compiled_faithfully_or_left_to_autograd(forward, reason):
    found = path_after_equal_runs(encoder=encoder(forward))
    assert found is None if reason is None else reason in found


def part_of(algorithm):
    return algorithm.network.encoder.parts[0]


CHANGES = {
    "a number": lambda algorithm: setattr(part_of(algorithm), "gain", 2.0),
    "a number in a dict": lambda algorithm: part_of(algorithm).options.update(gain=2.0),
    "a buffer in place": lambda algorithm: part_of(algorithm).shift.add_(1),
    "a buffer replaced": lambda algorithm: setattr(part_of(algorithm), "shift", torch.ones(4)),
    "a buffer's data": lambda algorithm: setattr(part_of(algorithm).shift, "data", torch.ones(4)),
    "an integer buffer": lambda algorithm: part_of(algorithm).order.fill_(1),
    "a module replaced": lambda algorithm: setattr(part_of(algorithm), "norm", nn.Softsign()),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=list(CHANGES))
def test_a_change_to_an_encoder_counts_from_the_next_rollout(change):
    def forward(self, x):
        return self.norm(self.linear(x[:, self.order] - self.shift)) * self.gain * self.options["gain"]

    path_after_equal_runs(change=change, encoder=encoder(forward))


@pytest.mark.parametrize(
    "change",
    [
        lambda algorithm: algorithm.network.actor.append(nn.Hardswish()),
        lambda algorithm: algorithm.network.actor.register_forward_hook(lambda module, inputs, output: -output),
        lambda algorithm: algorithm.network.critic.requires_grad_(False),
        lambda algorithm: algorithm.network.requires_grad_(False),
    ],
    ids=["inserted", "hooked", "partly frozen", "frozen"],
)
def test_a_callback_may_change_the_network(change):
    path_after_equal_runs(change=change, weight_decay=1.0)


def test_the_kernels_of_a_cnn_skip_no_inserted_module():
    with new_trainer(PPO, Seeing) as trainer:
        trainer.policy.network.encoder.parts[0].append(nn.Threshold(np.inf, 0))  # it hides the image
        assert np.ptp(fill(trainer).values[:-1]) == 0


def test_an_algorithm_may_freeze_a_part_of_its_network():
    class Freezing(SoftQ):
        def after_rollout(self, steps):
            self.network.hidden.requires_grad_(self.steps < 20)

    path_after_equal_runs(Freezing, learning_rate=0.01)


def test_a_hook_on_an_added_module_is_not_skipped():
    class Hooked(Predicting):
        def setup(self):
            super().setup()
            self.head.register_forward_hook(lambda *arguments: None)

    assert "hook" in path_after_equal_runs(Hooked)


def test_a_crash_of_the_compiler_falls_back_to_autograd(monkeypatch):
    monkeypatch.setattr(stages, "differentiate", lambda *arguments: 1 / 0)
    assert "ZeroDivisionError" in path_after_equal_runs()


def values_from(state=lambda batch: batch.state, keep=lambda batch: batch.keep):
    return lambda self, batch, values: self.evaluate(batch._replace(state=state(batch), keep=keep(batch)))[1].square()


TERMS_ON_MEMORY = {
    "over the rows": (lambda self, batch, values: (values - values.mean()).square() * batch.keep.flatten(), None),
    "other resets": (values_from(keep=lambda batch: (batch.returns > 0).float().view_as(batch.keep)), None),
    "over time": (lambda self, batch, values: values.view_as(batch.keep).diff(dim=0).square().mean(), "mixes the rows"),
    "the state": (lambda self, batch, values: values * batch.state.square().mean(), "mixes the rows"),
    "another state": (values_from(state=lambda batch: torch.zeros_like(batch.state)), "another state"),
    "other sequences": (
        values_from(lambda batch: batch.state[:1], lambda batch: batch.keep.view(-1, 1)),
        "other sequences",
    ),
}


@pytest.mark.parametrize("case", TERMS_ON_MEMORY)
def test_a_term_on_a_memory_is_compiled_faithfully_or_left_to_autograd(case):
    term, reason = TERMS_ON_MEMORY[case]
    found = path_after_equal_runs(with_term(term), memory="lstm", memory_size=8, sequence_length=8)
    assert reason in found if reason else found is None


@pytest.mark.parametrize("memory", [{}, {"memory": "gru", "memory_size": 8, "sequence_length": 8}], ids=["mlp", "gru"])
def test_a_plain_mean_sees_the_same_padding_on_both_paths(memory):
    algo = with_term(lambda self, batch, values: (values - batch.returns).mean().square())
    assert path_after_equal_runs(algo, batch_size=56, **memory) is None


def test_a_penalty_on_a_gradient_through_a_memory_is_left_to_autograd():
    def slope(self, batch, values):
        inputs = {key: value.clone().requires_grad_() for key, value in batch.observations.items()}
        values = self.evaluate(batch._replace(observations=inputs))[1]
        return torch.autograd.grad(values.sum(), list(inputs.values()), create_graph=True)[0].square().sum(1)

    assert path_after_equal_runs(with_term(slope), memory="gru", memory_size=8, sequence_length=8)
