import random
import subprocess
import sys

import av
import gymnasium as gym
import numpy as np
import pytest
import torch
from PIL import Image, ImageSequence

import corral
from corral.core.errors import InputError, StorageError
from corral.reporting.viewing.pictures import grid, to_rgb
from corral.reporting.viewing.video import record_video
from corral.reporting.viewing.video_files import write_video
from corral.runs.callbacks import Callback
from tests.conftest import REPOSITORY

QUICK = {
    "n_steps": 8,
    "n_epochs": 1,
    "kernels": False,
    "backend": "inline",
    "eval_every": 0,
    "verbose": False,
}


class Lamp(gym.Env):
    """Gets brighter with each step, and draws its noise from the global generators."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 12}
    observation_space = gym.spaces.Box(-10, 10, (2,))
    action_space = gym.spaces.Box(-1, 1, (1,))
    renders = 0
    actions = []

    def __init__(self, render_mode=None, length=5, noise=0.0):
        self.render_mode, self.length, self.noise = render_mode, length, noise

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.np_random.random(2, np.float32), {}

    def step(self, action):
        self.time += 1
        Lamp.actions.append(float(action[0]))
        reward = float(action[0]) + self.noise * (np.random.rand() + random.random())
        return self.np_random.random(2, np.float32), reward, self.time >= self.length, False, {}

    def render(self):
        Lamp.renders += 1
        return np.full((9, 15, 3), 40 * self.time % 256, np.uint8) if self.render_mode else None


class SavingLamp(Lamp):
    def get_state(self):
        return {"time": np.array([self.time])}

    def set_state(self, state):
        self.time = int(state["time"][0])

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.zeros(2, np.float32), {}

    def step(self, action):
        self.time += 1
        return np.full(2, self.time, np.float32), float(action[0]), self.time >= self.length, False, {}


class Blind(Lamp):
    render = gym.Env.render


class Dark(Lamp):
    def render(self):
        return None


class Failing(Lamp):
    def render(self):
        if self.time == 3:
            raise RuntimeError("the GPU fell off the bus")
        return super().render()


def decode(path):
    with av.open(str(path)) as container:
        return [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]


def brightness(path):
    return [round(frame.mean() / 40) for frame in decode(path)]


def flat(colour, height=360, width=640):
    return np.full((height, width, 3), colour, np.uint8)


@pytest.fixture(scope="module")
def policy():
    with corral.Trainer(Lamp, n_envs=2, **QUICK) as trainer:
        return trainer.learn(16).policy


def test_mp4_is_what_browsers_play_at_any_size(tmp_path):
    colours = [(200, 30, 30), (30, 200, 30), (30, 30, 200)]
    path = write_video(tmp_path / "a.mp4", [flat(colour, 401, 333) for colour in colours], 12.5)
    with av.open(str(path)) as container:
        stream = container.streams.video[0]
        assert (stream.codec_context.name, stream.format.name) == ("h264", "yuv420p")
        assert (stream.average_rate, stream.height, stream.width) == (12.5, 402, 334)
    np.testing.assert_allclose([frame.mean((0, 1)) for frame in decode(path)], colours, atol=4)
    assert path.read_bytes().index(b"moov") < path.read_bytes().index(b"mdat")


@pytest.mark.parametrize(("rate", "count"), [(10, 5), (30, 30), (125, 125)])
def test_gif_keeps_colours_and_real_time(tmp_path, rate, count):
    frames = (flat((index * 2, 77, 190), 8, 6) for index in range(count))
    with Image.open(write_video(tmp_path / "a.GIF", frames, rate)) as gif:
        assert gif.size == (240, 320)
        assert gif.info["loop"] == 0
        np.testing.assert_allclose(gif.convert("RGB").getpixel((5, 5)), (0, 77, 190), atol=2)
        durations = [frame.info["duration"] for frame in ImageSequence.Iterator(gif)]
    assert min(durations) >= 20
    assert sum(durations) == pytest.approx(1000 * count / rate, abs=30)


def test_frames_may_change_size(tmp_path):
    path = write_video(tmp_path / "a.mp4", [flat(0), flat(80, 10, 20)], 30)
    assert brightness(path) == [0, 2]


@pytest.mark.parametrize(
    "frame",
    [
        np.full((5, 7), 51, np.uint8),
        np.full((5, 7, 1), 51, np.int64),
        np.full((5, 7, 4), 51, np.uint8),
        np.full((3, 5, 7), 51, np.uint8),
        np.full((5, 7, 3), 0.2, np.float32),
        np.full((5, 7, 3), 51.0),
    ],
)
def test_any_picture_becomes_rgb(frame):
    assert to_rgb(frame).dtype == np.uint8
    np.testing.assert_array_equal(to_rgb(frame), flat(51, 5, 7))


def test_grid_places_tiles_in_rows_and_fits_a_screen():
    picture = grid([flat(value, 4, 6) for value in (10, 20, 30)])
    assert picture[::9, ::13, 0].tolist() == [[10, 20], [30, 96]]
    assert max(grid([flat(1, 480, 640)] * 64).shape) <= 2048


@pytest.mark.parametrize("name", ["a.mp4", "a.gif"])
def test_a_failure_leaves_the_old_file_and_nothing_else(tmp_path, name):
    def frames():
        yield from [flat(0)] * 3
        raise KeyboardInterrupt

    (tmp_path / name).write_text("old")
    with pytest.raises(KeyboardInterrupt):
        write_video(tmp_path / name, frames(), 30, overwrite=True)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {name: "old"}
    with pytest.raises(StorageError, match="Cannot write"):
        write_video(tmp_path / name / name, [flat(0)], 30)


MEMORY = """
import sys, numpy as np, psutil
from pathlib import Path
from corral.reporting.viewing.video_files import write_video

path, used = Path(sys.argv[1]), []
def frames(count):
    for index in range(count):
        frame = np.zeros((480, 640, 3), np.uint8)
        frame[index % 480] = 255
        yield frame
        used.append(psutil.Process().memory_info().rss / 1e6)

start = psutil.Process().memory_info().rss / 1e6
write_video(path, frames(int(sys.argv[2])), 30)
for _ in range(50):
    write_video(path, frames(2), 30)
print(max(used) - start, used[-101] - used[100], max(used[-50:]) - max(used[:-50]))
"""


@pytest.mark.parametrize(("name", "count"), [("a.mp4", 2000), ("a.gif", 400)])
def test_memory_is_flat_and_no_clip_overwrites_another(tmp_path, name, count):
    command = [sys.executable, "-c", MEMORY, tmp_path / name, str(count)]
    rise, within_clip, over_clips = map(float, subprocess.check_output(command).split())
    assert rise < 100
    assert within_clip < 20
    assert over_clips < 20
    assert len(list(tmp_path.iterdir())) == 51


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0, 1, 2]),
        ({"episodes": 2}, [0, 1, 2] * 2),
        ({"length": 7}, [0, 1, 2, 0, 1, 2, 0]),
        ({"episodes": 2, "length": 4}, [0, 1, 2, 0]),
        ({"episodes": 1, "length": 9, "tiles": 4}, [0, 1, 2]),
    ],
)
def test_episodes_and_length(tmp_path, policy, options, expected):
    path = record_video(policy, tmp_path / "a.mp4", Lamp, env_kwargs={"length": 3}, **options)
    assert brightness(path) == expected


def test_a_policy_with_state_acts_on_film_as_in_evaluation(tmp_path):
    with corral.Trainer(Lamp, n_envs=2, memory="lstm", frame_stack=3, **QUICK) as trainer:
        policy = trainer.learn(16).policy
    Lamp.actions.clear()
    record_video(policy, tmp_path / "a.mp4", Lamp(render_mode="rgb_array"), episodes=3, seed=4)
    filmed = np.reshape(Lamp.actions, (3, 5)).sum(1)
    np.testing.assert_allclose(filmed, corral.evaluate(policy, Lamp, 3, 4).returns, atol=1e-6)


def test_one_clip_of_64_envs_renders_each_frame_once(tmp_path):
    class Hears(Callback):
        def on_video(self, trainer, path):
            heard.append(path)

    heard = []
    settings = {"n_envs": 64, "video_every": 512, "video_length": 100, "callbacks": [Hears()]}
    with corral.Trainer(Lamp, out=tmp_path, **settings, **QUICK) as trainer:
        Lamp.renders = 0
        trainer.learn(512)
    assert Lamp.renders == 100
    assert heard == [tmp_path / "videos" / "step-0000000512.mp4"]
    assert brightness(heard[0]) == [0, 1, 2, 3, 4] * 20
    assert trainer.progress.seconds["video"] > 0


@pytest.mark.parametrize("borrowed", [False, True])
def test_clips_do_not_change_training(tmp_path, borrowed):
    def train(name, **settings):
        np.random.seed(0)
        random.seed(0)
        env = SavingLamp("rgb_array") if borrowed else lambda render_mode=None: Lamp(render_mode, noise=1)
        with corral.Trainer(env, out=tmp_path / name, n_envs=1, **settings, **QUICK) as trainer:
            trainer.learn(32)
        return trainer.policy.state_dict(), trainer.progress.episodes

    plain, filmed = train("plain"), train("filmed", video_every=8, video_length=7, video_format="gif")
    torch.testing.assert_close(plain, filmed, rtol=0, atol=0)
    assert len(list((tmp_path / "filmed" / "videos").iterdir())) == 4


def test_a_resume_that_repeats_a_step_keeps_both_clips(tmp_path):
    with corral.Trainer(Lamp, out=tmp_path, n_envs=2, video_every=32, video_length=2, **QUICK) as trainer:
        trainer.learn(16).learn(16)
    max((tmp_path / "checkpoints").iterdir()).unlink()
    (tmp_path / "videos" / ".step-0000000032.mp4.1.partial").touch()
    with corral.Trainer.resume(tmp_path, Lamp, verbose=False) as trainer:
        trainer.learn(16)
    names = {path.name for path in (tmp_path / "videos").iterdir()}
    assert names == {"step-0000000032.mp4", "step-0000000032-2.mp4"}


@pytest.mark.parametrize("env", [Blind, Dark, Lamp()])
def test_an_env_that_cannot_render_is_refused_before_training(tmp_path, env):
    with pytest.raises(InputError, match=r"cannot render.*rgb_array"):
        corral.Trainer(env, out=tmp_path / "run", video_every=10, **QUICK)
    assert not (tmp_path / "run").exists()


def test_so_is_a_simulator_without_the_method(tmp_path):
    drones = f"{REPOSITORY}/examples/tensor_simulator.py:Drones"
    with pytest.raises(InputError, match=r"cannot render.*no attribute 'render'"):
        corral.Trainer(drones, out=tmp_path, n_envs=2, video_every=10, **QUICK)


def test_so_is_a_registered_env_that_takes_no_render_mode(tmp_path, monkeypatch):
    monkeypatch.setitem(gym.registry, "Plain-v0", gym.envs.registration.EnvSpec("Plain-v0", lambda: Lamp()))
    with pytest.raises(InputError, match=r"cannot render.*render_mode"):
        corral.Trainer("Plain-v0", out=tmp_path, video_every=10, **QUICK)


def shows_a_road(path):
    """Grey tarmac, white lines and coloured cars."""
    frame = decode(path)[-1].astype(int)
    return abs(np.median(frame) - 100) < 10 and frame.min(axis=2).max() > 200 and np.ptp(frame, axis=2).max() > 100


@pytest.mark.parametrize("driver", [None, "dummy"])
def test_highway_env_is_drawn_without_a_display(tmp_path, monkeypatch, caplog, driver):
    pytest.importorskip("highway_env")
    for name in ("DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER"):
        monkeypatch.delenv(name, raising=False)
    if driver:
        monkeypatch.setenv("SDL_VIDEODRIVER", driver)
    settings = {"env_kwargs": {"config": {"vehicles_count": 2}}, "n_envs": 1, "video_every": 8, "video_length": 2}
    with corral.Trainer("highway_env:highway-fast-v0", out=tmp_path, normalize=False, **settings, **QUICK) as trainer:
        assert shows_a_road(record_video(trainer.learn(8).policy, tmp_path / "asked.mp4", length=2))
    assert shows_a_road(next(tmp_path.glob("videos/*.mp4")))
    assert "shows nothing" not in caplog.text


@pytest.mark.parametrize(("length", "tiles", "is_blank"), [(1, 1, True), (1, 4, True), (2, 1, False)])
def test_a_video_of_nothing_is_pointed_out(tmp_path, policy, caplog, length, tiles, is_blank):
    record_video(policy, tmp_path / "clip.mp4", Lamp, length=length, tiles=tiles)
    assert ("rendered is black" in caplog.text) == is_blank


def test_clips_need_a_folder():
    with pytest.raises(InputError, match="needs a run folder"):
        corral.Trainer(Lamp, video_every=10, **QUICK)


def test_a_clip_that_fails_does_not_stop_training(tmp_path, caplog):
    with corral.Trainer(Failing, out=tmp_path, n_envs=2, video_every=32, **QUICK) as trainer:
        assert trainer.learn(48).steps == 48
    assert "No clip at step 32" in caplog.text
    assert not list((tmp_path / "videos").iterdir())


def test_the_command(tmp_path, run_corral):
    with corral.Trainer("CartPole-v1", out=tmp_path / "run", n_envs=2, **QUICK) as trainer:
        trainer.learn(16)
    taken = tmp_path / "run" / "videos" / "policy-0000000016.mp4"
    taken.parent.mkdir()
    taken.write_text("old")
    result = run_corral("video", "run")
    assert (result.returncode, result.stderr) == (0, "")
    frames = decode(result.stdout.strip().removeprefix("Wrote "))
    assert len(frames) == corral.evaluate(trainer.policy, episodes=1, seed=1).lengths[0]
    assert taken.read_text() == "old"

    refused = run_corral("video", "run", "--out", "run/config.yaml")
    assert refused.returncode == 1
    assert refused.stderr == "error: A video's name must end in .mp4 or .gif, and run/config.yaml does not.\n"
