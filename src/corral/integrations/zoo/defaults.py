"""SB3's default for each argument that a zoo entry may give, by algorithm."""

from typing import Any

_EVERY = {"n_envs": 1, "frame_stack": 1, "gamma": 0.99}
_SDE = {"use_sde": False, "sde_sample_freq": -1}
_ON_POLICY = _EVERY | _SDE | {"ent_coef": 0.0, "vf_coef": 0.5, "max_grad_norm": 0.5}
_OFF_POLICY = _EVERY | {"buffer_size": 1_000_000, "learning_starts": 100, "gradient_steps": 1, "n_steps": 1}
_PPO = _ON_POLICY | {
    "learning_rate": 3e-4,
    "n_steps": 2048,
    "batch_size": 64,
    "n_epochs": 10,
    "gae_lambda": 0.95,
    "clip_range": 0.2,
    "clip_range_vf": None,
    "normalize_advantage": True,
    "target_kl": None,
}
_CONTINUOUS = _OFF_POLICY | {"batch_size": 256, "tau": 0.005, "train_freq": 1}
_DDPG = _CONTINUOUS | {"learning_rate": 1e-3}
_SAC = (
    _CONTINUOUS
    | _SDE
    | {
        "learning_rate": 3e-4,
        "target_update_interval": 1,
        "ent_coef": "auto",
        "target_entropy": "auto",
        "use_sde_at_warmup": False,
    }
)
ARGUMENTS: dict[str, dict[str, Any]] = {
    "ppo": _PPO,
    "a2c": _ON_POLICY | {"learning_rate": 7e-4, "n_steps": 5, "gae_lambda": 1.0, "normalize_advantage": False},
    "dqn": _OFF_POLICY
    | {
        "learning_rate": 1e-4,
        "batch_size": 32,
        "tau": 1.0,
        "train_freq": 4,
        "target_update_interval": 10_000,
        "exploration_fraction": 0.1,
        "exploration_initial_eps": 1.0,
        "exploration_final_eps": 0.05,
        "max_grad_norm": 10,
    },
    "sac": _SAC,
    "tqc": _SAC | {"top_quantiles_to_drop_per_net": 2},
    "td3": _DDPG | {"policy_delay": 2, "target_policy_noise": 0.2, "target_noise_clip": 0.5},
    "ddpg": _DDPG,
}
RECURRENT_PPO = _PPO | {"n_steps": 128, "batch_size": 128}
# Corral's settings that SB3 has no argument for, with the values that give SB3's behaviour.
IMPLIED: dict[str, dict[str, Any]] = {
    "ppo": {},
    "a2c": {"n_epochs": 1, "clip_range_vf": None, "target_kl": None},  # its batch is the rollout, for any n_envs
    "dqn": {"double_q": False, "dueling": False, "ortho_init": False},
    **{algo: {"max_grad_norm": None, "ortho_init": False} for algo in ("sac", "tqc")},
    "td3": {"max_grad_norm": None, "ortho_init": False, "noise_std": 0.0},  # SB3 adds no noise unless it is asked to
    "ddpg": {"max_grad_norm": None, "ortho_init": False, "noise_std": 0.0, "algo": "td3", "ddpg": True},
}
_NOISE = ("noise_type", "noise_std")
_UNLISTED = {"a2c": ("use_rms_prop", "rms_prop_eps"), "td3": _NOISE, "ddpg": _NOISE}
KEYS = {algo: {*ARGUMENTS[algo], *_UNLISTED.get(algo, ())} for algo in ARGUMENTS}
