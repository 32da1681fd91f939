import pytest

from corral.curricula import Evolver
from tests.curricula.helpers import evolver, lines, weights
from tests.curricula.ladder import payout

pytestmark = pytest.mark.usefixtures("cluster")


def test_levels_evolve_on_ray_as_they_do_here_and_resume_with_overlap(tmp_path):
    on_ray = {"collector": "ray", "ray_workers": 2, "ray_cpus": 0.5}
    settings = {"levels_at_once": 3, "eval_every": 160}  # one level's envs are on both workers
    with (
        evolver("accel", out=tmp_path / "here", n_envs=6, **settings) as here,
        evolver("accel", out=tmp_path / "ray", n_envs=6, **settings, **on_ray) as there,
    ):
        assert weights(here.learn(480)) == weights(there.learn(480))
    assert lines(tmp_path / "here") == lines(tmp_path / "ray")
    with Evolver.resume(tmp_path / "ray", verbose=False, ray_workers=1, ray_overlap=True) as resumed:
        resumed.learn(480)
    kept = lines(tmp_path / "ray")
    assert len(kept) > len(lines(tmp_path / "here"))
    assert [one["reward"] for one in kept] == pytest.approx([payout(one["level"]) for one in kept])
