"""Past steps for off-policy algorithms: raw, with each frame once, and stacked only when they are drawn."""

import functools
from collections.abc import Iterator

import numpy as np

from corral.core.errors import InputError
from corral.core.memory import check_fits
from corral.core.spaces import Array
from corral.data.replay_state import SETTLED
from corral.data.rollout import Frames, Rollout, frame_bytes, frame_types
from corral.data.step_infos import EMPTY, RolloutWithInfos, join_infos, split_infos
from corral.kernels import replay as kernels
from corral.kernels.array_jobs import as_bytes
from corral.kernels.replay import NONE, OLDEST, RANDOM, WRITTEN, DrawOptions, Ring
from corral.kernels.sequences import Call, CallSequence, Job
from corral.nn.policy import Policy

_PIECE_BYTES = 2**26


class _NothingToDrawError(Exception):
    pass


def _give_up(_: int) -> None:
    raise _NothingToDrawError


class DrawnSteps(Frames):
    """Rows drawn from replay. Column i of the frames is what row i saw, and column `rows + i` what it saw next."""

    def __init__(self, policy: Policy, rows: int) -> None:
        super().__init__(policy, 0, 2 * rows)
        self.rows = rows
        self.actions = np.zeros((rows, policy.coding.width), np.float32)
        self.rewards, self.discounts = np.zeros((2, rows), np.float32)
        self.slots = np.zeros((self.stack, 2 * rows), np.int64)


class Replay:
    """A ring of `capacity` frames from any number of envs. The last frame of a truncated episode takes a slot too."""

    def __init__(
        self,
        policy: Policy,
        capacity: int,
        envs: int,
        seed: int,
        keeps_terminal_frames: bool,
        keeps_infos: bool = False,
    ) -> None:
        self.capacity, self.keeps_terminal_frames = capacity, keeps_terminal_frames
        stack, width = policy.preprocessor.stack, policy.coding.width
        if capacity < (least := 2 * envs * (stack + 1)):
            raise InputError(f"buffer_size={capacity} is too small: {envs} env(s) need at least {least}.")
        self.slot_bytes = frame_bytes(policy) + 4 * width + 21
        advice = "Lower buffer_size, or resize the images."
        check_fits(f"A replay of {capacity:,} steps", capacity * self.slot_bytes, advice)

        self.stores = [np.zeros((capacity, *shape), dtype) for shape, dtype in frame_types(policy)]
        self.ring = Ring(
            previous=np.zeros(capacity, np.int64),
            following=np.zeros(capacity, np.int64),
            actions=np.zeros((capacity, width), np.float32),
            rewards=np.zeros(capacity, np.float32),
            terminated=np.zeros(capacity, bool),
            counters=np.array([0, 0, seed], np.int64),
        )
        self.latest = np.full(envs, NONE)  # the frame that each env stands at
        self.infos = np.full(capacity, EMPTY, object) if keeps_infos else None  # of the step that led to each frame
        self._rollout: Rollout | None = None  # this and the batch are those for which calls are prepared
        self._batch: DrawnSteps | None = None
        self._options: DrawOptions | None = None
        self._option_values = np.zeros(len(DrawOptions._fields))
        self._bytes = {
            index: store.reshape(capacity, -1).view(np.uint8) for index, store in enumerate(self.stores) if store.size
        }

    def __len__(self) -> int:
        """The steps that it holds."""
        return sum(int(np.count_nonzero(self.ring.following[slots] != NONE)) for _, slots in self._pieces())

    @property
    def is_full(self) -> bool:
        return bool(self.ring.counters[WRITTEN] - self.ring.counters[OLDEST] == self.capacity)

    def add(self, rollout: Rollout) -> None:
        if rollout is not self._rollout:
            self._rollout, self._add = rollout, CallSequence(self._adding(rollout))
        self._add()

    def add_once(self, rollout: Rollout) -> None:
        """For a rollout that will not be filled again, so that no prepared call keeps it in memory."""
        CallSequence(self._adding(rollout))()

    def _adding(self, rollout: Rollout) -> Iterator[Job]:
        finals = rollout.finals
        assert finals is not None
        sources, added = np.zeros(rollout.valid.size * (rollout.stack + 1), np.int64), np.zeros(2, np.int64)
        outcome = rollout.rewards, rollout.terminated, rollout.truncated, rollout.valid, rollout.has_final
        places = self.ring[:], self.latest, sources, added, rollout.stack, self.keeps_terminal_frames
        yield Call(kernels.link, (*places, rollout.ages, rollout.actions, outcome))
        frames, ends = (*rollout.frames, rollout.masks), (*finals.frames, finals.masks)
        for index, store in self._bytes.items():
            yield Call(kernels.copy_frames, (store, as_bytes(frames[index]), as_bytes(ends[index]), sources, added))
        if self.infos is not None:
            yield lambda: self._add_infos(rollout, sources[: added[1]], added[0])

    def _add_infos(self, rollout: Rollout, rows: Array, first: int) -> None:
        assert isinstance(rollout, RolloutWithInfos)
        assert self.infos is not None
        # No step of this rollout led to an episode's first frame, and nothing reads the info that it gets.
        steps = np.where(rows < 0, ~rows, rows - rollout.stack * rollout.envs).clip(0)
        self.infos[np.arange(first, first + len(rows)) % self.capacity] = rollout.infos.ravel()[steps]

    def fill(self, batch: DrawnSteps, options: DrawOptions) -> bool:
        """Draw the batch's rows. False if there is no whole step to draw."""
        if batch is not self._batch:
            self._batch, self._fill = batch, CallSequence(self._filling(batch))
        if options != self._options:
            self._options = self._option_values[:] = options
        try:
            self._fill()
        except _NothingToDrawError:
            return False
        return True

    def _filling(self, batch: DrawnSteps) -> Iterator[Job]:
        rows = batch.slots, batch.ages, batch.actions, batch.rewards, batch.discounts
        yield Call(kernels.draw, (self.ring[:], self._option_values, *rows), _give_up, usual=True)
        (vectors, *others), (drawn_vectors, *targets) = self.stores, (*batch.frames, batch.masks)
        if vectors.size:
            yield Call(kernels.take_rows, (drawn_vectors.reshape(batch.slots.size, -1), vectors, batch.slots.ravel()))
        for store, target in zip(others, targets, strict=True):
            if store.size:
                yield functools.partial(store.take, batch.slots, 0, target, "clip")  # "raise" would copy twice

    def _arrays(self) -> dict[str, Array]:
        links = {name: array for name, array in self.ring._asdict().items() if name != "counters"}
        return links | {f"frames_{index}": self.stores[index] for index in self._bytes}

    def _pieces(self) -> Iterator[tuple[int, slice]]:
        """Runs of neighbouring slots, oldest first, each with its first serial number."""
        serial, end = int(self.ring.counters[OLDEST]), int(self.ring.counters[WRITTEN])
        while serial < end:
            slot = serial % self.capacity
            count = min(end - serial, self.capacity - slot, max(1, _PIECE_BYTES // self.slot_bytes))
            yield serial, slice(slot, slot + count)
            serial += count

    def state(self) -> dict[str, Array]:
        """Views, not copies. They are in pieces, so that `restore` can let go of one before it writes the next."""
        arrays = self._arrays().items()
        pieces = {f"{name}.{first}": array[slots] for first, slots in self._pieces() for name, array in arrays}
        if self.infos is not None:
            pieces |= {f"infos.{first}": join_infos(self.infos[slots]) for first, slots in self._pieces()}
        waiting = self.latest[self.latest >= self.ring.counters[OLDEST]]  # for the step that will be taken from them
        settled = waiting.min(initial=self.ring.counters[WRITTEN])
        return {"counters": self.ring.counters, SETTLED: np.array(settled), **pieces}

    def restore(self, state: dict[str, Array]) -> None:
        """Empties `state`. A smaller ring than the saved one keeps the newest frames."""
        counters, arrays = self.ring.counters, self._arrays()
        counters[[OLDEST, WRITTEN, RANDOM]] = state.pop("counters")
        state.pop(SETTLED, None)
        counters[OLDEST] = max(counters[OLDEST], counters[WRITTEN] - self.capacity)
        saved = {key.partition(".")[0]: (piece.shape[1:], piece.dtype) for key, piece in state.items()}
        if saved and self.infos is not None:
            if "infos" not in saved:
                raise InputError("The checkpoint's replay has no infos. For copy_info_dict, start anew with init_from.")
            arrays["infos"], saved["infos"] = self.infos, ((), self.infos.dtype)
        else:
            saved.pop("infos", None)
        if saved and saved != {name: (array.shape[1:], array.dtype) for name, array in arrays.items()}:
            raise InputError(
                "The checkpoint's replay holds other observations or masks than these settings and this env give. "
                "Start a new run, with init_from."
            )
        while state:
            key, piece = state.popitem()
            name, _, first = key.partition(".")
            if name not in arrays:
                continue
            if name == "infos":
                piece = split_infos(piece)
            serials = np.arange(max(int(first), counters[OLDEST]), int(first) + len(piece))
            arrays[name][serials % self.capacity] = piece[len(piece) - len(serials) :]
