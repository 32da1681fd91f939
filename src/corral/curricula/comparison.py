"""`corral compare` for runs that evolved their levels: every group plays the same levels, which none has trained on."""

import itertools
import json
from collections.abc import Callable

import numpy as np

from corral.curricula.archive import read_levels
from corral.curricula.level_evaluation import one_level_each
from corral.curricula.ranges import Ranges
from corral.curricula.settings import CurriculumSettings
from corral.curricula.space import Levels
from corral.envs.engine.envs import Envs
from corral.nn.policy import Policy
from corral.reporting.comparison.scoring import ScoredGroup, Scoring
from corral.runs.storage.plain_values import unknown_in_levels
from corral.runs.storage.trust import check_no_text, made_here

_FIRST_FRESH_SEED = 2**19  # above those of a run's own unseen levels, by which it chose its best policy


class LevelScoring(Scoring):
    def choose_levels(
        self, scored: ScoredGroup, groups: list[ScoredGroup], policy: Policy, envs: Envs
    ) -> Callable[[int], int] | None:
        """Those of the first evolved group on that env: its file of unseen levels, or else new ones."""
        runs = (one.group.runs[0] for one in groups)
        alike = (run for run in runs if run.settings.get("env") == scored.group.runs[0].settings.get("env"))
        if self.env or not (run := next((run for run in alike if run.folder.levels.exists()), None)):
            return None
        settings, env = CurriculumSettings.parse(run.folder.levels.read_settings()), policy.env.get("env")
        ranges = Ranges(settings.ranges, env, {})
        levels = Levels(envs, np.random.default_rng(), ranges if settings.ranges else None)
        if settings.unseen:
            levels.set_aside(read_levels(run.folder.levels.unseen, unwrap=False))
            for level in map(json.loads, levels.unseen if settings.ranges else ()):
                ranges.check(level)
            if not (self.trust or made_here(run.folder.read_config())):
                check_no_text(unknown_in_levels(map(json.loads, levels.unseen), env), run.folder.path)
        else:
            levels.set_aside(levels.fixed_set(self.episodes, _FIRST_FRESH_SEED))
        scored.levels = "the unseen levels" if settings.unseen else "new levels"
        return one_level_each(envs, levels, list(itertools.islice(itertools.cycle(levels.unseen), self.episodes)))
