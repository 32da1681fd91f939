import os
import sys
from pathlib import Path

import gymnasium
import pytest

import corral
from corral.core.errors import InputError
from corral.integrations.ray import user_files as finding
from corral.integrations.ray.shipping import Parcel


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Writes files into the working folder."""
    folder = tmp_path / "my project"
    folder.mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def write(files):
        for name, text in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(text.encode())
        return folder

    return write


def sent(parcel):
    return {os.path.relpath(name, parcel.working_folder) for name in parcel.files}


def test_only_what_the_env_names_is_sent(project):
    code = (
        "\ufeffimport numpy, physics.wheels\r\nfrom helper import x\r\nNAMES = 'maps', 'a.csv', '.', '..', '/', '.env'"
    )
    needed = {"sim.py": code, "helper.py": "", "physics/__init__.py": "", "physics/wheels.py": "TABLE = 'tyres.csv'"}
    needed |= {"physics/tyres.csv": "", "a.csv": "", "maps/one/x.txt": "", "by_hand.bin": "", "argument.txt": ""}
    project(needed | {"diary.txt": "", "other.py": "", ".env": "", "maps/.git/HEAD": "", "../above.txt": ""})
    options = {"env": "sim.py:Env", "env_kwargs": {"tables": [Path("argument.txt")], "separator": "/", "x": "y" * 999}}
    assert sent(Parcel.pack(options, ["by_hand.bin"])) == set(needed)
    assert sent(Parcel.pack({"env": "physics.wheels:Env"}, [])) == {name for name in needed if "physics" in name}
    assert sent(Parcel.pack({"env": "CartPole-v1"}, [])) == sent(Parcel.pack(options, False)) == set()


def test_an_algorithms_file_is_sent_and_an_installed_wrapper_is_not(project):
    project({"mine.py": "import losses", "losses.py": ""})
    wrappers = ["gymnasium.wrappers.ClipAction", gymnasium.wrappers.FlattenObservation]
    options = {"env": "Pendulum-v1", "wrappers": wrappers, "algo": "mine.py:Mine"}
    assert sent(Parcel.pack(options, [])) == {"mine.py", "losses.py"}


@pytest.mark.parametrize("image", ["../pictures/Lab.pgm", "/home/car/lab.PGM", r"C:\maps\lab.pgm"])
def test_a_map_brings_its_image(project, image):
    kept = "pictures/Lab.pgm" if image.startswith("..") else "maps/Lab.pgm"
    project({"maps/lab.yaml": f"\ufeffimage: {image}\r\nresolution: 0.05\r\n", kept: "", "maps/other.pgm": ""})
    options = {"env": "corral/Racer-v0", "env_kwargs": {"map": "maps/lab.yaml"}}
    assert sent(Parcel.pack(options, [])) == {"maps/lab.yaml", kept}


def test_paths_point_at_the_copies(project, tmp_path):
    folder = project({"build/game": "#!/bin/sh", "wrap.py": "", "map.txt": "walls"})
    (folder / "build/game").chmod(0o755)
    arguments = {"far": folder / "map.txt", "near": "map.txt", "absent": "/no/such/file"}
    options = {"env": "exec:build/game", "env_kwargs": arguments, "wrappers": [{"wrap.py:Wrap": {"n": (1, 2)}}]}
    assert Parcel.pack(options, []).unpack(tmp_path / "first")["env"] == f"exec:{folder}/build/game"
    os.chdir(folder)
    moved = Parcel.pack(options, ["build"]).unpack(tmp_path / "node")
    here = Path.cwd()
    assert here.is_relative_to(tmp_path / "node")
    assert moved == {
        "env": f"exec:{here}/build/game",
        "env_kwargs": {**arguments, "far": here / "map.txt"},
        "wrappers": [{f"{here}/wrap.py:Wrap": {"n": (1, 2)}}],
    }
    assert Path("map.txt").read_text() == "walls"
    assert os.access("build/game", os.X_OK)


def test_too_much_is_refused_if_asked_for_and_left_out_if_guessed(project, monkeypatch, caplog):
    project({"sim.py": "OUT = 'runs'", "runs/big": "x" * 2000})
    monkeypatch.setattr(finding, "MAX_BYTES", 1000)
    assert sent(Parcel.pack({"env": "sim.py:Env"}, [])) == {"sim.py"}
    assert "runs is too large" in caplog.text
    with pytest.raises(InputError, match=r"runs, the env's files pass .* ray_files=false"):
        Parcel.pack({"env": "sim.py:Env"}, ["runs"])
    with pytest.raises(InputError, match=r"maps, which does not exist"):
        Parcel.pack({"env": "sim.py:Env"}, ["maps"])


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        ("CartPole-v1", {"ray_workers": 4}, "ray_workers=4 needs collector=ray"),
        ("CartPole-v1", {"collector": "ray", "ray_workers": 4, "n_envs": 3}, "3 is too few for ray_workers=4"),
        ("CartPole-v1", {"collector": "ray", "ray_cpus": 1.5}, "whole number, or a fraction"),
        (gymnasium.make("CartPole-v1"), {"collector": "ray"}, "live env"),
    ],
)
def test_mistakes_show_before_ray_starts(env, settings, message):
    with pytest.raises(InputError, match=message):
        corral.Trainer(env, **settings)


def test_a_strangers_run_does_not_choose_the_cluster(tmp_path):
    with corral.Trainer("CartPole-v1", out=tmp_path / "run", verbose=False) as trainer:
        trainer.save()
    config = tmp_path / "run" / "config.yaml"
    text = config.read_text().replace("collector: local", "collector: ray")
    config.write_text(text.replace("ray_address: null", "ray_address: auto"))
    with pytest.raises(InputError, match="joins the Ray cluster at auto"):
        corral.Trainer.resume(tmp_path / "run")
