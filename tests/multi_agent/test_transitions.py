"""What a learner gets from agents that wait, join late and die early."""

import numpy as np
import pytest

import corral
from corral.envs.engine.envs import Envs
from corral.envs.multi_agent.views import AgentViews
from corral.runs.multi_agent.acting import Acting, Contestant
from corral.runs.multi_agent.seats import AT_RANDOM, LATEST, Seats
from tests.multi_agent.games import Alternate, Shifts, Tricks


def transitions(joint, agents, sides, steps, opponent=LATEST):
    """For each row, its valid steps: the observation, the reward, and how it ended with which last observation."""
    seats = Seats(joint, agents, sides)
    seats.acting = Acting(AgentViews(joint), [Contestant("random")] * 2, np.random.default_rng(0))
    seats.draw_opponents = lambda count: np.full(count, opponent)
    envs, buffers = Envs(seats), seats.buffers
    envs.reset_in_place([0] * envs.num_envs)
    leaves = dict(zip((leaf.name for leaf in envs.observation_layout.leaves), range(2), strict=False))
    seen, rows = leaves.get("observation", 0), [[] for _ in range(envs.num_envs)]
    for _ in range(steps):
        before = buffers.observations[seen][:, 0].tolist()
        buffers.actions[0][:] = buffers.observations[leaves["action_mask"]].argmax(1) if len(leaves) > 1 else 0
        envs.step_in_place()
        for row in np.flatnonzero(buffers.valid):
            ending = "terminated" if buffers.terminated[row] else "truncated" if buffers.truncated[row] else None
            last = (ending, buffers.final_observations[seen][row, 0]) if ending else ()
            rows[row].append((before[row], buffers.rewards[row], *last))
    return rows


FIRST = [(0, 1 + 200), (2, 3 + 400), (4, 5, "terminated", 5)]
SECOND = [(1, 2 + 300), (3, 4 + 500, "terminated", 5)]  # the 100 before its first move belongs to no action


@pytest.mark.parametrize(("agent", "expected"), [("player_0", FIRST * 2), ("player_1", SECOND * 3)])
def test_a_reward_during_the_others_move_goes_to_the_move_before(agent, expected):
    with corral.make(Alternate, 1) as joint:
        assert transitions(joint, [agent], [["player_0"], ["player_1"]], 6) == [expected]


@pytest.mark.parametrize("backend", ["inline", "process"])
def test_games_at_different_moves_wait_for_each_other(backend):
    with corral.make(Alternate, 4, backend=backend) as joint:
        rows = transitions(joint, Alternate.possible_agents, [["player_0"], ["player_1"]], 20)
    for row in rows:
        assert len(row) == 20
        while row:
            game = FIRST if row[0][0] == 0 else SECOND
            assert row[: len(game)] == game[: len(row)]
            row = row[len(game) :]


def test_an_agent_that_leaves_without_a_last_turn_keeps_its_reward():
    with corral.make(Tricks, 1, env_kwargs={"other_teams": 1, "moves": 5}) as joint:
        (row,) = transitions(joint, ["player_0"], [Tricks.possible_agents], 2)
    assert (row[1][0], abs(row[1][1]), row[1][2]) == (4, 1, "terminated")


def test_agents_that_join_late_or_die_early_have_only_their_own_steps():
    with corral.make(Shifts, 1) as joint:
        early, late = transitions(joint, Shifts.possible_agents, [Shifts.possible_agents], 8)
    assert early == [(0, 1), (1, 2, "terminated", 2)] * 2
    assert late == [(12, 3), (13, 4, "truncated", 14)] * 2


@pytest.mark.parametrize(("opponent", "learners"), [(LATEST, 2), (AT_RANDOM, 1)])
def test_only_a_game_against_its_latest_self_teaches_from_both_sides(opponent, learners):
    expected = [[(0, 1), (1, 2, "terminated", 2)], [(12, 3), (13, 4, "truncated", 14)]]
    with corral.make(Shifts, 1) as joint:
        rows = transitions(joint, Shifts.possible_agents, [["worker_0"], ["worker_1"]], 4, opponent)
    assert [row in ([], own) for row, own in zip(rows, expected, strict=True)] == [True, True]
    assert sum(map(bool, rows)) == learners
