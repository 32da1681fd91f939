"""Everything that the checker can find, and the cure for each."""

from typing import NamedTuple

CURES = {
    "error": "Mend the simulator where the message points. Nothing after this was checked.",
    "api": "reset returns (observation, info), and step (observation, reward, terminated, truncated, info).",
    "space": "Encode it as arrays of a fixed shape, in the simulator or in a wrapper.",
    "shape": "Return arrays with the keys and shapes of the observation space, or change the space.",
    "dtype": "Convert the observation with astype, or declare the space with the dtype that it has.",
    "bounds": "Clip the observation, or widen the space. Bounds may be infinite.",
    "nan": "Look for a division by zero or unstable physics. End the episode before values blow up.",
    "reward": "Return one finite number for each env.",
    "reused-arrays": "Return a copy. Corral makes its own, but other tools store what they are given.",
    "seed": "Call super().reset(seed=seed), draw only from self.np_random, and reset all state in reset.",
    "never-ends": "Return truncated=True at a time limit, or add gymnasium.wrappers.TimeLimit.",
    "time-limit": "At a time limit, return terminated=False and truncated=True. Learners then bootstrap. "
    "If the task truly ends there, pass --allow time-limit.",
    "reset-rule": 'Set metadata["autoreset_mode"] to its rule, or give Corral source_autoreset.',
    "final-observation": 'Put each ending episode\'s last observation in info["final_obs"].',
    "action-bounds": "Give the action space finite bounds, so that actions can be scaled to it.",
    "render": 'With render_mode="rgb_array", return a uint8 array of shape (height, width, 3) from render.',
}


class Finding(NamedTuple):
    name: str
    problem: str
    is_fault: bool = True  # otherwise a warning: the simulator may be sound
    own_cure: str | None = None

    @property
    def cure(self) -> str:
        return self.own_cure or CURES[self.name]


class UncheckableError(Exception):
    """A fault after which the simulator cannot be stepped."""

    def __init__(self, name: str, problem: str) -> None:
        super().__init__(problem)
        self.finding = Finding(name, problem)
