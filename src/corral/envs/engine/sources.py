"""How to build a simulator, and what the first one that was built says about all of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from corral.core.spaces import Space
from corral.envs.engine.reach import Reach


@dataclass(frozen=True)
class Source:
    """How to get a simulator. `build` returns a Gymnasium env, single or vector, in whatever process."""

    name: str
    build: Callable[..., Any]  # it may be given arguments for the constructor, which replace the usual ones
    borrowed: bool = False  # `build` returns the user's live env, so there is one, and we never close it
    autoreset: str | None = None  # a batched env's reset rule, where the user has stated it
    batched: bool = False  # known to be batched before it is built, so a worker may give it every core
    remote: bool = False  # each env waits for another program, and a spare one to time may be costly or refused
    builds: tuple[Callable[..., Any], ...] = ()  # where each env has a factory of its own; the first is `build`
    seeds: Sequence[int] = ()  # for the global generators in each env's constructor
    reach: Reach = field(default_factory=Reach)  # of the factory and its arguments
    code: Any = None  # the user's class or function, where workers may get a copy of it
    is_brief: bool = False  # the envs take few steps in all, as in evaluation, so a worker's start weighs more

    def seed_of(self, index: int) -> int | None:
        return self.seeds[index] if self.seeds else None


@dataclass(frozen=True)
class Description:
    """What the first simulator says about all of them."""

    observation_space: Space
    action_space: Space
    batch_size: int | None  # None for a single env
    render_mode: str | None
    metadata: dict[str, Any]
    plan: list[str]
    can_hold: bool = True  # whether an env can wait one step at the start of an episode
    has_filler_steps: bool | None = False  # None where a batched env declares no reset rule
    is_known: bool = True  # as in `Reach`
    may_share: bool = False  # as in `Reach`
    is_self_contained: bool = False  # as in `Reach`
    build_seconds: float = 0.0
    env_files: tuple[str, ...] = ()  # those that define its class and that one's bases
    wrapper_files: tuple[str, ...] = ()

    @property
    def whole_games(self) -> bool:
        """Whether the simulator says which episodes to log, because the learner's are not the real ones."""
        return bool(self.metadata.get("reports_episodes"))
