"""The Ray actor. It imports little, so that it answers soon, and PyTorch loads only once its threads are budgeted."""

import os
import sys
import tempfile
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import cloudpickle

from corral.core.errors import CorralError, InputError, MissingExtraError, SimulatorError, TrainingError

if TYPE_CHECKING:
    from corral.integrations.ray.sampler import Sampler
    from corral.integrations.ray.shipping import Parcel

VERSION: str = sys.modules["corral"].__version__  # the package's root imports every layer, so none may import it


class SamplerActor:
    """Holds one worker's sampler, and for a while those of lost workers that the cluster has no room for."""

    def __init__(self, variables: Mapping[str, str]) -> None:
        os.environ.update(variables)
        self._folder = tempfile.TemporaryDirectory(prefix="corral-files-")
        self._options: dict[str, Any] | None = None
        self._samplers: dict[int, Sampler] = {}

    def version(self) -> str:
        return VERSION

    def run(self, worker: int, method: str, *arguments: Any) -> Any:
        """A method's result. An error is returned, not raised, or Ray would bury its message in two tracebacks."""
        try:
            if method == "open":
                return _pickled(self._open(worker, *arguments))
            result = getattr(self._samplers[worker], method)(*arguments)
            return result if method == "sample" else _pickled(result)
        except (CorralError, AttributeError) as error:
            return Failure(error)
        except Exception as error:
            return Failure(SimulatorError(f"{type(error).__name__}: {error}\n{traceback.format_exc()}"))

    def _open(self, worker: int, parcel: "Parcel", *arguments: Any) -> Any:
        self._options = self._options or parcel.unpack(Path(self._folder.name))
        from corral.integrations.ray.sampler import Sampler

        self.release(worker)
        self._samplers[worker] = Sampler(self._options, *arguments)
        return self._samplers[worker].describe()

    def release(self, worker: int) -> None:
        if sampler := self._samplers.pop(worker, None):
            sampler.envs.close()

    def close(self) -> None:
        with self._folder:
            for worker in list(self._samplers):
                self.release(worker)


def _pickled(result: Any) -> bytes:
    """The learner unpickles it itself, since it may first have to import the env's file."""
    try:
        return bytes(cloudpickle.dumps(result))
    except Exception as error:
        raise InputError(f"The env's answer cannot be sent to the learner: {error}.") from None


class Failure:
    KINDS = (InputError, MissingExtraError, TrainingError, SimulatorError, CorralError, AttributeError)

    def __init__(self, error: Exception) -> None:
        self.kind = next(kind for kind in self.KINDS if isinstance(error, kind))
        self.message = str(error)
