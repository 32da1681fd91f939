"""`Evolver`: a trainer whose levels a curriculum chooses."""

import json
from collections.abc import Iterable, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

from corral.algorithms.registry import ALGORITHMS, AUTO, CLONER, canonical
from corral.core.errors import CorralError, InputError, suggestion
from corral.core.files import writing
from corral.core.notices import notice
from corral.core.seeding import Stream, derive_generator
from corral.curricula.archive import Archive, kept_levels, read_levels, write_levels
from corral.curricula.curriculum_runner import CURRICULA, CurriculumRunner
from corral.curricula.level_evaluation import LevelEvaluator
from corral.curricula.ranges import Ranges
from corral.curricula.settings import CurriculumSettings, with_defaults
from corral.curricula.space import Levels, to_text
from corral.curricula.state import levels_in
from corral.data.experience import Experience
from corral.runs.config import Config
from corral.runs.storage.checkpoints import Checkpoint
from corral.runs.storage.folder import RunFolder
from corral.runs.storage.plain_values import unknown_in_levels
from corral.runs.storage.stored_config import to_data
from corral.runs.storage.trust import check_no_text, made_here, remember
from corral.training.trainer import Trainer

_FIXED = ("curriculum", "unseen", "ranges")
_UNSEEN_ARGUMENTS = 50  # so that their worst tenth is several episodes


def split_settings(settings: Mapping[str, Any], stored_algo: Any = None) -> tuple[dict[str, Any], dict[str, Any]]:
    """The curriculum's settings, and those of training. `stored_algo` is the algorithm of a run that is resumed."""
    is_built_in = canonical(settings.get("algo", stored_algo)) in ALGORITHMS
    own = {name: value for name, value in settings.items() if name in CurriculumSettings.model_fields}
    for name in settings.keys() - own.keys() - Config.model_fields.keys():
        # `Config` refuses unknown names, and knows those of a user's algorithm. This only adds the better hint.
        hint = suggestion(str(name), [*CurriculumSettings.model_fields, *Config.model_fields])
        if is_built_in and hint and hint == suggestion(str(name), CurriculumSettings.model_fields):
            raise InputError(f"Unknown setting {name!r}.{hint}")
    return own, {name: value for name, value in settings.items() if name not in own}


class Evolver(Trainer):
    """A `Trainer` for an env with a `LevelSpace`. It also takes the settings of `CurriculumSettings`.

    Every evaluation, `evaluate` included, plays levels that it never trains on.
    """

    def _take_settings(self, settings: dict[str, Any], resumed: RunFolder | None, trust: bool) -> dict[str, Any]:
        config = resumed.read_config() if resumed else {}
        if canonical(settings.get("algo")) == AUTO:
            raise InputError("Evolving levels needs one learner throughout, so name an algorithm in place of auto.")
        if ALGORITHMS.get(canonical(settings.get("algo"))) is CLONER:
            raise InputError("Cloning plays no levels. To evolve them, give the demonstrations to another algorithm.")
        self._given, rest = split_settings(settings, config.get("algo"))
        parsed, self._is_resumed = CurriculumSettings.parse(self._given), resumed is not None
        self._foreign: RunFolder | None = None
        if resumed is None:
            self._unseen = read_levels(Path(parsed.unseen).expanduser()) if parsed.unseen else []
            episodes = len(self._unseen) or (_UNSEEN_ARGUMENTS if parsed.ranges else 0)
            return ({"eval_episodes": episodes} if episodes else {}) | rest
        if not resumed.levels.exists():
            raise InputError(f"{resumed.path} holds no run of corral evolve. Start one from it, with init_from.")
        if not trust:
            resumed.check_no_links(*resumed.levels.files, resumed.levels.pictures)
        stored = resumed.levels.read_settings()
        for name in _FIXED:
            if name in self._given and getattr(parsed, name) != getattr(CurriculumSettings.parse(stored), name):
                raise InputError(f"A resume cannot change {name}. Start a new run, with init_from.")
        self._given, self._unseen = stored | self._given, read_levels(resumed.levels.unseen, unwrap=False)
        if not (trust or made_here(config)):
            self._foreign, self._env = resumed, rest.get("env", config.get("env"))
            self._check_levels(chain(map(json.loads, self._unseen), kept_levels(resumed.levels)))
        return rest

    def _check_levels(self, levels: Iterable[Any]) -> None:
        """A level is an argument of `load_level`, and one that is text may name a file."""
        if self._foreign:
            check_no_text(unknown_in_levels(levels, self._env), self._foreign.path)

    def _new_evaluator(self) -> LevelEvaluator:
        agent, envs = self._agent, self.envs
        if agent.policy.lineup:
            raise InputError(f"{envs.name} has several agents, and levels evolve only for one. Use corral train.")
        given = CurriculumSettings.parse(self._given)
        ranges = Ranges(given.ranges, self.config.env, self.config.env_kwargs) if given.ranges else None
        levels = Levels(envs, derive_generator(self.config.seed, Stream.LEVELS), ranges)
        settings = with_defaults(self._given, levels.defaults, envs.num_envs)
        if CURRICULA[settings.curriculum].needs_regret and self.config.off_policy:
            raise InputError(
                f"The {settings.curriculum} curriculum ranks levels by the critic of an on-policy algorithm. "
                f"With {self.config.algo}, choose another, such as learnability."
            )
        levels.set_aside(levels.fixed_set(1))
        if not levels.are_separate_in(envs) and settings.levels_at_once != 1:
            notice(f"The load_level of {envs.name} reaches all of its envs, so they play one level at a time.")
            settings = settings.model_copy(update={"levels_at_once": 1})
        levels.set_aside(self._unseen or levels.fixed_set(self.config.eval_episodes))
        for number, level in enumerate(self._unseen, 1):
            try:  # a mistake should show now, and not at the first evaluation
                if ranges:
                    ranges.check(json.loads(level))
                else:
                    envs.call("load_level", json.loads(level))
            except CorralError as error:
                raise InputError(f"Unseen level {number} does not load: {str(error).splitlines()[0]}") from None
        self._runner = agent.curriculum_hook = CurriculumRunner(agent, settings, levels)
        evaluator = self._runner.evaluator
        if ranges and not self._is_resumed:
            evaluator.check_starts(list(map(to_text, ranges.ends())), "The env does not start at the ranges' ends.")
        if self._unseen and not self._is_resumed:
            evaluator.check_starts(self._unseen, "An unseen level does not start. Is there one on each line?")
        return evaluator

    def _start_from(self, checkpoint: Checkpoint | None, folder: RunFolder | None) -> None:
        runner = self._runner
        if checkpoint:
            state = checkpoint.groups["teacher"]  # the file format's name for the curriculum's state
            self._check_levels(levels_in(state))
            if not runner.set_state(state):  # the envs' state goes with levels that will not be loaded again
                checkpoint.groups.pop("envs", None)
        runner.load_levels()
        if folder:
            with writing(folder.levels.path):
                folder.levels.path.mkdir(exist_ok=True)
            runner.history.archive = Archive(folder.levels, runner.log_sizes, runner.history.kept)
            write_levels(folder.levels.unseen, runner.levels.unseen)
            folder.levels.write_settings(runner.settings.model_dump(mode="json"))
            data = to_data(self.config)
            is_ours = str(data["env"]).startswith("corral/")  # any other env may go on to generate text
            remember(data, always=not is_ours or bool(unknown_in_levels(map(json.loads, self._unseen), data["env"])))
        super()._start_from(checkpoint, folder)
        runner.progress = self.progress
        self.progress.seconds.setdefault("curriculum", 0.0)

    @property
    def plan(self) -> str:
        runner = self._runner
        levels = f"{runner.settings.curriculum}: {runner.curriculum.describe()}; {len(runner.levels.unseen):,} unseen"
        ranges = f"\n{'ranges':<13} {space.describe()}" if isinstance(space := runner.levels.space, Ranges) else ""
        return f"{super().plan}\n{'levels':<13} {levels}{ranges}"

    def collect(self, steps: int) -> Experience:
        try:
            return super().collect(steps)
        finally:
            self._agent.in_episodes = False  # envs have moved on to their next levels, unseen by the curriculum
