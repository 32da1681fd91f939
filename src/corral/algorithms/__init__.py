"""The algorithms, one file each, and what you need to write your own. docs/algorithms.md describes the interface."""

from corral.algorithms.a2c import A2C
from corral.algorithms.dqn import DQN
from corral.algorithms.off_policy import OffPolicy
from corral.algorithms.on_policy import OnPolicy
from corral.algorithms.ppo import PPO
from corral.algorithms.sac import SAC
from corral.algorithms.schedules import Schedule
from corral.algorithms.td3 import TD3
from corral.algorithms.tqc import TQC
from corral.data.replay_batches import ReplayBatch
from corral.data.rollout_batches import RolloutBatch
from corral.nn.critics import Critics
from corral.nn.heads import Distribution
from corral.nn.network import NetworkSpec
from corral.nn.off_policy_network import OffPolicyNetwork

__all__ = [
    "A2C",
    "DQN",
    "PPO",
    "SAC",
    "TD3",
    "TQC",
    "Critics",
    "Distribution",
    "NetworkSpec",
    "OffPolicy",
    "OffPolicyNetwork",
    "OnPolicy",
    "ReplayBatch",
    "RolloutBatch",
    "Schedule",
]
