import pytest

from tests.data.test_hindsight import drawn
from tests.tasks import replaying

pytestmark = pytest.mark.usefixtures("cluster")


def test_infos_come_back_from_rays_workers():
    settings = {"hindsight": "future", "copy_info_dict": True, "train_freq": 10, "collector": "ray", "ray_workers": 1}
    with replaying("tests.data.test_hindsight:reading_info", "dqn", **settings) as trainer:
        achieved, desired, batch = drawn(trainer.learn(40))
    assert set((batch.rewards + batch.actions[:, 0])[achieved == desired]) == {-2}
