"""Any mix of features works from training to `predict`, or is refused before the first step."""

from gymnasium import spaces
from hypothesis import event, given, settings
from hypothesis import strategies as st

import corral
from corral.core.errors import InputError
from tests.strategies import nested_spaces
from tests.tasks import Sampler, weights

IMAGES = st.sampled_from([(16, 16, 3), (1, 12, 14), (32, 32)]).map(lambda shape: spaces.Box(0, 255, shape, "uint8"))
OBSERVATIONS = nested_spaces | IMAGES | st.builds(spaces.Dict, eye=IMAGES, rest=nested_spaces)
CONTINUOUS = spaces.Dict(a=spaces.Box(-1, 2, (2,)), b=spaces.Box(0, 1, ()))
TYPICAL_ACTIONS = {"dqn": spaces.Discrete(3), "sac": CONTINUOUS, "td3": CONTINUOUS, "tqc": CONTINUOUS}
SIZES = {
    "ppo": {"n_steps": 8, "batch_size": 8, "n_epochs": 1},
    "a2c": {},
    "dqn": {"buffer_size": 20, "batch_size": 4, "learning_starts": 4, "train_freq": 2},
    **{algo: {"buffer_size": 20, "batch_size": 4, "learning_starts": 4} for algo in ("sac", "td3", "tqc")},
}


@st.composite
def runs(draw):
    algo = draw(st.sampled_from(list(SIZES)))
    actions = draw(st.just(TYPICAL_ACTIONS[algo]) | nested_spaces if algo in TYPICAL_ACTIONS else nested_spaces)
    options = {
        "memory": ["none"] * (7 if algo in TYPICAL_ACTIONS else 1) + ["lstm", "gru"],
        "frame_stack": [1, 3],
        "normalize": [True, False, "obs", "reward"],
        "action_grid": [None, None, None, 2],
        "layer_norm": [False, True],
        "kernels": [True, False],
        "backend": ["inline"] * 7 + ["process"],  # workers take a second to start
    }
    chosen = {name: draw(st.sampled_from(values)) for name, values in options.items()}
    return draw(OBSERVATIONS), actions, {"algo": algo, **SIZES[algo], **chosen}


@settings(max_examples=30)
@given(runs())
def test_each_draw_trains_resumes_loads_and_predicts(tmp_path_factory, run):
    (observations, actions, options), folder = run, tmp_path_factory.mktemp("crossing")

    def env():
        return Sampler(observations, actions)

    small = {"n_envs": 2, "net_arch": [8], "memory_size": 4, "eval_every": 0, "verbose": False}
    try:
        trainer = corral.Trainer(env, out=folder, **small, **options)
    except InputError as refusal:
        event("refused")
        reason = str(refusal)
    else:
        reason = ""
    if reason:
        assert options["algo"] in TYPICAL_ACTIONS or options["action_grid"], reason
        assert "algo=" in reason or "action_list" in reason
        assert not list(folder.iterdir())
        return

    with trainer:
        steps, saved = trainer.learn(16).steps, weights(trainer)
    with corral.Trainer.resume(folder, env, verbose=False) as trainer:
        assert (trainer.steps, True) == (steps, weights(trainer).equal(saved))
        assert not weights(trainer.learn(16)).equal(saved)
    loaded, states = corral.load(folder), [None, None]
    observations.seed(0)
    for observation in (observations.sample() for _ in range(3)):
        action, states[0] = loaded.predict(observation, states[0])
        expected, states[1] = trainer.policy.predict(observation, states[1])
        assert actions.contains(action)
        assert (spaces.flatten(actions, action) == spaces.flatten(actions, expected)).all()
