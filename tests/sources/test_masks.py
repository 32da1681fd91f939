import pytest
from gymnasium import spaces

from corral.core.errors import InputError
from corral.sources.masks import ExposeActionMask
from tests.envs import Counter


def masked(actions, mask):
    env = Counter(1)
    env.action_space, env.action_masks = actions, lambda: mask
    return ExposeActionMask(env)


@pytest.mark.parametrize("mask", [[0, 1, 1, 0, 1], [[0, 1], [1, 0, 1]], ([False, True], [0.5, 0, 256])])
def test_a_mask_may_be_flat_or_have_a_part_for_each_choice(mask):
    assert masked(spaces.MultiDiscrete([2, 3]), mask).reset()[0]["action_mask"].tolist() == [0, 1, 1, 0, 1]


def test_a_mask_that_does_not_fit_the_actions_is_refused():
    with pytest.raises(InputError, match=r"1 entries.*need 3"):
        masked(spaces.Discrete(3), [1]).reset()
    with pytest.raises(InputError, match="discrete actions"):
        masked(spaces.Box(0, 1, (1,)), [1])


def test_an_episodes_last_step_needs_no_mask():
    env = masked(spaces.Discrete(2), None)
    env.unwrapped.reset()
    assert env.step(0)[0]["action_mask"].all()
