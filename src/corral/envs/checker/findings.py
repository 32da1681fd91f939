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
    "global-random": "Corral gives each env a seeded state of its own. For other tools, draw only from self.np_random.",
    "shared-world": "Keep all state in the instance, as with a PyBullet client of its own. Until then Corral gives "
    "each copy its own process, which is slower.",
    "one-instance": "Corral gives each copy its own process.",
    "running-statistics": "Take the wrapper off, as Corral normalises by itself and keeps the statistics in the "
    "policy file. If it adds noise, draw that from self.np_random.",
    "state": "Let get_state return all that later steps depend on, as a dict of arrays or plain data, and let "
    "set_state put all of it back.",
    "action-mask": "Give a 0 or 1 for each option, in the order of the action space. Allow at least one, or end the "
    "episode.",
    "changed-action": "Copy the action first. Corral passes a copy, but other tools store the one that they pass.",
    "compute-reward": "Pay exactly compute_reward(achieved_goal, desired_goal, info). Hindsight stops at this.",
    "outliers": "Corral keeps such values from spoiling its running statistics. If one is a glitch, mend it there.",
    "precision": "Corral subtracts the offset from a float64 or an integer that it normalises. A float32 has lost "
    "the detail already, so subtract it in the simulator.",
    "blank-observation": "See that its camera draws without a window too.",
    "metrics": "Put single numbers under plain names in a dict, info['episode_metrics']. NaN means not applicable.",
    "never-ends": "Return truncated=True at a time limit, or add gymnasium.wrappers.TimeLimit.",
    "incomplete-reset": "In reset, also clear what ends an episode, such as the step counter or a done flag.",
    "time-limit": "At a time limit, return terminated=False and truncated=True. Learners then bootstrap. "
    "If the task truly ends there, pass --allow time-limit.",
    "reset-rule": 'Set metadata["autoreset_mode"] to its rule, or give Corral source_autoreset.',
    "final-observation": 'Put each ending episode\'s last observation in info["final_obs"].',
    "action-bounds": "Give the action space finite bounds, so that actions can be scaled to it.",
    "render": 'With render_mode="rgb_array", return a uint8 array of shape (height, width, 3) from render.',
}


class CheckFinding(NamedTuple):
    name: str
    problem: str
    is_fault: bool = True  # otherwise a warning: the simulator may be sound
    own_cure: str | None = None

    @property
    def cure(self) -> str:
        return self.own_cure or CURES[self.name]


class UncheckableError(Exception):
    """A fault after which the simulator cannot be stepped."""

    def __init__(self, name: str, problem: str, own_cure: str | None = None) -> None:
        super().__init__(problem)
        self.finding = CheckFinding(name, problem, True, own_cure)
