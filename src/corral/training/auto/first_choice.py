"""Chooses the learner with which a run starts, and opens the envs for it."""

import math
from contextlib import suppress
from dataclasses import replace

import torch

from corral.algorithms.proposals import Survey
from corral.algorithms.registry import ALGORITHMS
from corral.core.errors import InputError, SimulatorError
from corral.envs.adapters.remote_names import is_remote
from corral.envs.adapters.tensors import tensor_device
from corral.envs.engine.envs import Envs
from corral.envs.multi_agent.views import roster_of
from corral.nn.actions import ActionCoding
from corral.runs import presets
from corral.runs.agent import Agent
from corral.runs.auto_state import AutoState, Candidate
from corral.runs.config import Config
from corral.runs.opening import has_own_count, takes_a_count
from corral.training.assembly import new_agent, open_training_envs
from corral.training.auto.candidates import algorithms_for, first_candidates, plain_candidate, record_settings
from corral.training.auto.survey import describe_survey, limit_warm_up, survey_simulator


class FirstChoice:
    """Until `choose` is called, a scout with default settings stands in for the learner.

    Args:
        given: The user's settings, with `algo=auto`.
        device: The one that is available.
    """

    def __init__(self, given: Config, device: torch.device) -> None:
        self.values = {name: value for name, value in given.given().items() if name != "algo"}
        self.state = AutoState(sorted(self.values))
        self._given, self._device = given, device
        self._envs: Envs | None = None
        self._is_count_settled = bool(
            given.n_envs or "num_envs" in given.env_kwargs or has_own_count(given.env) or is_remote(given.env)
        )
        if not (algorithms := algorithms_for(self.values)):
            raise InputError("No algorithm takes all of these settings. Name one with algo, to see which it refuses.")
        self._algorithms, self._scouting = algorithms, Config.parse(self.values | {"algo": algorithms[0]})

    @property
    def may_reopen_envs(self) -> bool:
        return self.is_pending and not self._is_count_settled

    @property
    def is_pending(self) -> bool:
        return self.state.learner is None

    def start(self) -> Agent:
        """The learner if the settings say enough about the budget, and otherwise the scout."""
        given, limit = self._given, self._given.time_limit or math.inf
        depends_on_actions = self._scouting.algorithm.actions != "any"  # which algorithm's preset would apply
        scout = self.scout() if depends_on_actions and given.collector == "local" else None
        if given.total_steps:
            return self.choose(given.total_steps, limit, scout)
        if given.total_time or self._settled_reason():
            return self.choose(math.inf, min(given.total_time or math.inf, limit), scout)
        return scout or self.scout()

    def scout(self, keeps_envs: bool = False) -> Agent:
        """One env is quick to open, and shows whole episodes soonest. With `keeps_envs` it gets the usual number."""
        # A batch of one would say little about the cost of a step.
        is_usual = self._is_count_settled or keeps_envs or takes_a_count(self._given)
        count = presets.default_env_count(self._scouting) if is_usual else 1
        envs = self._open(self._scouting, count)
        has_own_number = envs.num_envs != count or (count == 1 and envs.engine.description.batch_size is not None)
        self._is_count_settled |= keeps_envs or has_own_number or tensor_device(envs) is not None
        for algo in self._algorithms:
            with suppress(InputError):  # it takes other actions
                for actions in roster.action_spaces if (roster := roster_of(envs)) else [envs.single_action_space]:
                    ActionCoding(actions, self._given, ALGORITHMS[algo].actions)
                self._scouting = Config.parse(self.values | {"algo": algo})
                break
        return new_agent(self._scouting, envs, self._device)

    def choose(self, steps: float, seconds: float, scout: Agent | None = None) -> Agent:
        """The agent for that budget, in which either part may be infinite."""
        if reason := self._settled_reason():
            return self._build(plain_candidate(self._scouting.algo, reason))
        scout = scout or self.scout()
        survey = survey_simulator(scout.learner, steps, seconds)
        if lineup := scout.policy.lineup:
            survey = replace(survey, has_several_agents=True, is_self_play=len(lineup.sides) > 1)
        self.values |= {"sides": scout.config.sides} if scout.config.sides else {}  # finding them takes steps
        was_settled = self._is_count_settled
        agent = self._follow_proposals(survey)
        if self._is_count_settled != was_settled:  # they were made for a number of envs that would not start
            agent = self._follow_proposals(survey)
        for learner in agent.learners:
            limit_warm_up(learner, survey)
        return agent

    def _follow_proposals(self, survey: Survey) -> Agent:
        survey = replace(survey, n_envs=self._envs.num_envs if self._envs and self._is_count_settled else None)
        whole_batch = {"eval_episodes": survey.n_envs} if survey.tensor_device else {}  # no proposal may lower that
        for candidate in first_candidates(survey, whole_batch | self.values):
            with suppress(InputError):  # it does not suit the actions, the memory or the user's settings
                agent = self._build(candidate, preset=False)
                break
        else:
            candidate = plain_candidate(self._scouting.algo, "it takes the given settings")
            agent = self._build(candidate, preset=False)
        candidate.reasons.insert(0, f"found {describe_survey(survey)}")
        self.state.survey = survey
        return agent

    def _settled_reason(self) -> str | None:
        """Why there is nothing to choose, if so."""
        if self._given.collector != "local":
            return "Ray's workers are built for one learner"
        if presets.family_of(self._scouting).name:
            return "it has a tuned preset for this env"
        return None

    def _build(self, candidate: Candidate, **more: bool) -> Agent:
        chosen = dict(candidate.chosen)
        count = chosen.pop("n_envs", None)
        config = Config.parse(chosen | self.values | more)
        config.check_algorithm()
        agent = new_agent(config, self._open(config, count), self._device)
        record_settings(candidate, agent.config, self.state.given)
        self.state.learner, self.state.tried = candidate, [candidate.name]
        return agent

    def _open(self, config: Config, count: int | None) -> Envs:
        """That many envs, or the default number."""
        count, former = count or presets.default_env_count(config), self._envs
        if former is not None and (self._is_count_settled or former.num_envs == count):
            return former
        if former is None or former.engine.description.batch_size is None:
            self.close()  # first, as they may hold a port or a licence
            self._envs = open_training_envs(config, count)
            return self._envs
        try:  # a batch is enough to train on, so it stays until another has started
            self._envs = open_training_envs(config, count)
        except SimulatorError:
            self._is_count_settled = True
            return former
        former.close()
        return self._envs

    def close(self) -> None:
        """End the envs."""
        envs, self._envs = self._envs, None
        if envs is not None:
            envs.close()
