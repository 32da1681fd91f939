"""Streams frames to an H.264 MP4 or a GIF, holding only a few in memory."""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import suppress
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from av.container import OutputContainer
from av.video.stream import VideoStream
from PIL import Image

from corral.core.cores import available_cores
from corral.core.errors import InputError, StorageError
from corral.core.files import partial_name, replace_file, sync_file, writing
from corral.core.spaces import Array
from corral.reporting.viewing.pictures import enlarged, resized

_BT601 = 6  # the matrix that FFmpeg converts with; untagged, browsers guess another for large pictures
_GIF_TICK = Fraction(1, 100)
_SHORTEST_GIF_FRAME = 2  # ticks; browsers show a shorter frame for a tenth of a second


def video_format(path: Path) -> str:
    if path.suffix.lower() not in (".mp4", ".gif"):
        raise InputError(f"A video's name must end in .mp4 or .gif, and {path} does not.")
    return path.suffix.lower()[1:]


def write_video(path: Path, frames: Iterable[Array], frame_rate: float, overwrite: bool = False) -> Path:
    """Write RGB frames, at least one, and return the file. Where `path` is taken, it gets a number.

    The file appears only once it is whole.
    """
    kind, rate = video_format(path), Fraction(frame_rate).limit_denominator(1001)
    partial = partial_name(path)
    try:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            # With its index in front, an MP4 plays before it has fully loaded.
            options = {"movflags": "faststart"} if kind == "mp4" else {}
            with av.open(str(partial.absolute()), "w", format=kind, options=options) as container:
                (_encode_mp4 if kind == "mp4" else _encode_gif)(container, _of_one_size(frames), rate)
            with partial.open("ab") as file:
                sync_file(file)
            return replace_file(partial, path if overwrite else _unused(path))
    except av.FFmpegError as error:
        raise StorageError(f"Cannot write {path}: {error.strerror}.") from None
    finally:
        with suppress(OSError):
            partial.unlink()


def _unused(path: Path) -> Path:
    numbered = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))
    return next(name for name in itertools.chain([path], numbered) if not name.exists())


def _of_one_size(frames: Iterable[Array]) -> Iterator[Array]:
    size = None
    for frame in frames:
        size = size or enlarged(frame).shape[:2]
        yield resized(frame, *size)


def _encode_mp4(container: OutputContainer, frames: Iterable[Array], rate: Fraction) -> None:
    stream = container.add_stream("libx264", rate, {"preset": "veryfast", "crf": "23"})
    stream.pix_fmt = "yuv420p"  # the one layout that every browser plays
    stream.codec_context.colorspace = _BT601
    stream.codec_context.thread_count = min(4, available_cores())
    for index, frame in enumerate(frames):
        height, width = frame.shape[:2]
        if height % 2 or width % 2:  # that layout needs even sides
            frame = np.pad(frame, ((0, height % 2), (0, width % 2), (0, 0)), mode="edge")
        _add(container, stream, av.VideoFrame.from_ndarray(frame, format="rgb24"), index)
    container.mux(stream.encode(None))


def _encode_gif(container: OutputContainer, frames: Iterable[Array], rate: Fraction) -> None:
    stream = container.add_stream("gif", min(rate, 1 / (_GIF_TICK * _SHORTEST_GIF_FRAME)))
    stream.pix_fmt = "pal8"
    stream.codec_context.time_base = _GIF_TICK
    next_tick = 0
    for index, frame in enumerate(frames):
        tick = round(index / rate / _GIF_TICK)
        if tick >= next_tick:
            _add(container, stream, _with_palette(frame), tick)
            next_tick = tick + _SHORTEST_GIF_FRAME
    container.mux(stream.encode(None))


def _with_palette(frame: Array) -> av.VideoFrame:
    """A palette for each frame, since one for the whole clip would need all frames at once."""
    image = Image.fromarray(frame).quantize(255, Image.Quantize.FASTOCTREE)
    colours = np.reshape(image.getpalette() or [], (-1, 3))
    palette = np.full((256, 4), 255, np.uint8)  # alpha comes first
    palette[: len(colours), 1:] = colours
    return av.VideoFrame.from_ndarray((np.asarray(image), palette), format="pal8")  # type: ignore[arg-type]


def _add(container: OutputContainer, stream: VideoStream, frame: av.VideoFrame, time: int) -> None:
    if time == 0:
        stream.width, stream.height = frame.width, frame.height
    frame.pts = time
    container.mux(stream.encode(frame))
