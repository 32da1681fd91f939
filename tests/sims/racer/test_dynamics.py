"""The car against CommonRoad's reference implementation."""

import numpy as np
import pytest

from corral.sims.racer.env import RacerEnv
from corral.sims.racer.records import RANDOMIZED
from tests.sims.racer.test_driving import arena, with_state

drift_model = pytest.importorskip("vehiclemodels.vehicle_dynamics_std").vehicle_dynamics_std
parameters_vehicle2 = pytest.importorskip("vehiclemodels.parameters_vehicle2").parameters_vehicle2

ORACLE_ORDER = ("x", "y", "steering", "speed", "heading", "yaw_rate", "slip", "front_spin", "rear_spin")


def oracle_parameters(state):
    car, p = {name: float(state[name][0]) for name in RANDOMIZED}, parameters_vehicle2()
    p.a, p.b, p.h_s, p.m, p.I_z, p.R_w, p.I_y_w, p.longitudinal.a_max, friction, stiffness = car.values()
    p.T_sb, p.T_se = 0.6, 0.3
    p.tire.p_dx1, p.tire.p_dy1 = p.tire.p_dx1 * friction, p.tire.p_dy1 * friction
    p.tire.p_kx1, p.tire.p_ky1 = 5.42 * stiffness, -5.33 * stiffness
    p.steering.min, p.steering.max, p.steering.v_min, p.steering.v_max = -0.5236, 0.5236, -3.2, 3.2
    p.longitudinal.v_min, p.longitudinal.v_max, p.longitudinal.v_switch = -5, 20, 1e9
    return p


def oracle_step(x, action, p):
    def rates(x):
        drag = np.eye(9)[3] * 0.00735 * x[3] * abs(x[3]) / p.m
        return np.array(drift_model(list(x), [3.2 * action[0], p.longitudinal.a_max * action[1]], p)) - drag

    for _ in range(6):
        k1 = rates(x)
        k2 = rates(x + k1 / 720)
        k3 = rates(x + k2 / 720)
        x = x + (k1 + 2 * k2 + 2 * k3 + rates(x + k3 / 360)) / 2160
        x[2], x[7:] = np.clip(x[2], -0.5236, 0.5236), np.maximum(x[7:], 0)
    return x


MANOEUVRES = {  # starting speed, the action at each step, and the least slip angle that it must reach
    "launch": (0, lambda step: (0, 1), 0),
    "weave from rest": (0, lambda step: (0.6 * np.cos(step / 8), 0.6), 0),
    "reverse": (0, lambda step: (0.05, -0.3), 0),
    "brake": (9, lambda step: (0.02, -0.8), 0),
    "power slide": (8, lambda step: (1 if step < 8 else -0.2, 1), 0.2),
    "flick under braking": (14, lambda step: (np.sign(np.cos(step / 9)), -0.4), 0.3),
}


@pytest.mark.parametrize("randomization", [0, 0.2])
@pytest.mark.parametrize("name", MANOEUVRES)
def test_the_car_follows_the_oracle(name, randomization):
    speed, action_at, least_slip = MANOEUVRES[name]
    env = RacerEnv(arena(), randomization=randomization, front_brake_share=0.6, front_drive_share=0.3)
    env.reset(seed=3, options={"pose": (20, 30, 0.3)})
    spin = speed / env.get_state()["wheel_radius"][0]
    state = with_state(env, speed=speed, front_spin=spin, rear_spin=spin)
    p, expected = oracle_parameters(state), np.array([state[field][0] for field in ORACLE_ORDER])
    slips = []
    for step in range(75):
        *_, crashed, _, info = env.step(np.array(action_at(step)))
        expected = oracle_step(expected, action_at(step), p)
        error = info["state"] - expected[[0, 1, 4, 3, 2, 5, 6]]
        error[[2, 6]] = np.angle(np.exp(1j * error[[2, 6]]))
        assert not crashed
        assert np.abs(error).max() < 2e-3, (step, error)
        slips.append(abs(expected[6]))
    assert max(slips) >= least_slip
