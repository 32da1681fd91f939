"""What a run ran with, beside its settings. A run folder stores it as `provenance.json`."""

import platform
from collections.abc import Collection
from pathlib import Path

from corral.core.json_files import read_model, write_model
from corral.envs.fingerprint import Fingerprint, version_of

VERSION = 1
_PACKAGES = ("corral", "torch", "numpy", "gymnasium")


class Provenance(Fingerprint):
    given: list[str] = []
    """The names of the settings that the user gave a value other than `auto`."""
    is_auto: bool = False
    """Whether `algo=auto` has chosen the others."""

    @classmethod
    def of(cls, simulator: Fingerprint, given: Collection[str], is_auto: bool) -> "Provenance":
        ours = {"python": platform.python_version(), **{name: version_of(name) or "unknown" for name in _PACKAGES}}
        return cls(source=simulator.source, versions=ours | simulator.versions, given=sorted(given), is_auto=is_auto)

    def after(self, earlier: "Provenance") -> "Provenance":
        """For a resumed run. What has changed reads `old>new`, since such a run is no seed of either kind."""

        def joined(old: dict[str, str], new: dict[str, str]) -> dict[str, str]:
            changed = {name: value for name, value in new.items() if old.get(name, value).rpartition(">")[2] != value}
            return new | old | {name: f"{old[name]}>{value}" for name, value in changed.items()}

        source, versions = joined(earlier.source, self.source), joined(earlier.versions, self.versions)
        given = sorted({*earlier.given, *self.given})
        return Provenance(source=source, versions=versions, given=given, is_auto=self.is_auto)

    @classmethod
    def read(cls, path: Path) -> "Provenance | None":
        """None for a run of a release that wrote none."""
        return read_model(path, cls, "provenance", VERSION)

    def write(self, path: Path) -> None:
        write_model(path, self, "provenance", VERSION)
