"""The levels that a run has kept and trained on, and the record of its scores on them."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import numpy as np

from corral.curricula.archive import Archive
from corral.curricula.rounds import Entry
from corral.curricula.space import Levels, to_text

Item = TypeVar("Item")

_LINEAGE, _GALLERY = 12, 6  # levels that a report shows
_EXCERPT = 300  # characters of a level that has no picture


class History:
    def __init__(self, levels: Levels, limit: int | None) -> None:
        self.levels, self.limit = levels, limit
        self.archive: Archive | None = None
        self.steps = self.kept = self.trained_on = 0
        # Every `stride`th level that was trained on. Doubling the stride keeps the scores of the rest comparable.
        self.past: list[Entry] = []
        self.stride = 1

    def keep(self, entry: Entry) -> None:
        if entry.id is not None:
            return
        if self.archive:
            ancestry = {"id": self.kept, "parent": entry.parent, "generation": entry.generation, "steps": self.steps}
            scores = {"reward": entry.reward, "regret": entry.regret, "measures": self.levels.measure(entry.level)}
            self.archive.add_level(ancestry | scores, entry.level)
        entry.id, self.kept = self.kept, self.kept + 1

    def note_training(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            if entry.id is not None and entry.trained_at is None:
                entry.trained_at = self.steps
                if self.trained_on % self.stride == 0 and self.limit != 0:
                    self.past.append(entry)
                self.trained_on += 1
        while self.limit and len(self.past) > self.limit:
            self.past, self.stride = self.past[::2], 2 * self.stride

    def add_scores(self, unseen: list[float], past: list[float], lineage_end: Entry | None) -> None:
        """One evaluation's returns, with the levels that a report of this moment shows."""
        if not (archive := self.archive):
            return
        lineage = list(archive.ancestry(lineage_end.id))[::-1] if lineage_end else []
        gallery = [next(archive.ancestry(entry.id)) for entry in _spread(self.past, _GALLERY)]
        scores = {
            "steps": self.steps,
            "unseen": unseen,
            "past": [[entry.id, entry.trained_at, score] for entry, score in zip(self.past, past, strict=True)],
            "lineage": [self._shown(archive, record) for record in _spread(lineage, _LINEAGE)],
            "gallery": [self._shown(archive, record) for record in gallery],
        }
        archive.add_scores(scores)

    def _shown(self, archive: Archive, record: dict[str, Any]) -> dict[str, Any]:
        """A report runs no code of the env, so pictures are drawn now."""
        level = to_text(record.pop("level"))
        if not archive.folder.picture(record["id"]).exists() and (picture := self.levels.draw(level)) is not None:
            archive.add_picture(record["id"], picture)
        return record | {"excerpt": level[:_EXCERPT]}

    def get_state(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("steps", "kept", "trained_on", "past", "stride")}

    def set_state(self, state: dict[str, Any]) -> None:
        for name in self.get_state():
            setattr(self, name, state[name])


def _spread(items: Sequence[Item], most: int) -> list[Item]:
    """The first, the last, and others evenly between them."""
    return [items[index] for index in np.linspace(0, len(items) - 1, min(most, len(items))).round().astype(int)]
