"""Before its first env step, a learner with demonstrations clones them."""

import copy
import math
from collections.abc import Callable

from corral.algorithms.base import Metrics
from corral.algorithms.registry import CLONER
from corral.core.cores import available_cores
from corral.nn.convolutions import CnnThreads
from corral.runs.agent import Agent

_ENT_COEF = 0.3  # it leaves some chance to the other choices, or a learner could never find a better one


def clone(agent: Agent, must_stop: Callable[[], bool]) -> Metrics:
    """Train the policy on the demonstrations until that stops helping. Returns what to log.

    Any other algorithm clones on a copy of its policy, so that its own optimisers start fresh.
    """
    algorithm, config = agent.algorithm, agent.config
    if not isinstance(cloner := algorithm, CLONER):
        values = {"kernels": config.kernels, "held_out": config.held_out, "ent_coef": _ENT_COEF}
        values |= {"learning_rate": CLONER.defaults["learning_rate"], "batch_size": min(config.batch_size, 256)}
        cloner = CLONER(copy.deepcopy(agent.policy), CLONER.Settings.parse(values), algorithm.run)
    threads = available_cores() if agent.policy.preprocessor.images else 1
    with agent.lock, CnnThreads(cloner.network, config.kernels).using(threads):
        metrics = cloner.update(0)
        while not (cloner.has_converged or must_stop()):
            metrics = cloner.update(0)
        cloner.keep_best()
        agent.policy.load_state_dict(cloner.policy.state_dict())
        algorithm.start_from_clone(math.sqrt(2 * cloner.best_loss / agent.policy.coding.width))
    agent.rounds.refresh_actor()
    return {**metrics, "converged": float(cloner.has_converged)}
