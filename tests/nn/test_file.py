import json
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

import corral
from corral.core.errors import InputError
from corral.nn.tensor_files import read_tensors, write_tensors
from corral.runs.storage.policy_file import VERSION
from tests.tasks import Flatten, Sampler, trainer_for


def sampler():
    return Sampler(spaces.Box(80, 120, (1,)), spaces.Box(-1, 1, (1,)))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    with trainer_for(sampler) as trainer:
        return trainer.learn(64).save(tmp_path_factory.mktemp("policy") / "saved.safetensors")


def test_a_file_acts_in_a_new_process_as_the_policy_did_when_it_was_saved(tmp_path):
    with trainer_for(sampler, learning_rate=0.01) as trainer:
        moments = trainer.learn(128).policy.preprocessor.moments
        moments.mean[:], moments.variance[:] = 100, 100
        assert trainer.policy.features([110]) == pytest.approx(1)
        action = trainer.policy.predict([110])[0].tolist()
        path = trainer.save(tmp_path / "policy.safetensors")
        assert trainer.learn(128).policy.predict([110])[0].tolist() != action
    script = f"import corral; print(corral.load({str(path)!r}).predict([110])[0].tolist())"
    assert json.loads(subprocess.check_output([sys.executable, "-c", script])) == pytest.approx(action, abs=1e-7)


def test_a_pickle_is_refused(tmp_path):
    (tmp_path / "a.pkl").write_bytes(pickle.dumps({"weights": 1}))
    torch.save({"weights": 1}, tmp_path / "b.pt")
    for path in tmp_path.iterdir():
        with pytest.raises(InputError, match="pickle"):
            corral.load(path)


def test_an_encoder_class_is_imported_only_with_trust(tmp_path):
    with trainer_for(sampler, encoder=Flatten, out=tmp_path / "run") as trainer:
        action = trainer.learn(64).policy.predict([99])[0]
    file = tmp_path / "run" / "policy.safetensors"
    with pytest.raises(InputError, match=r"tests\.tasks:Flatten.*trust"):
        corral.load(file)
    for policy in (corral.load(file, trust=True), corral.load(file, encoder=Flatten), corral.load(file.parent)):
        assert policy.predict([99])[0] == pytest.approx(action)


@given(st.floats(0, 1, exclude_max=True), st.booleans())
def test_a_cut_or_altered_file_is_refused_or_acts_the_same(saved, position, cut):
    data = bytearray(saved.read_bytes())
    index = int(position**4 * len(data))
    data[index] ^= 1
    damaged = saved.with_name("damaged.safetensors")
    damaged.write_bytes(data[:index] if cut else data)
    try:
        action = corral.load(damaged).predict([99])[0]
    except InputError:
        return
    assert action == corral.load(saved).predict([99])[0]


def test_a_header_cannot_ask_for_more_memory_than_the_file_holds(saved, tmp_path):
    header, arrays = read_tensors(saved, "policy", VERSION)
    header["settings"]["net_arch"] = [65_536] * 50
    write_tensors(tmp_path / "huge", "policy", VERSION, header, arrays)
    with pytest.raises(InputError, match="the network needs"):
        corral.load(tmp_path / "huge")


def test_a_newer_format_asks_for_an_upgrade(tmp_path):
    write_tensors(tmp_path / "new", "policy", VERSION + 1, {}, {"x": np.zeros(1)})
    with pytest.raises(InputError, match=r"format 3.*Upgrade"):
        corral.load(tmp_path / "new")


def test_a_loaded_policy_accepts_the_spaces_that_it_trained_on(tmp_path):
    def switches():
        return Sampler(spaces.MultiBinary([3]), spaces.MultiBinary([2]))

    with trainer_for(switches) as trainer:
        policy = corral.load(trainer.save(tmp_path / "policy.safetensors"))
    assert len(corral.evaluate(policy, switches(), 1).returns) == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"encoder": "impala", "encoder_kwargs": {"features_dim": 10**30}}, "damaged"),
        ({"resize": 6000}, "limit"),
        ({"resize": 400, "frame_stack": 256}, "limit"),
    ],
)
def test_a_header_with_absurd_sizes_is_refused(saved, tmp_path, settings, message):
    header, arrays = read_tensors(saved, "policy", VERSION)
    header["observation_space"] = {"type": "Box", "shape": [8, 8], "dtype": "uint8", "low": [0], "high": [255]}
    header["settings"] |= settings
    write_tensors(tmp_path / "odd", "policy", VERSION, header, arrays)
    with pytest.raises(InputError, match=message):
        corral.load(tmp_path / "odd")


def test_weights_that_are_nan_are_refused(saved, tmp_path):
    header, arrays = read_tensors(saved, "policy", VERSION)
    arrays["network.head.output.bias"] = np.float32([np.nan])
    write_tensors(tmp_path / "nan", "policy", VERSION, header, arrays)
    with pytest.raises(InputError, match="NaN"):
        corral.load(tmp_path / "nan")
