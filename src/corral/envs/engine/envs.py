"""The vector env that `corral.make` returns."""

from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from corral.core.errors import InputError
from corral.core.notices import notice
from corral.core.spaces import Array, Layout, set_spaces
from corral.envs.engine.base_engine import BaseEngine
from corral.envs.engine.block import NUMBERS, Info, Seeds, State
from corral.envs.engine.buffers import Episode
from corral.envs.engine.infos import choose_infos
from corral.envs.engine.values import as_array, unfit_value
from corral.envs.engine.wrapper_chains import owner_of

Indices = int | Iterable[int] | None
_MAX_UNREAD_EPISODES = 100_000


class Envs(VectorEnv):
    """A Gymnasium vector env, with a second way in for learners that want no copies and no infos.

    `reset` and `step` return arrays that stay valid. `reset_in_place` and `step_in_place` work on
    `buffers`, and always reset in the step that ends an episode. Get one from `corral.make`.

    Args:
        engine: Steps the simulators.
        next_step: Whether `step` follows Gymnasium's next-step reset rule, and not the same-step one.
        owner: Other envs on the same engine. With one, closing these leaves the engine open.
    """

    def __init__(self, engine: BaseEngine, next_step: bool = False, owner: "Envs | None" = None) -> None:
        description = engine.description
        self.engine = engine
        self.name = engine.name
        self.arguments: dict[str, Any] | None = owner.arguments if owner else None  # those of `make`
        self.opening_seconds = 0.0  # where a run has opened them
        self.num_envs = engine.count
        self.buffers = engine.buffers
        set_spaces(self, description.observation_space, description.action_space)
        self.observation_layout = Layout(description.observation_space)
        self.action_layout = Layout(description.action_space)
        self.autoreset_mode = AutoresetMode.NEXT_STEP if next_step else AutoresetMode.SAME_STEP
        self.metadata = {**description.metadata, "autoreset_mode": self.autoreset_mode}
        self.render_mode = description.render_mode
        self.render_fps: float | None = description.metadata.get("render_fps")
        if next_step and not description.can_hold:
            notice(f"{self.name} cannot pause one env, so each episode's first step will pass as its reset.")
        self._next_step = next_step
        self._owner = owner  # the envs that this is a view of, and that alone may close the engine
        self._may_lack_final = description.batch_size is not None or engine.may_restart
        self._held = np.zeros(engine.count, bool)  # next-step rows whose reset is yet to be shown
        self._held_info: Info = {}

    @property
    def plan(self) -> list[str]:
        """Short lines on how the envs are stepped, and on anything that was assumed."""
        return self.engine.plan

    @property
    def restarts(self) -> int:
        return self.engine.restarts

    def reset_in_place(
        self, seeds: Seeds | None = None, options: Info | None = None, mask: Array | None = None
    ) -> None:
        """Start new episodes, and write `buffers.observations`.

        Args:
            seeds: One for each env. An env whose seed is None goes on with its own generator.
            options: Passed to each env's `reset`.
            mask: True for the envs to reset. By default all are.
        """
        self._reset(seeds, options, mask, with_info=False)

    def step_in_place(self) -> None:
        """Apply `buffers.actions`, and overwrite the other buffers."""
        self.engine.step()

    def step_except(self, hold: Array | None, with_numbers: bool = False) -> Info:
        """As `step_in_place`.

        Args:
            hold: Marks single envs that stay as they are. Those of a batched simulator step all the same.
            with_numbers: Return the numbers in the step's infos, as a flat, batched info.
        """
        hold = hold if self.engine.description.batch_size is None else None  # a batch gains nothing
        return self.engine.step(NUMBERS if with_numbers else False, hold) or {}

    def send(self, indices: Indices = None) -> None:
        """Let some envs begin a step with their rows of `buffers.actions`, and return at once.

        Envs that share a process begin when the last of them is sent. Until `receive` returns an env, its rows of the
        buffers are not yours. Receive all before any other call, except a reset of all.

        Args:
            indices: One env's index, or several. By default all envs are chosen.
        """
        self.engine.send(self._indices(indices))

    def receive(self) -> Array:
        """Wait until some of the envs that were sent have stepped, and return their indices in rising order."""
        return self.engine.receive()

    def pop_episodes(self) -> list[Episode]:
        """The episodes that have ended since the last call. One cut off by a crash or a reset is left out."""
        finished = self.engine.finished.copy()
        self.engine.finished.clear()
        return finished

    def reset(self, *, seed: int | Sequence[int | None] | None = None, options: Info | None = None) -> tuple[Any, Info]:
        """Start new episodes, and return their observations and the info.

        Args:
            seed: One for each env, or an integer, which gives env i the seed `seed + i` as in Gymnasium.
            options: Passed to each env's `reset`, except `reset_mask`, which chooses the envs to reset.
        """
        seeds = range(seed, seed + self.num_envs) if isinstance(seed, int | np.integer) else seed
        mask = None
        if options and "reset_mask" in options:
            options = dict(options)
            mask = options.pop("reset_mask")
            options = options or None
        info = self._reset(seeds, options, mask, with_info=True)
        observations = [leaf.copy() for leaf in self.buffers.observations]
        waiting = self._held & self.buffers.has_final
        for shown, final in zip(observations, self.buffers.final_observations, strict=True):
            shown[waiting] = final[waiting]
        return self.observation_layout.unflatten(observations), info

    def _reset(self, seeds: Seeds | None, options: Info | None, mask: Array | None, with_info: bool) -> Info:
        count = self.num_envs
        seeds = [None] * count if seeds is None else [None if seed is None else int(seed) for seed in seeds]
        if len(seeds) != count or any(seed is not None and seed < 0 for seed in seeds):
            raise InputError(f"{count} envs need {count} seeds, none of them negative, not {seeds}.")
        mask = np.ones(count, bool) if mask is None else np.asarray(mask)
        if mask.shape != (count,) or mask.dtype != bool:
            raise InputError(f"A reset mask must be {count} booleans, not {mask.dtype} of shape {mask.shape}.")
        self._held &= ~mask
        return self.engine.reset(seeds, options, mask, with_info) if mask.any() else {}

    def step(self, actions: Any) -> tuple[Any, Array, Array, Array, Info]:
        """Step every env, and return the observations, rewards, terminations, truncations and info.

        Where a row's step is no real transition, as after a restart, `info["valid"]` appears and is false there.

        Args:
            actions: A member of `action_space`, with one row for each env.
        """
        buffers = self.buffers
        self._write_actions(actions)
        before = [leaf.copy() for leaf in buffers.observations] if self._may_lack_final else None
        holding = self._next_step and self._held.any()
        info = self.engine.step(True, self._held if holding else None) or {}
        if len(self.engine.finished) > 2 * _MAX_UNREAD_EPISODES:
            del self.engine.finished[:-_MAX_UNREAD_EPISODES]

        observations = [leaf.copy() for leaf in buffers.observations]
        ended = buffers.terminated | buffers.truncated
        rows = ended.nonzero()[0].tolist()
        finals = {
            row: [leaf[row].copy() for leaf in buffers.final_observations]
            if before is None or buffers.has_final[row]
            else [leaf[row] for leaf in before]
            for row in rows
        }
        if self._next_step:
            info = self._delay_resets(observations, finals, ended, info)
        else:
            if finals:
                info["final_obs"], info["_final_obs"] = np.full(self.num_envs, None, object), ended
                for row, leaves in finals.items():
                    info["final_obs"][row] = self.observation_layout.unflatten(leaves)
                info["final_info"], info["_final_info"] = info.get("final_info", {}), ended.copy()
            if self._may_lack_final and not buffers.valid.all():
                info["valid"], info["_valid"] = buffers.valid.copy(), np.ones(self.num_envs, bool)
        flags = buffers.terminated.copy(), buffers.truncated.copy()
        return self.observation_layout.unflatten(observations), buffers.rewards.copy(), *flags, info

    def _write_actions(self, actions: Any) -> None:
        for leaf, target in zip(self.action_layout.leaves, self.buffers.actions, strict=True):
            try:
                given = as_array(leaf.pick(actions))
                if given.shape != target.shape and given.squeeze().shape != target.squeeze().shape:
                    raise ValueError(f"got shape {given.shape}")
                if (value := unfit_value(given, target.dtype)) is not None:
                    raise ValueError(f"{target.dtype} cannot hold {value}")
                target[...] = given.reshape(target.shape)
            except (LookupError, TypeError, ValueError) as error:
                where = f" under {leaf.name!r}" if leaf.path else ""
                raise InputError(f"Actions{where} must be an array of shape {target.shape}: {error}.") from None

    def _delay_resets(
        self, observations: list[Array], finals: dict[int, list[Array]], ended: Array, info: Info
    ) -> Info:
        """Show an episode's last observation and info now, and keep the reset's for the next step."""
        for row, leaves in finals.items():
            for target, leaf in zip(observations, leaves, strict=True):
                target[row] = leaf
        final_info = info.pop("final_info", {})
        info.pop("_final_info", None)
        shown = choose_infos(ended, final_info, info) if finals and (info or final_info) else info
        if self._held_info and self._held.any() and self.engine.description.batch_size is None:
            shown = choose_infos(self._held, self._held_info, shown)
        self._held, self._held_info = ended, info
        return shown

    def _indices(self, indices: Indices) -> list[int]:
        if indices is None:
            return list(range(self.num_envs))
        chosen = [int(indices)] if isinstance(indices, int | np.integer) else [int(i) for i in indices]
        if not all(-self.num_envs <= index < self.num_envs for index in chosen):
            raise InputError(f"There are {self.num_envs} envs, so {chosen} cannot be their indices.")
        return [index % self.num_envs for index in chosen]

    def call(self, name: str, /, *args: Any, indices: Indices = None, **kwargs: Any) -> tuple[Any, ...]:
        """Call a method of the chosen envs, through their wrappers, and return one result for each.

        Args:
            name: The method's name.
            args: Its positional arguments.
            indices: One env's index, or several. By default all envs are chosen.
            kwargs: Its keyword arguments.
        """
        if name in ("step", "reset", "close"):
            raise InputError(f"Use envs.{name}(), not call({name!r}).")
        return self.engine.call(self._indices(indices), name, args, kwargs)

    def get_attr(self, name: str, indices: Indices = None) -> tuple[Any, ...]:
        """The attribute `name` of each env in `indices`, or of all envs."""
        return self.engine.on_envs(self._indices(indices), "get_attr", name)

    def set_attr(self, name: str, values: Any, indices: Indices = None) -> None:
        """Set an attribute of the chosen envs. It is set again after a restart or a resume.

        Args:
            name: The attribute's name.
            values: As in Gymnasium, a list or a tuple holds one value for each chosen env. Anything else goes to all.
            indices: One env's index, or several. By default all envs are chosen.
        """
        chosen = self._indices(indices)
        if not isinstance(values, list | tuple):
            values = [values] * len(chosen)
        if len(values) != len(chosen):
            raise InputError(f"set_attr got {len(values)} values for {len(chosen)} envs.")
        self.engine.set_attr(name, dict(zip(chosen, values, strict=True)))

    def is_wrapped(self, wrapper: type, indices: Indices = None) -> tuple[bool, ...]:
        return self.engine.on_envs(self._indices(indices), "is_wrapped", wrapper)

    def render(self, indices: Indices = None) -> tuple[Any, ...]:
        """One frame for each chosen env. The others are not drawn."""
        return self.engine.on_envs(self._indices(indices), "render")

    def get_state(self) -> State | None:
        """All that a bit-exact resume needs, on any backend. None where the simulators cannot save."""
        return self.engine.get_state()

    def set_state(self, state: State) -> None:
        self._held[:] = False
        self.engine.set_state(state)

    def close_extras(self, **kwargs: Any) -> None:
        if "engine" in vars(self) and self._owner is None:
            self.engine.close()

    def __getattr__(self, name: str) -> Any:
        """The attributes of a batched simulator in this process, such as a race track's centreline."""
        env = self.engine.batched_env if not name.startswith("_") and "engine" in vars(self) else None
        if env is not None and hasattr(owner := owner_of(env, name), name):
            return getattr(owner, name)
        raise AttributeError(f"Envs has no attribute {name!r}; get_attr({name!r}) asks each env for it.")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Envs({self.name}, num_envs={self.num_envs})"
