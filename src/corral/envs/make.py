"""`corral.make`: any simulator as one fast vector env."""

from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

from corral.core.credentials import hidden
from corral.core.errors import InputError
from corral.core.seeding import Stream, derive_seeds
from corral.envs.adapters.contract import Request
from corral.envs.composing import compose
from corral.envs.engine.engine import Engine
from corral.envs.engine.envs import Envs
from corral.envs.engine.options import DefaultCount, EngineOptions, EnvCountError, require_count
from corral.envs.engine.reset_rules import reset_rule
from corral.envs.resolve import Wrapper, as_list, name_of

# A Ray worker sets those of its share of the envs, so that their constructors draw what they would in a local run.
CONSTRUCTOR_SEEDS: ContextVar[Sequence[int]] = ContextVar("constructor_seeds", default=())


def make(
    env: Any,
    n_envs: int | None = None,
    *,
    seed: int | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    backend: str = "auto",
    workers: int | None = None,
    step_timeout: float | None = None,
    max_restarts: int = 0,
    wrappers: Sequence[Wrapper] = (),
    source_autoreset: str | None = None,
    autoreset: str = "same_step",
    render_mode: str | None = None,
    vector_entry_point: bool = False,
    evaluation: bool = False,
) -> Envs:
    """Open `n_envs` copies of a simulator as a `gymnasium.vector.VectorEnv`.

    Args:
        env: A Gymnasium id, `package.module:factory`, `file.py:Factory`, a callable or a live env, single
            or batched. A live env stays its owner's to close. In a list of single ones, entry i gives env i.
        n_envs: By default 1, or the count that a batched env comes with.
        seed: Seeds the first reset. Different seeds share no env's seed, which `seed + i` would.
        env_kwargs: Arguments for the env's constructor.
        backend: `inline` steps every env in this process and `process` none. `auto` times a spare env
            and shares the work between this process and workers where that pays. Results are the same.
        workers: How many worker processes to start. With `auto` they work beside this process.
        step_timeout: Seconds after which one env's step, reset or call counts as hung.
        max_restarts: How many times in all a failed simulator is replaced before its error is raised.
        wrappers: Callables, dotted paths or `{path: arguments}`, innermost first.
        source_autoreset: The reset rule of a batched env that declares none.
        autoreset: The rule that `step` follows, `same_step` or `next_step`.
        render_mode: Passed to a constructor that takes it.
        vector_entry_point: Use a Gymnasium id's own batched env.
        evaluation: Ask for whole games and unseen levels, of the simulators that have such things.
    """
    arguments = dict(locals())
    options = EngineOptions(backend, workers, step_timeout, max_restarts)
    kwargs = dict(env_kwargs or {})
    hidden([kwargs, wrappers])  # from here on, no message shows a credential among them
    n_envs = kwargs.get("num_envs") if n_envs is None else n_envs
    if n_envs is not None:
        require_count("n_envs", n_envs, 1)
        n_envs = n_envs if isinstance(n_envs, DefaultCount) else int(n_envs)
    if isinstance(env, list | tuple):
        if not env:
            raise InputError("The list of envs is empty.")
        if n_envs not in (None, len(env)):
            raise EnvCountError("the list of envs", n_envs, len(env))
        n_envs = len(env)
    if seed is not None:
        require_count("seed", seed, 0)
    if (rule := reset_rule(autoreset, "autoreset")) == "disabled":
        raise InputError("autoreset must be 'same_step' or 'next_step'.")
    source_rule = None if source_autoreset is None else reset_rule(source_autoreset, "source_autoreset")
    wrappers = as_list(wrappers)
    if isinstance(env, Envs) and not (wrappers or kwargs or options.demands_workers) and n_envs in (None, env.num_envs):
        return Envs(env.engine, rule == "next_step", owner=env)

    stream = Stream.EVALUATION_ENVS if evaluation else Stream.TRAINING_ENVS
    seeds = None if seed is None else derive_seeds(seed, stream, n_envs or 1)
    request = Request(name_of(env), int(n_envs or 1), seeds, kwargs, render_mode, evaluation)
    source = compose(env, request, wrappers, vector_entry_point, source_rule)
    source = replace(source, seeds=CONSTRUCTOR_SEEDS.get() or seeds or (), is_brief=evaluation)
    CONSTRUCTOR_SEEDS.set(())  # an env may call `make` itself
    envs = Envs(Engine(source, n_envs, options, seed, stream), rule == "next_step")
    envs.arguments = arguments | ({"n_envs": envs.num_envs} if isinstance(n_envs, DefaultCount) else {})
    if seed is not None:
        envs.action_space.seed(int(seed))
    return envs
