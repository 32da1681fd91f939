"""Every way to name an env, and the mistakes that people make in it."""

import sys

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv

import corral
from corral.core.errors import InputError, SimulatorError
from corral.envs.resolve import is_instance
from tests.envs import Counter


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path / "unused")  # so that sys.path is put back
    (tmp_path / "neighbour.py").write_text("from tests.envs import Counter\n")
    (tmp_path / "my_sim.py").write_text(
        "import gymnasium\nfrom neighbour import Counter\nclass Sim(Counter): pass\n"
        "if 'Sim-v0' not in gymnasium.registry: gymnasium.register('Sim-v0', Sim)\n"
    )
    (tmp_path / "broken.py").write_text("import no_such_dependency\n")
    yield
    gymnasium.registry.pop("Sim-v0", None)
    sys.modules.pop("my_sim", None)


@pytest.mark.parametrize("name", ["my_sim:Sim-v0", "my_sim.py:Sim", "my_sim:Sim", "my_sim.py:Sim-v0"])
def test_names_work_here_and_in_a_worker(name, project):
    with corral.make(name, 2, env_kwargs={"limit": 5}, workers=1) as envs:
        assert (envs.name, envs.get_attr("limit"), envs.render_fps) == (name, (5, 5), 20)


def test_an_instance_brings_its_own_count_and_stays_open():
    source = SyncVectorEnv([Counter] * 3)
    with corral.make(source) as envs:
        assert envs.num_envs == 3
    assert not source.closed
    assert [is_instance(env) for env in (source, Counter(), Counter, "CartPole-v1")] == [1, 1, 0, 0]


def test_envs_that_were_made_already_are_borrowed():
    with corral.make(Counter, 2) as envs:
        corral.make(envs).close()
        assert envs.reset()[0].shape == (2, 1)


def test_wrappers_apply_in_order_and_see_the_time_limit():
    wrappers = [
        {"gymnasium.wrappers.FrameStackObservation": {"stack_size": 2}},
        "gymnasium.wrappers.FlattenObservation",
        gymnasium.wrappers.RecordEpisodeStatistics,
    ]
    with corral.make("CartPole-v1", wrappers=wrappers, env_kwargs={"max_episode_steps": 2}) as envs:
        assert envs.reset()[0].shape == (1, 8)
        envs.step([0])
        assert envs.step([0])[4]["final_info"]["episode"]["l"] == 2


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        ("Cartpole-v1", {}, "Did you mean 'CartPole-v1'"),
        ("LunarLander-v2", {}, "Did you mean 'LunarLander-v3'"),
        ("nowhere:Thing", {}, "no module 'nowhere'"),
        ("my_sim.py", {}, "my_sim.py:MyEnv"),
        ("mysim.py:Sim", {}, "Did you mean 'my_sim.py'"),
        ("my_sim.py:sim", {}, "Did you mean 'Sim'"),
        (Counter, {"env_kwargs": {"limt": 1}}, "Did you mean 'limit'"),
        ("Pendulum-v1", {"env_kwargs": {"gravity": 1}}, "takes no argument 'gravity'"),
        ("tests.engine.toys:Slow", {}, "needs 'seconds'"),
        (lambda: 3, {}, "not an env"),
        (3, {}, "not 3"),
        (Counter(), {"n_envs": 2}, "comes with 1"),
        (Counter(), {"backend": "process"}, "live env"),
        (Counter, {"n_envs": 0}, "n_envs must be"),
        (Counter, {"seed": -1}, "seed must be"),
        (Counter, {"backend": "proces"}, "Did you mean 'process'"),
        (Counter, {"backend": "inline", "step_timeout": 1}, "needs worker processes"),
        (Counter, {"source_autoreset": "later"}, "source_autoreset must be"),
        (Counter, {"wrappers": ["gymnasium.wrappers.Timelimit"]}, "Did you mean 'TimeLimit'"),
        ("tests.engine.toys:BatchedCounter", {"wrappers": [gymnasium.wrappers.ClipAction]}, "single envs"),
        ("Pendulum-v1", {"vector_entry_point": True}, "no vector entry point"),
    ],
)
def test_mistakes_are_named(env, options, message, project):
    with pytest.raises(InputError, match=message):
        corral.make(env, **options)


def test_a_file_that_fails_to_import_shows_its_own_error(project):
    with pytest.raises(SimulatorError, match=r"broken\.py raised ModuleNotFoundError.*no_such_dependency"):
        corral.make("broken.py:Sim")


def test_rustoracer_needs_no_adapter(shared_maps):
    pytest.importorskip("rustoracerpy")
    kwargs = {"yaml": str(shared_maps / "f1tenth_gym" / "berlin.yaml"), "max_steps": 5}
    with corral.make("rustoracerpy.env:RustoracerEnv", 2, seed=0, env_kwargs=kwargs) as envs:
        envs.reset()
        for _ in range(10):
            envs.step(np.zeros((2, 2)))
        assert [episode.length for episode in envs.pop_episodes()] == [5] * 4
        assert not envs.buffers.has_final.any()


def test_a_factory_that_gives_one_env_again_and_again_is_refused():
    env = Counter()
    with pytest.raises(InputError, match="gives the same env each time"):
        corral.make(lambda: gymnasium.wrappers.TimeLimit(env, 5), 2, backend="inline")


def test_a_script_that_names_itself_is_refused_before_it_multiplies(project, tmp_path):
    text = "import corral\nfrom tests.envs import Counter\ncorral.make('selfish.py:Counter', backend='inline')\n"
    (tmp_path / "selfish.py").write_text(text)
    with pytest.raises(InputError, match="names itself as an env"):
        corral.make("selfish.py:Counter")


def test_envs_that_are_open_already_do_not_ignore_a_request_for_restarts():
    with corral.make(Counter, wrappers=None) as envs, pytest.raises(InputError, match="it is a live env"):
        corral.make(envs, max_restarts=3)


def test_a_constructors_traceback_holds_only_the_simulators_frames():
    with pytest.raises(SimulatorError) as caught:
        corral.make(lambda: Counter(1 / 0))
    assert str(caught.value).count('File "') == 1
