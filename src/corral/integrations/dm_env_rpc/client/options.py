"""The `env_kwargs` of a server or a game."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from corral.core.errors import InputError, suggestion
from corral.core.files import expand_home
from corral.core.settings import Settings
from corral.core.yaml_files import read_yaml

_SECTIONS = ("create", "join", "reset")


class RemoteOptions(Settings):
    """docs/game-builds.md says what each means."""

    settings: Path | None = None
    create: dict[str, Any] = {}
    join: dict[str, Any] = {}
    reset: dict[str, Any] = {}
    world: str | None = None
    seed_setting: str | None = None

    observations: list[str] | None = Field(None, min_length=1)
    actions: dict[str, tuple[Any, Any] | None] | None = Field(None, min_length=1)
    reward: str | None = None
    picture: str | None = None
    action_repeat: int = Field(1, ge=1)
    max_episode_steps: int | None = Field(None, ge=1)

    timeout: float = Field(60, gt=0)
    connect_timeout: float | None = Field(None, gt=0)
    channel: Literal["plain", "local", "tls"] = "plain"
    tls_ca: Path | None = None
    tls_cert: Path | None = None
    tls_key: Path | None = None
    tls_name: str | None = None

    flags: str | list[str | int | float | Path] | None = None
    time_scale: float = Field(1, gt=0)
    log_dir: Path | None = None

    profile: Literal["auto", "none", "unity-tiles"] = "auto"
    level: Any = None
    tile_table: Literal["fastwfc", "published"] = "fastwfc"
    jump: bool = False

    @field_validator("observations", "actions", mode="before")
    @classmethod
    def _as_names(cls, value: Any, info: Any) -> Any:
        names = [name.strip() for name in value.split(",")] if isinstance(value, str) else value
        if info.field_name != "actions" or not isinstance(names, list | tuple):
            return names
        if not all(isinstance(name, str) for name in names):
            raise ValueError("should be a list of names, or {name: [low, high]}")
        return dict.fromkeys(names)

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.channel != "tls" and (self.tls_ca or self.tls_cert or self.tls_key or self.tls_name):
            raise ValueError("tls_ca, tls_cert, tls_key and tls_name need channel=tls.")
        if (self.tls_cert is None) != (self.tls_key is None):
            raise ValueError("tls_cert and tls_key go together.")
        return self

    def refuse(self, names: tuple[str, ...], reason: str) -> None:
        """An option that would do nothing is a mistake."""
        for name in names:
            if getattr(self, name) is not None and name in self.model_fields_set:
                raise InputError(f"{name} {reason}.")

    def with_file(self) -> Self:
        """The settings of the file, under those that were given directly."""
        if self.settings is None:
            return self
        path = expand_home(self.settings)
        content = read_yaml(path)
        if not isinstance(content, dict):
            raise InputError(f"{path} should hold the sections create, join and reset.")
        merged = {}
        for key, values in content.items():
            section = str(key).strip().lower()
            if section not in _SECTIONS:
                hint = suggestion(section, _SECTIONS) or " The sections are create, join and reset."
                raise InputError(f"{path} has the unknown section {key!r}.{hint}")
            if section in merged or not isinstance(values, dict | None):
                raise InputError(f"{path} should have one section {section}, with a `name: value` on each line.")
            merged[section] = _overlay(values or {}, getattr(self, section))
        return self.model_copy(update=merged)


def _overlay(stored: Any, given: Any) -> Any:
    """`sky.hue` replaces only itself, and not the rest of `sky`."""
    if not (isinstance(stored, dict) and isinstance(given, dict)):
        return given
    return stored | {name: _overlay(stored.get(name), value) for name, value in given.items()}
