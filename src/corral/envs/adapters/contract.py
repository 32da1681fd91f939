"""What an adapter must give the engine.

An adapter turns a foreign env into a Gymnasium one, in the process that will step it. Import the foreign
package inside functions, and recognise its objects without importing it.

**A single env** becomes a `gymnasium.Env`.

**A batched env** becomes a `gymnasium.vector.VectorEnv`, whose `num_envs` may be fixed. It is never split
over processes. Give it a `metadata` dict of its own, with `autoreset_mode`. The engine converts all three
rules, so keep the source's own. Where the rule is not known, declare none, and the engine infers it.
- `reset(seed=, options=)` gets None or one seed for each env. If a list makes it raise, it gets the first
  seed alone. A source seeded at creation ignores them, and one with no reset returns where it stands, or
  builds itself again.
- `metadata["masked_reset"] = True` says that `options["reset_mask"]` works. Return all rows; only the
  chosen ones are read. A next-step source then has no filler steps.
- A same-step source puts `final_obs` in the ending step's info: one object for each env, or a dense batch.
  Without it the final observation counts as hidden.
- Optional: `render_envs(indices)`; `get_state()` with `set_state(state)`; and, to reach single envs,
  `call_envs(indices, name, *args, **kwargs)` with `get_envs_attr(indices, name)` and
  `set_envs_attr(indices, name, values)`.
- `metadata["holds_next_level"] = True` says that `load_level` leaves the episodes under way alone.
- Optional: `step_into(buffers)` fills every field of a `StepBuffers` itself. It returns episode metrics
  as one array for each name if some episode ended, and otherwise None. It implies masked resets.
- A simulator of tensors becomes a `tensors.TensorEnv`. It is recognised before any other, by what a reset returns.

**Both kinds**
- Optional, where the API has no seeds: `rebuild_with(build)` is called if the user's factory takes one.
  `build(seed)` returns a new foreign env.
- `corral.envs.engine.simulator_state` says what `get_state()` may hold, and how a wrapper is saved with its env.
- `metadata["plan"]` lists short lines for the printed plan, such as preprocessing inside the env.
- The ending step's info, or its `final_info`, may hold `is_success` and a dict `episode_metrics`.
- `metadata["reports_episodes"] = True` says that the learner's episodes and rewards are not the ones to
  log, as with Atari's lives and clipping. An episode is then logged only where the ending step's info has
  `episode = {"r": raw return, "l": length}`.
- In a batched info those values are arrays with one entry for each env. NaN, or a false entry in
  Gymnasium's `_key` mask, means none.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Adapter:
    """A foreign API. The first adapter that recognises an object gets it, before Gymnasium's API is tried."""

    recognises: Callable[[Any], bool]
    adapt: Callable[[Any], Any]


@dataclass(frozen=True)
class Request:
    """The arguments of `make` that are needed to build an env."""

    name: str
    count: int
    seeds: list[int] | None  # one for each env, for simulators that are seeded at creation
    kwargs: dict[str, Any]
    render_mode: str | None
    evaluation: bool  # asks for whole games and unseen levels


@dataclass(frozen=True)
class NameHook:
    """A family of env names. `build` may run in a worker.

    It returns a batched env of `count` rows, or one single env, in which case it is called once for each.
    """

    claims: Callable[[str], bool]
    build: Callable[[Request], Any]
    remote: bool = False  # whether its envs spend their steps waiting for another program
