"""`corral compare` for runs that evolved their levels: every group plays the same levels, which none has trained on."""

import json
from collections.abc import Callable
from pathlib import Path

import numpy as np

from corral.core.errors import InputError
from corral.curricula.archive import read_levels
from corral.curricula.level_evaluation import one_level_each
from corral.curricula.ranges import Ranges
from corral.curricula.settings import CurriculumSettings
from corral.curricula.space import Levels
from corral.envs.engine.envs import Envs
from corral.nn.policy import Policy
from corral.reporting.comparison.scoring import ScoredGroup, Scoring
from corral.runs.opening import SHARED
from corral.runs.storage.plain_values import unknown_in_levels
from corral.runs.storage.trust import check_no_text, made_here

_FIRST_FRESH_SEED = 2**19  # above those of a run's own unseen levels, by which it chose its best policy


def _check_arguments(ranges: Ranges, levels: list[str], file: Path) -> None:
    try:
        for level in levels:
            ranges.check(json.loads(level))
    except InputError as error:
        raise InputError(f"A level in {file} does not load: {error}") from None


class LevelScoring(Scoring):
    def choose_levels(
        self, scored: ScoredGroup, groups: list[ScoredGroup], policy: Policy, envs: Envs
    ) -> Callable[[int], int] | None:
        """Those of the first evolved group on that env: its file of unseen levels, or else new ones."""
        runs = (one.group.runs[0] for one in groups)
        alike = (run for run in runs if run.settings.get("env") == scored.group.runs[0].settings.get("env"))
        run = next((run for run in alike if run.folder.levels.exists()), None)
        if self.env or self.env_kwargs or not run:  # a level would replace the map or the value that was asked for
            return None
        settings, env = CurriculumSettings.parse(run.folder.levels.read_settings()), policy.env.get("eval_env")
        env = policy.env.get("env") if env in (None, SHARED) else env  # only the one that is open has been trusted
        ranges = Ranges(settings.ranges, env, {}) if settings.ranges else None
        levels = Levels(envs, np.random.default_rng(), ranges)
        if settings.unseen:
            if not self.trust:
                run.folder.check_no_links(run.folder.levels.unseen)
            levels.set_aside(read_levels(run.folder.levels.unseen, unwrap=False))
            if ranges:
                _check_arguments(ranges, levels.unseen, run.folder.levels.unseen)
            elif not (self.trust or made_here(run.folder.read_config())):
                check_no_text(unknown_in_levels(map(json.loads, levels.unseen), env), run.folder.path)
        else:
            levels.set_aside(levels.fixed_set(self.episodes, _FIRST_FRESH_SEED))
        scored.levels = "the unseen levels" if settings.unseen else "new levels"
        return one_level_each(envs, levels, levels.unseen_for(self.episodes))
