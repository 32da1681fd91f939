import numpy as np
import pytest

from corral.sims.racer.env import RacerVectorEnv


@pytest.mark.parametrize("car", [{}, {"mass": 12}, {"wheel_radius": 0.1}])
def test_a_car_with_massless_wheels_pulls_away_as_it_is_told_to(car):
    envs = RacerVectorEnv(1, wheel_inertia=1e-6, randomization=0, **car)
    envs.reset(seed=0)
    speeds = [envs.step(np.float32([[0, 0.5]]))[0][0, 108] for _ in range(20)]
    assert speeds[-1] == pytest.approx(0.5 * 9.51 * 20 / 60, rel=0.06)
