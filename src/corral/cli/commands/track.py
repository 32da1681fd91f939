from pathlib import Path
from typing import Annotated

import typer

from corral.core.errors import InputError


def command(
    map_or_seed: Annotated[
        str, typer.Argument(metavar="MAP", help="A ROS map's YAML file, or a seed for a generated circuit.")
    ],
    out: Annotated[
        Path | None,
        typer.Option(metavar="PNG", help="Where to draw it.", show_default="NAME-track.png"),
    ] = None,
    centerline: Annotated[Path | None, typer.Option(metavar="CSV", help="A centreline or raceline to follow.")] = None,
    direction: Annotated[str | None, typer.Option(metavar="NAME", help="clockwise or anticlockwise.")] = None,
    free_thresh: Annotated[
        float | None, typer.Option(metavar="N", help="Takes the place of the YAML's. 0.25 frees unexplored space.")
    ] = None,
) -> None:
    """Measure a race map, and draw its walls, centreline and start."""
    from corral.sims.racer.tracks import generate_track, load_track
    from corral.sims.racer.tracks.curves import parse_direction
    from corral.sims.racer.tracks.picture import save_picture

    way_round = parse_direction(direction)
    if map_or_seed.isdecimal() and len(map_or_seed) < 100 and not Path(map_or_seed).is_file():
        if centerline is not None or free_thresh is not None:
            raise InputError("--centerline and --free-thresh apply to a map file, not to a seed.")
        track = generate_track(int(map_or_seed), direction=way_round)
    else:
        track = load_track(map_or_seed, centerline=centerline, direction=way_round, free_thresh=free_thresh)

    x, y = track.centerline[0]
    print(track.name)
    print(f"  length           {track.length:.1f} m")
    print(f"  narrowest width  {track.narrowest_width:.2f} m")
    print(f"  direction        {track.direction}")
    print(f"  start            x {x:z.2f} m, y {y:z.2f} m", flush=True)
    out = out or Path(f"{track.name}-track.png")
    save_picture(track, out)
    print(f"  picture          {out}")
