import functools

import pytest

from corral.core.errors import SimulatorError
from tests.engine.worlds import Draws
from tests.integrations.ray.test_collector import ON_RAY
from tests.tasks import trainer_for

pytestmark = pytest.mark.usefixtures("cluster")


def test_a_list_of_factories_is_dealt_out_in_order_and_builds_what_it_does_locally():
    factories = [functools.partial(Draws, reseeds) for reseeds in (0, 1)]
    settings = {"n_envs": 2, "backend": "inline"}
    with trainer_for(factories, **settings) as local, trainer_for(factories, **settings, **ON_RAY) as ray:
        assert ray.envs.get_attr("reseeds") == (0, 1)
        assert ray.collect(8).observations.tolist() == local.collect(8).observations.tolist()
        with pytest.raises(SimulatorError, match=r"Ray worker 1: Draws \(env 1\)"):
            ray.envs.call("observe", "too much", indices=1)
