"""The same drive here and in Rustoracer, which a policy must not be able to tell apart."""

import numpy as np
import pytest

from corral.sims.racer.env import RacerEnv, RacerVectorEnv
from tests.sims.racer.test_driving import pursue

rustoracer = pytest.importorskip("rustoracerpy.env")


def test_a_drive_matches_rustoracers(shared_maps):
    berlin = shared_maps / "f1tenth_gym" / "berlin.yaml"
    theirs = rustoracer.RustoracerEnv(str(berlin), 1, 10_000, None)  # nominal until its first reset
    ours = RacerEnv(berlin, randomization=0, induced_side_force=0.027825)
    their_seen, *_, info = theirs.step(np.zeros((1, 2)))
    ours.reset(seed=0, options={"pose": info["state"][0, :3]})
    range_errors = []
    for _ in range(240):
        action = pursue(their_seen, 3.0)
        their_seen, _, their_crash, _, their_info = theirs.step(action)
        seen, _, crash, _, info = ours.step(action[0])
        assert not crash
        assert not their_crash[0]
        assert info["state"] == pytest.approx(their_info["state"][0], abs=5e-3)
        range_errors.append(np.abs(seen - their_seen[0])[:108])
    assert np.median(range_errors) < 0.06


def test_a_lap_earns_what_it_does_in_rustoracer(shared_maps):
    """Over a whole lap, because the two centrelines share progress out differently within one."""
    berlin = shared_maps / "f1tenth_gym" / "berlin.yaml"
    returns = []
    for envs in RacerVectorEnv(8, berlin), rustoracer.RustoracerEnv(str(berlin), 8, 10_000, None):
        seen, total = envs.reset(seed=0)[0], 0.0
        for _ in range(1400):
            seen, rewards, *_ = envs.step(pursue(seen, 3.0))
            total += rewards.mean()
        returns.append(total)
    assert returns[0] == pytest.approx(returns[1], rel=0.03)
