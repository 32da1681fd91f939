"""An RL Zoo entry as settings. What it leaves out takes SB3's default; what Corral lacks is refused."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from corral.core.errors import InputError
from corral.core.notices import notice
from corral.core.spaces import Layout, Space
from corral.envs.adapters.atari import is_atari
from corral.envs.make import make
from corral.integrations.zoo.defaults import ARGUMENTS, IMPLIED, KEYS, RECURRENT_PPO
from corral.nn.mlp import ACTIVATIONS
from corral.runs.config import Config
from corral.runs.config_keys import Keys

_ONLY_LOGGING = ("stats_window_size", "tensorboard_log", "verbose")
_ADVICE = {
    "callback": "SB3's callbacks do not run here; pass a corral.Callback from Python",
    "vec_env_wrapper": "SB3's vector wrappers do not run here; use env_wrapper, normalize or frame_stack",
}
# Options of a policy for which Corral supports only this value.
_FIXED = {
    "full_std": True,
    "squash_output": False,
    "normalize_images": True,
    "clip_mean": 2,
    "n_lstm_layers": 1,
    "shared_lstm": False,  # sb3-contrib's stops the critic's gradient, and Corral's does not
    "lstm_kwargs": None,
}
_OPTIMIZERS = {"Adam": ("adam", 1e-8), "RMSprop": ("rmsprop", 1e-8), "RMSpropTFLike": ("rmsprop_tf", 1e-10)}
_ATARI_WRAPPER = {
    "noop_max": 30,
    "frame_skip": 4,
    "screen_size": 84,
    "terminal_on_life_loss": True,
    "clip_reward": True,
}
_RESIZERS = ("YAMLCompatResizeObservation", "ResizeObservation")
_SIZE_INDEPENDENT = ("GrayscaleObservation", "FrameSkip")


def is_sb3_image(space: Space) -> bool:
    if not isinstance(space, spaces.Box) or len(space.shape) != 3 or space.dtype != np.uint8:
        return False
    return bool((space.low == 0).all() and (space.high == 255).all())


class ZooEntry:
    """Translates one entry of a zoo file.

    Args:
        entry: Its keys and values, with the keys already in lower case.
        origin: The file and the entry's name, for error messages.
        env: The env that it will train on.
        algo: The zoo's name for the algorithm.
    """

    def __init__(self, entry: Mapping[str, Any], origin: str, env: str, algo: str) -> None:
        self.entry, self.env, self.algo = Keys(entry, origin), env, algo
        self.off_policy = algo not in ("ppo", "a2c")
        self.settings: dict[str, Any] = {
            "env": env,
            "algo": algo,
            "preset": False,
            "scale_actions": False,
            "action_mask": "none",
        }

    def translate(self, env_kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """`env_kwargs` are the command line's, for where the env must be opened to see its space."""
        entry = self.entry
        kinds = [f"{kind}{memory}Policy" for memory in ("", "Lstm") for kind in ("Mlp", "Cnn", "MultiInput")]
        policy = entry.name("policy", "MlpPolicy", kinds)
        recurrent = "Lstm" in policy
        if recurrent and self.algo != "ppo":
            entry.refuse("policy", f"SB3's {self.algo.upper()} has no {policy}")
        self._set_normalization()
        if self.off_policy:
            self._set_replay()
        for key, default in (RECURRENT_PPO if recurrent else ARGUMENTS[self.algo]).items():
            self._copy(entry, key, default)
        self.settings |= IMPLIED[self.algo]
        if "noise_type" in KEYS[self.algo]:
            self._set_action_noise()
        for key, name in (("n_timesteps", "total_steps"), ("seed", "seed"), ("device", "device")):
            if (value := entry.take(key)) is not None:
                self._set(entry, key, name, value)
        self._set(entry, "env_kwargs", "env_kwargs", entry.take("env_kwargs") or {})
        self._set_wrappers(policy.startswith("Cnn"))

        options = entry.nested("policy_kwargs", entry.take("policy_kwargs"))
        self._set_network(options, policy.startswith("Cnn"), recurrent)
        self._set_optimizer(options)
        monitor = entry.nested("monitor_kwargs", entry.take("monitor_kwargs"))
        if keywords := monitor.take("info_keywords"):  # ("x") without its comma is a common slip
            self._set(monitor, "info_keywords", "info_keywords", [keywords] if isinstance(keywords, str) else keywords)
        for key in monitor.left:
            notice(f"{monitor.origin}: {key} is not used. It steers only SB3's logs, and Corral has its own.")
        for key in _ONLY_LOGGING:
            if entry.take(key) is not None:
                notice(f"{entry.origin}: {key} is not used. It steers only SB3's logs, and Corral has its own.")
        for key in entry.left.keys() & (set().union(*KEYS.values()) - KEYS[self.algo]):
            entry.refuse(key, f"SB3's {self.algo} has no such argument. Is --algo right?")
        for key in entry.left.keys() & _ADVICE.keys():
            entry.refuse(key, _ADVICE[key])
        entry.finish()
        self._set_encoder(options, policy, env_kwargs)
        options.finish()
        return self.settings

    def _set(self, keys: Keys, key: str, name: str, value: Any) -> None:
        try:
            self.settings[name] = getattr(Config.parse({name: value}), name)
        except InputError as error:
            keys.refuse(key, str(error).removeprefix(f"Setting {name}="))

    def _copy(self, keys: Keys, key: str, default: Any, name: str | None = None) -> None:
        value = keys.take(key, default)
        self._set(keys, key, name or key, default if value is None and key == "frame_stack" else value)

    def _set_normalization(self) -> None:
        value = self.entry.take("normalize", False)
        switch = {"true": True, "false": False, "none": False}.get(str(value).lower())
        options = self.entry.nested("normalize", value if switch is None else None)
        parts = tuple(options.flag(key, switch is not False) for key in ("norm_obs", "norm_reward"))
        by_parts = {(True, False): "obs", (False, True): "reward"}
        self.settings["normalize"] = by_parts.get((parts[0], parts[1]), parts[0])
        self._copy(options, "clip_obs", 10.0)
        self._copy(options, "clip_reward", 10.0)
        if not parts[1]:  # SB3 clips only the rewards that it scales
            self.settings["clip_reward"] = 10.0
        options.fixed("gamma", self.entry.left.get("gamma", ARGUMENTS[self.algo]["gamma"]))
        options.fixed("epsilon", 1e-8)
        options.finish()

    def _set_replay(self) -> None:
        entry = self.entry
        entry.flag("optimize_memory_usage", False)  # each frame is stored once anyway
        kind = entry.name(
            "replay_buffer_class", "ReplayBuffer", ("ReplayBuffer", "DictReplayBuffer", "HerReplayBuffer")
        )
        options = entry.nested("replay_buffer_kwargs", entry.take("replay_buffer_kwargs"))
        if kind == "HerReplayBuffer":
            strategy = options.name("goal_selection_strategy", "future", ("future", "final", "episode"))
            self._set(options, "goal_selection_strategy", "hindsight", strategy)
            self._copy(options, "n_sampled_goal", 4)
            self._copy(options, "copy_info_dict", False)
            options.fixed("online_sampling", True)  # these two are in files from before SB3 1.8
            options.take("max_episode_length")
        options.fixed("handle_timeout_termination", True)
        options.finish()

    def _set_action_noise(self) -> None:
        if self.entry.left.get("noise_type") is None:  # the zoo then ignores noise_std
            for key in ("noise_type", "noise_std"):
                self.entry.take(key)
            return
        self.settings["noise_type"] = self.entry.name("noise_type", "normal", ("normal", "ornstein-uhlenbeck"))
        self._copy(self.entry, "noise_std", None)

    def _set_wrappers(self, cnn: bool) -> None:
        listed = self.entry.take("env_wrapper") or []
        wrappers: list[tuple[str, dict[str, Any]]] = []
        for item in listed if isinstance(listed, list | tuple) else [listed]:
            path, arguments = next(iter(item.items())) if isinstance(item, dict) and len(item) == 1 else (item, {})
            if not isinstance(path, str) or not isinstance(arguments, dict | None):
                self.entry.refuse("env_wrapper", f"should be a path or `path: arguments`, not {item!r:.80}")
            wrappers.append((path, arguments or {}))

        names = [path.rpartition(".")[2] for path, _ in wrappers]
        if is_atari(self.env) and names[:1] != ["AtariWrapper"]:
            self.entry.refuse("env_wrapper", "Corral preprocesses Atari games, so AtariWrapper must come first")
        self.settings["wrappers"] = []
        for index, (path, arguments) in enumerate(wrappers):
            is_known = path.startswith(("rl_zoo3.", "gymnasium."))
            policy_can_resize = cnn and is_known and all(name in _SIZE_INDEPENDENT for name in names[index + 1 :])
            if names[index] == "AtariWrapper" and is_atari(self.env) and not index:
                self._set_atari(self.entry.nested("env_wrapper", arguments))
            elif names[index] in _RESIZERS and policy_can_resize and list(arguments) == ["shape"]:
                # The policy averages over the same areas, and needs no OpenCV.
                self._set(self.entry, "env_wrapper", "resize", arguments["shape"])
            else:
                self.settings["wrappers"].append({path: arguments} if arguments else path)

    def _set_atari(self, options: Keys) -> None:
        arguments = {key: options.take(key, default) for key, default in _ATARI_WRAPPER.items()}
        if probability := options.take("action_repeat_probability"):
            arguments["repeat_action_probability"] = probability
        options.finish()
        own = dict(self.settings["env_kwargs"])
        if own.pop("frameskip", 4 if "ALE/" in self.env else 1) != 1:
            notice(f"The zoo skips frames in {self.env} and again in AtariWrapper. Corral skips them once.")
        self.settings["env_kwargs"] = own | arguments

    def _set_network(self, options: Keys, cnn: bool, recurrent: bool) -> None:
        widths = options.take("net_arch")
        if isinstance(widths, list | tuple) and len(widths) == 1 and isinstance(widths[0], dict):
            widths = widths[0]  # the form before SB3 1.8
        has_critics, is_deterministic = self.off_policy and self.algo != "dqn", self.algo in ("td3", "ddpg")
        usual = [400, 300] if is_deterministic and not cnn else [256, 256] if has_critics else [] if cnn else [64, 64]
        self._set(options, "net_arch", "net_arch", usual if widths is None else widths)
        self.settings["activation"] = options.name("activation_fn", "relu" if self.off_policy else "tanh", ACTIVATIONS)
        if not self.off_policy:
            self._copy(options, "ortho_init", True)
        if has_critics:
            self._copy(options, "n_critics", 1 if self.algo == "ddpg" else 2)
        if self.algo == "tqc":
            self._copy(options, "n_quantiles", 25)
        if self.algo != "dqn" and not is_deterministic:
            self._copy(options, "log_std_init", -3.0 if self.off_policy else 0.0)
            self._copy(options, "use_expln", False)
        options.fixed("share_features_extractor", not self.off_policy)
        for key, value in _FIXED.items():
            options.fixed(key, value)
        self.settings["memory"] = "lstm" if recurrent else "none"
        if recurrent:
            self._copy(options, "lstm_hidden_size", 256, "memory_size")
            self.settings["critic_memory"] = "separate" if options.flag("enable_critic_lstm", True) else "none"

    def _set_optimizer(self, options: Keys) -> None:
        if self.algo == "a2c":
            self._copy(self.entry, "rms_prop_eps", 1e-5, "optimizer_eps")
            if self.entry.flag("use_rms_prop", True) and "optimizer_class" not in options.left:
                if "optimizer_kwargs" in options.left:
                    options.refuse("optimizer_kwargs", "SB3's A2C ignores them without optimizer_class")
                self.settings["optimizer"] = "rmsprop"
                return
        kind, epsilon = _OPTIMIZERS[options.name("optimizer_class", "Adam", _OPTIMIZERS)]
        given = options.take("optimizer_kwargs")
        arguments = options.nested("optimizer_kwargs", given)
        self.settings["optimizer"] = kind
        self._copy(
            arguments,
            "eps",
            1e-5 if given is None and kind == "adam" and not self.off_policy else epsilon,
            "optimizer_eps",
        )
        arguments.fixed("weight_decay", 0)
        if kind == "adam":
            arguments.fixed("betas", [0.9, 0.999])
        else:
            arguments.fixed("alpha", 0.99)
        arguments.finish()

    def _set_encoder(self, options: Keys, policy: str, env_kwargs: Mapping[str, Any]) -> None:
        settings = self.settings
        normalizes = settings["normalize"] in (True, "obs")
        arguments = options.nested("features_extractor_kwargs", options.take("features_extractor_kwargs"))
        settings["encoder"] = "mlp"
        if policy.startswith("Cnn"):
            width = arguments.take("features_dim", 512)
            settings |= {"encoder": "nature", "encoder_kwargs": {"features_dim": width}}
        elif policy.startswith("MultiInput"):
            width, images = arguments.take("cnn_output_dim", 256), self._image_layouts(env_kwargs)
            settings["image_layout"] = images
            if set(images.values()) != {"flat"}:
                settings |= {"encoder": "nature", "encoder_kwargs": {"features_dim": width}}
        elif normalizes:  # after VecNormalize, SB3 takes nothing for an image
            settings["image_layout"] = "flat"
        arguments.finish()
        if normalizes and settings["encoder"] == "nature":
            self.entry.refuse("normalize", "Corral does not normalise images; set norm_obs to False")

    def _image_layouts(self, env_kwargs: Mapping[str, Any]) -> dict[str, str]:
        """Which keys get a CNN depends on the space, so one env is opened."""
        arguments = {**self.settings["env_kwargs"], **env_kwargs}
        with make(self.env, env_kwargs=arguments, wrappers=self.settings["wrappers"], backend="inline") as envs:
            leaves = Layout(envs.single_observation_space).leaves
        return {
            leaf.name: ("channels_last" if np.argmin(leaf.shape) else "channels_first")
            if is_sb3_image(leaf.space)
            else "flat"
            for leaf in leaves
        }
