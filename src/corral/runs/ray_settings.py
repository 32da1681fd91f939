"""The settings of `collector=ray`."""

from typing import Any, Literal

from pydantic import Field, field_validator

from corral.core.errors import InputError
from corral.core.settings import Seconds, Settings


class RaySettings(Settings):
    collector: Literal["local", "ray"] = "local"
    """Where rollouts are collected: on this machine, or by workers on Ray."""
    ray_workers: int = Field(2, ge=1, le=100_000)
    """How many workers share the `n_envs` envs."""
    ray_address: str | None = None
    """The cluster to join. By default `RAY_ADDRESS`, and without that a local Ray that ends with the run."""
    ray_cpus: float = Field(1.0, ge=0)
    """The CPUs that each worker reserves. A fraction suits a simulator that mostly waits."""
    ray_gpus: float = Field(0.0, ge=0)
    """The GPUs that each worker reserves."""
    ray_overlap: bool = False
    """`true` is another name for `overlap=true`."""
    ray_files: list[str] | Literal[False] = []
    """Files and folders to send to the nodes besides those that Corral finds; `false` to send none at all."""
    ray_wait: Seconds = Field(0.0, ge=0)
    """How long to wait for a cluster that is too small to grow, such as `10m` where it scales itself."""

    @field_validator("ray_cpus", "ray_gpus")
    @classmethod
    def _as_ray_takes_it(cls, value: float) -> float:
        if (value > 1 and not value.is_integer()) or 0 < value < 0.001:
            raise ValueError("should be a whole number, or a fraction from 0.001 to 1")
        return value

    @field_validator("ray_files", mode="before")
    @classmethod
    def _as_texts(cls, value: Any) -> Any:
        if value is False:
            return value
        return [str(path) for path in (value if isinstance(value, list | tuple) else [value])]

    @field_validator("ray_address")
    @classmethod
    def _trimmed(cls, value: str | None) -> str | None:
        return (value or "").strip() or None

    def check_collector(self) -> None:
        """Refuse Ray's settings where the collector was forgotten."""
        for name, field in RaySettings.model_fields.items():
            if "collector" not in self.model_fields_set and getattr(self, name) != field.default:
                raise InputError(f"Setting {name}={getattr(self, name)!r} needs collector=ray.")
