"""The manual is true: on every page, snippets and commands run briefly, or are at least understood."""

import functools
import re
import runpy
import shlex
import shutil
import sys

import gymnasium
import numpy as np
import pytest
import typer

import corral
from corral.algorithms.registry import find_algorithm
from corral.cli.app import build_app
from corral.cli.options import parse_count, parse_pairs
from corral.curricula.evolver import split_settings
from corral.runs.config import Config
from corral.runs.evaluation import MAX_EPISODE_STEPS
from corral.runs.playing import BasePlayer
from tests.conftest import REPOSITORY
from tests.sims.racer.tracks.hard_maps import ring, write_map

DOCS = REPOSITORY / "docs"
PAGES = [REPOSITORY / "README.md", *sorted(DOCS.glob("*.md"))]
TUTORIAL = DOCS / "tutorial.md"  # it has a test of its own, in which the policies learn
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)

# These need a cluster, a server, an account, a GPU, a display, another package or many seconds.
NOT_RUN = re.compile(
    r"collector=.?ray|rllib|rpc://|exec:|wandb=|cuda|corral (serve|play|search|export|bench)|runs/tuned"
    r"|--seeds|hyperparams/|gymnasium_robotics|SubprocVecEnv|onnxruntime"
)
SIMULATOR = (REPOSITORY / "examples/own_simulator.py").read_text() + "Maze = MySim = Dock\n"
TINY = {"n_envs": 2, "backend": "inline", "encoder": "auto", "eval_every": 0, "verbose": False}


def blocks(page, languages):
    """The language and the text of each fenced block."""
    return re.findall(rf"^```({languages})\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def commands_in(block):
    lines = re.findall(r"^(?:\$ )?(corral .*)", block.replace("\\\n", ""), re.MULTILINE)
    return [[word for word in shlex.split(line, comments=True)[1:] if word != "&"] for line in lines]


@functools.cache
def commands():
    return typer.main.get_command(build_app()).commands


def understand(name, *arguments):
    given = commands()[name].make_context(name, list(arguments)).params
    parse_pairs(given.get("env_args"), "--env-arg")
    parse_count(given.get("steps") or "1", "--steps")
    settings = parse_pairs(given.get("settings"), "--set") | {"time_limit": given.get("time")}
    Config.parse(split_settings(settings)[1] if name == "evolve" else settings).check_collector()


@pytest.fixture(scope="module")
def readers_files(tmp_path_factory):
    """What the manual supposes that its reader has."""
    folder = tmp_path_factory.mktemp("reader")
    write_map(folder, ring()).rename(folder / "berlin.yaml")
    for name in ("sim.py", "my_sim.py"):
        (folder / name).write_text(SIMULATOR)
    shutil.copytree(REPOSITORY / "examples", folder / "examples")
    with corral.Trainer("CartPole-v1", n_steps=8, out=folder / "some-run", **TINY) as trainer:
        trainer.learn(1)
    return folder


@pytest.fixture
def briefly(readers_files, tmp_path, monkeypatch):
    """A reader's folder, in which training ends after one small rollout and an episode after three steps."""
    shutil.copytree(readers_files, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path / "unused")  # so that sys.path is put back
    start, learn, step = corral.Trainer.__init__, corral.Trainer.learn, BasePlayer.step

    def start_small(self, env, algo=None, **settings):
        small = {"buffer_size": 100} if find_algorithm(algo).off_policy else {"n_steps": 8, "batch_size": 16}
        small = small if find_algorithm(algo).learns_from_envs else {}
        if isinstance(self, corral.curricula.Evolver):
            small |= {"round_steps": 1, "max_round_steps": 8, "levels_at_once": 1, "eval_episodes": 2}
        start(self, env, algo, **TINY | settings | small)

    def hurry(self, *arguments, **options):
        numbers = step(self, *arguments, **options)
        self.steps += MAX_EPISODE_STEPS // 3
        return numbers

    monkeypatch.setattr(corral.Trainer, "__init__", start_small)
    monkeypatch.setattr(corral.Trainer, "learn", lambda self, steps=None, time=None: learn(self, 1))
    monkeypatch.setattr("corral.algorithms.bc._MOST_UPDATES", 1)
    monkeypatch.setattr(BasePlayer, "step", hurry)
    yield
    for name in ("sim", "my_sim"):  # other tests have modules of these names
        sys.modules.pop(name, None)


def bring_what_is_named(text, folder, monkeypatch):
    """Runs from other pages, and SB3's files."""
    for run in re.findall(r"(?<!--out )(?<!out=\")\b(runs/[\w*-]+)", text):
        if not (folder / run).exists() and f'out="{run}"' not in text:
            shutil.copytree(folder / "some-run", folder / run)
    if "stable_baselines3" in text or "lander.zip" in text:
        sb3 = pytest.importorskip("stable_baselines3")
        from stable_baselines3.common.env_util import make_vec_env
        from stable_baselines3.common.vec_env import VecNormalize

        envs = VecNormalize(make_vec_env("LunarLander-v3"))
        sb3.PPO("MlpPolicy", envs).save("lander.zip")
        envs.save("vecnormalize.pkl")
        monkeypatch.setattr(sb3.PPO, "learn", lambda self, steps: self.predict(self.env.reset()))


@pytest.mark.parametrize("page", [page for page in PAGES if page != TUTORIAL], ids=lambda page: page.name)
def test_a_pages_snippets_and_commands_work(page, briefly, tmp_path, monkeypatch):
    names = {"__name__": "snippet", "corral": corral, "gymnasium": gymnasium, "np": np}
    for language, block in blocks(page, "python|sh|bash|console"):
        if language == "python":
            code = compile(block, page.name, "exec")
            assert set(re.findall(r"\bcorral\.(\w+)\(", block)) <= set(corral.__all__)
            if not NOT_RUN.search(block):
                bring_what_is_named(block, tmp_path, monkeypatch)
                exec(code, names)
        for arguments in commands_in(block):
            understand(*arguments)
            if not NOT_RUN.search(line := " ".join(["corral", *arguments])):
                bring_what_is_named(line, tmp_path, monkeypatch)
                short = {"video": ["--length", "2"], "check": ["--seconds", "0.5"]}.get(arguments[0], [])
                assert not build_app()([*arguments, *short], standalone_mode=False), line


@each_page
def test_commands_and_settings_in_the_text_exist(page):
    every_flag = {
        flag for one in commands().values() for option in one.params for flag in option.opts + option.secondary_opts
    }
    for span in re.findall(r"`([^`]+)`", re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)):
        flags = set(re.findall(r"(?<!\S)--[a-z][a-z-]+", span))
        if command := re.match(r"corral\s+([a-z]+)", span):
            options = commands()[command[1]].params
            assert flags <= {flag for option in options for flag in option.opts + option.secondary_opts}, span
        elif span.startswith("--") and page.name != "benchmarks.md":  # the benchmarks have flags of their own
            assert flags <= every_flag, span
        split_settings(dict.fromkeys(set(re.findall(r"--set (\w+)=", span)) - {"name", "key"}))


def test_the_yaml_examples_are_read(tmp_path):
    pytest.importorskip("optuna")
    from corral.tuning.space_files import parse_space, read_space

    for name in ("config-files", "search"):
        (tmp_path / name).write_text(blocks(DOCS / f"{name}.md", "yaml")[0][1])
    assert Config.parse(corral.read_config_file(tmp_path / "config-files", None)).total_steps == 2_000_000
    assert parse_space(read_space(tmp_path / "search"), "ppo", "search.md")


def test_the_readmes_scores_are_those_that_were_measured():
    mean_share = runpy.run_path(str(DOCS / "draw_scores.py"))["mean_share"]
    measured = [mean_share("corral", "fourteen"), mean_share("sb3-ppo", "fourteen"), mean_share("corral", "held-out")]
    shown = re.findall(r"\| \**(0\.\d\d)\b", (REPOSITORY / "README.md").read_text())
    assert shown == [f"{share:.2f}" for share in measured]


def test_the_settings_page_is_current():
    assert (DOCS / "settings.md").read_text() == runpy.run_path(str(DOCS / "generate_settings.py"))["page"]()


@each_page
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings], path
