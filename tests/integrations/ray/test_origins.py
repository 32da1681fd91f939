"""Observations far from zero, and an env's normaliser, on Ray."""

import pytest
import torch

from tests.tasks import distant_sign, trainer_for, weights

pytestmark = pytest.mark.usefixtures("cluster")


def test_workers_store_the_frames_that_a_local_run_does():
    settings = {"frame_stack": 2}
    with (
        trainer_for(distant_sign, **settings) as local,
        trainer_for(distant_sign, collector="ray", ray_workers=1, ray_cpus=0.5, **settings) as ray,
    ):
        assert torch.equal(weights(local.learn(128)), weights(ray.learn(128)))
        assert float(ray.policy.preprocessor.origins) == pytest.approx(1e8, abs=1)
