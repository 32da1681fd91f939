"""Race tracks: read from ROS maps, or generated from a seed."""

from corral.sims.racer.tracks.generator import generate_track
from corral.sims.racer.tracks.loading import load_track
from corral.sims.racer.tracks.track import Track

__all__ = ["Track", "generate_track", "load_track"]
