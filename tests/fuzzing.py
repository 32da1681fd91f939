"""Feeds our readers altered files, under caps on time and memory: python -m tests.fuzzing [ROUNDS [SEED]]

Each file must give a result or a `CorralError` of a few lines. It prints what did neither.
"""

import copy
import io
import json
import logging
import random
import resource
import sys
import tempfile
import time
import traceback
import warnings
import zipfile
from pathlib import Path

import psutil
import yaml

import corral
from corral.integrations.sb3.importing import import_sb3
from corral.nn.tensor_files import read_tensors, write_tensors
from corral.runs.config import Config
from corral.runs.storage.policy_file import VERSION
from corral.sims.racer.tracks import load_track
from corral.sims.tiles.level import Level
from corral.training.config_files import read_config_file
from corral.tuning.space_files import parse_space, read_space
from tests.sims.racer.tracks.hard_maps import ring, write_map

FIXTURES = Path(__file__).parent / "fixtures"
CPU_SECONDS, SPARE_BYTES = 20, 3 * 2**30
ODD = [None, True, -1, 0, 1, 0.5, 2**31, 10**30, -(10**400), 1e308, float("nan"), float("inf"), "", "x", "\0", "1e999"]
ODD += [[], {}, [[]], [None], [-1, 2**40], {"x": 1}, {"1": [{}]}, "x" * 10_000, [0] * 10_000]
ZOO = {"policy": "MlpPolicy", "n_timesteps": 1e5, "train_freq": [4, "step"], "normalize": "dict(norm_obs=True)"}
ZOO |= {"policy_kwargs": "dict(net_arch=[8])", "env_wrapper": [{"a.B": {"c": 1}}], "env_kwargs": {"d": 1}}


def altered_data(data, chance):
    """A copy with one value, at any depth, replaced or removed."""
    data = part = copy.deepcopy(data)
    while True:
        key = chance.choice(list(part) if isinstance(part, dict) else range(len(part)))
        if isinstance(part[key], dict | list) and part[key] and chance.random() < 0.8:
            part = part[key]
        elif chance.random() < 0.15:
            del part[key]
            return data
        else:
            part[key] = chance.choice(ODD)
            return data


def altered_bytes(data, chance):
    start = chance.randrange(len(data) if chance.random() < 0.5 else min(len(data), 200))
    inserted = chance.choice([b"", chance.randbytes(1), chance.randbytes(4), b"\xff" * 4, b"9" * 9, data[start:][:50]])
    return data[:start] + inserted + data[start + chance.choice([0, 1, len(inserted), 30, len(data)]) :]


def text_format(path, dump):
    original = path.read_bytes()
    return lambda chance: dump(altered_data(yaml.safe_load(original), chance)).encode()


def policy_header(path, scratch):
    header, arrays = read_tensors(path, "policy", VERSION)

    def alter(chance):  # with a checksum that matches
        write_tensors(scratch, "policy", VERSION, altered_data(header, chance), arrays)
        return scratch.read_bytes()

    return alter


def zip_member(path):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in ("data", "policy.pth")}

    def alter(chance):
        changed = {"data": json.dumps(altered_data(json.loads(members["data"]), chance))}
        changed = chance.choice([changed, {"policy.pth": altered_bytes(members["policy.pth"], chance)}])
        with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
            for name, data in (members | changed).items():
                archive.writestr(name, data)
        return buffer.getvalue()

    return alter


def subjects(folder):
    """For each format a sound file, its reader, and a way to alter it that leaves it well formed."""
    import stable_baselines3

    def copied(name, data):
        (folder / name).write_bytes(data)
        return folder / name

    def settings(path):
        return Config.parse(read_config_file(path))

    config = copied("settings.yaml", (FIXTURES / "run-ppo-1/config.yaml").read_bytes())
    yield config, settings, text_format(config, yaml.safe_dump)
    zoo = copied("sac.yml", yaml.safe_dump({"Pendulum-v1": ZOO}).encode())
    yield zoo, settings, text_format(zoo, yaml.safe_dump)
    ranges = copied("ranges.yaml", b"gamma: {low: 0.9, high: 0.99}\nn_steps: [8, 16]\n")
    yield ranges, lambda path: parse_space(read_space(path), "ppo", "ranges"), text_format(ranges, yaml.safe_dump)
    level = copied("level.json", (FIXTURES / "tile-level-1.json").read_bytes())
    yield level, Level.load, text_format(level, json.dumps)

    track = write_map(folder, ring())
    yield track, load_track, text_format(track, yaml.safe_dump)
    yield folder / "map.png", lambda _: load_track(track), None
    line = copied("line.csv", "\n".join(f"{x},{y}" for x, y in load_track(track).centerline[::8]).encode())
    yield line, lambda path: load_track(track, centerline=path), None

    for algo in ("ppo", "dqn", "sac"):
        policy = copied(f"{algo}.safetensors", (FIXTURES / f"run-{algo}-1/policy.safetensors").read_bytes())
        yield policy, corral.load, policy_header(policy, folder / "scratch")
        env = "Pendulum-v1" if algo == "sac" else "CartPole-v1"
        model = getattr(stable_baselines3, algo.upper())("MlpPolicy", env, seed=0, policy_kwargs={"net_arch": [4]})
        model.save(folder / f"{algo}.zip")
        yield folder / f"{algo}.zip", import_sb3, zip_member(folder / f"{algo}.zip")


def fault_in(read, path):
    started = time.process_time()
    try:
        read(path)
    except corral.CorralError as error:
        if not 0 < len(str(error).splitlines()) <= 2:
            return f"an error of many lines: {error}"
    except Exception:
        return traceback.format_exc(limit=-3)[-900:]
    return f"took over {CPU_SECONDS} s" if time.process_time() - started > CPU_SECONDS else None


def main(rounds=20, seed=0):
    logging.disable()
    warnings.simplefilter("ignore")
    faults = 0
    with tempfile.TemporaryDirectory() as folder:
        for path, read, alter_within in subjects(Path(folder)):
            read(path)
            original, chance = path.read_bytes(), random.Random(f"{seed} {path.name}")
            resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + SPARE_BYTES, -1))
            for index in range(rounds):
                path.write_bytes(
                    alter_within(chance) if alter_within and index % 3 else altered_bytes(original, chance)
                )
                if fault := fault_in(read, path):
                    faults += 1
                    print(f"{path.name}, round {index}: {fault}", flush=True)
            path.write_bytes(original)
    print(f"{faults} faults")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
