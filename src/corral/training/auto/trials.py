"""Notices that the learner is stuck, and spends part of the budget on others.

A stuck learner is set aside as the *leader*, and a *challenger* starts from fresh weights on the same envs. One that
beats the run's best evaluation takes the leader's place. One that will not get there in time is dropped. The last
part of the budget always goes to the leader.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from corral.core.errors import InputError
from corral.core.notices import notice
from corral.envs.engine.buffers import Episode
from corral.runs.agent import Agent
from corral.runs.auto_state import AutoState, Candidate
from corral.runs.devices import choose_device
from corral.runs.evaluation import Evaluation
from corral.runs.learning_curve import Trend
from corral.runs.progress import Progress
from corral.runs.storage.records import Records
from corral.runs.storage.set_aside import SetAside
from corral.training.assembly import new_agent
from corral.training.auto.candidates import challengers, config_of, record_settings
from corral.training.auto.survey import limit_warm_up

# All are shares of the budget.
_BETWEEN_POINTS = 1 / 80
_BETWEEN_VERDICTS = 0.05
_BEFORE_FIRST_VERDICT = 0.1  # that a learner has had
_LONGEST_PATIENCE = 0.25  # after which a challenger is judged, however few steps it has taken
_LEFT_TO_START_A_TRIAL = 0.35
_LEFT_FOR_THE_LEADER = 0.2


class Trials:
    """The loop calls `observe` after each update. If that asks for a decision, it evaluates and calls `decide`.

    Args:
        get_agent: Returns the one in training.
        progress: The run's counters, with the state of `algo=auto`.
        records: Writes to the run folder, if there is one.
        use_agent: Puts another agent in the place of the one in training.
    """

    def __init__(
        self,
        get_agent: Callable[[], Agent],
        progress: Progress,
        records: Records | None,
        use_agent: Callable[[Agent], None],
    ) -> None:
        assert progress.auto
        self._get_agent, self.progress, self.records, self._use_agent = get_agent, progress, records, use_agent
        self.state: AutoState = progress.auto
        self.wants_decision = False  # after the latest update
        self._set_aside = SetAside(records.folder if records else None)
        if self.state.leader and not self._set_aside.read(self.state.leader_step):
            notice(f"The saved state of {self.state.leader.name} is lost, so {self._learner.name} takes its place.")
            self.state.leader = None

    @property
    def agent(self) -> Agent:
        return self._get_agent()

    @property
    def is_on(self) -> bool:
        """Whether the learner in training is a challenger."""
        return self.state.leader is not None

    @property
    def _learner(self) -> Candidate:
        assert self.state.learner
        return self.state.learner

    @property
    def _own_steps(self) -> int:
        return self.progress.steps - self.progress.other_steps

    def _shares(self) -> tuple[float, float]:
        """The part of the budget that the learner has had, and the part that is left."""
        progress = self.progress
        if whole := progress.goal_seconds:
            return (progress.clock_seconds - progress.other_seconds) / whole, 1 - progress.clock_seconds / whole
        whole = self.agent.config.total_steps or 1
        return self._own_steps / whole, 1 - progress.steps / whole

    def observe(self, episodes: Sequence[Episode]) -> bool:
        """Add the episodes to the learner's curve, and return whether a decision on it is due."""
        state, learner, (had, left) = self.state, self._learner, self._shares()
        if (budget := self.progress.goal_seconds or self.agent.config.total_steps or 0) != state.budget:
            state.budget, state.next_point, state.next_verdict = budget, 0.0, 0.0  # a further call has stretched it
            self._follow_budget()
        if episodes:
            learner.curve.add(float(episode.total_reward) for episode in episodes)
        has_new_point = had >= state.next_point and learner.curve.close_point(self._own_steps)
        if has_new_point:
            state.next_point = had + _BETWEEN_POINTS
        is_ripe = had >= max(_BEFORE_FIRST_VERDICT, state.next_verdict)
        has_had_steps = self._own_steps >= learner.patience
        if state.leader:
            self.wants_decision = left <= _LEFT_FOR_THE_LEADER or (
                is_ripe and (has_had_steps or had >= _LONGEST_PATIENCE)
            )
        else:
            self.wants_decision = has_new_point and is_ripe and has_had_steps and bool(self._challengers_to(learner))
        return self.wants_decision

    def _follow_budget(self) -> None:
        """Challengers are proposed for the budget that the run has now, and not for that of its first call."""
        state, survey = self.state, self.state.survey
        if survey and self.progress.goal_seconds is None:
            state.survey = replace(survey, steps=max(survey.steps, state.budget))
        elif survey and survey.step_seconds:
            state.survey = replace(survey, steps=math.inf, seconds=state.budget)

    def _trend(self, leader: Candidate) -> Trend:
        """One that has been set aside is judged as if it had one more doubling, since it was found stuck."""
        had, left = self._shares()
        return leader.curve.trend(1 if self.is_on else max(math.log2(1 + left / had), 1))

    def _challengers_to(self, leader: Candidate) -> list[Candidate]:
        """None unless it is stuck, and only those for which the rest of the budget is enough."""
        survey, progress, left = self.state.survey, self.progress, self._shares()[1]
        if survey is None or left < _LEFT_TO_START_A_TRIAL or (trend := self._trend(leader)) == "rising":
            return []
        steps = left * (self.agent.config.total_steps or math.inf)
        if progress.seconds_left is not None and survey.step_seconds:
            steps = replace(survey, steps=math.inf, seconds=progress.seconds_left).affordable_steps()
        return [one for one in challengers(self.state, leader, trend, self.agent.config) if one.patience <= steps]

    def counts(self, result: Evaluation) -> bool:
        """Whether an evaluation counts for the best policy. A challenger's must win by more than chance."""
        best, config = self.progress.best, self.agent.config
        if not self.state.leader:
            return True
        spread = result.std
        if len(self.progress.best_returns) == len(result.returns):  # both played the same episodes, whose luck cancels
            spread = min(spread, float(np.std(np.subtract(result.returns, self.progress.best_returns))))
        is_better = best is None or result.mean - 2 * spread / math.sqrt(len(result.returns)) > best
        if not (is_better or (config.stop_reward is not None and result.mean >= config.stop_reward)):
            return False
        self._tell(f"{self._learner.name} beats {self.state.leader.name}, and takes its place")
        self.state.leader, self.state.next_verdict = None, self._shares()[0] + _BETWEEN_VERDICTS
        return True

    def decide(self, result: Evaluation | None) -> None:
        """Go on, or change the learner. `result` is None if the evaluation did not finish in time."""
        state, learner, (had, left) = self.state, self._learner, self._shares()
        if state.leader:
            if not (result and left > _LEFT_FOR_THE_LEADER and self._may_catch_up(result, had, left)):
                self.drop_challenger(f"is unlikely to beat {state.leader.name}")
                return
        elif result and had >= state.next_verdict and self._start_trial(learner):
            return
        state.next_verdict = had + _BETWEEN_VERDICTS

    def _may_catch_up(self, result: Evaluation, had: float, left: float) -> bool:
        """Whether it would beat the best score if each doubling of its steps brought as much as the last."""
        curve, doublings = self._learner.curve, math.log2(1 + (left - _LEFT_FOR_THE_LEADER) / had)
        return curve.trend(1) == "rising" and result.mean + doublings * curve.gain > (self.progress.best or 0.0)

    def drop_challenger(self, reason: str, tries_next: bool = True) -> None:
        """Start the next trial, or go back to the leader."""
        leader = self.state.leader
        assert leader
        self._tell(f"{self._learner.name} {reason}, and is dropped")
        if tries_next and self._start_trial(leader):
            return
        agent = self._new_agent(leader)
        self._set_aside.restore(agent)
        self._tell(f"going on with {leader.name}")
        self.state.leader, self.progress.evaluated_at = None, self.progress.steps  # it was scored when it was set aside
        self._switch(leader, agent)

    def _start_trial(self, leader: Candidate) -> bool:
        """Returns whether there was anything to try."""
        state, progress = self.state, self.progress
        for challenger in self._challengers_to(leader):
            state.tried.append(challenger.name)
            try:
                agent = self._new_agent(challenger)
            except InputError:  # it does not suit the actions, the memory or the user's settings
                continue
            assert state.survey
            limit_warm_up(agent, state.survey)
            record_settings(challenger, agent.config, state.given)
            if state.leader is None:
                leader.steps, leader.seconds = self._own_steps, progress.clock_seconds - progress.other_seconds
                self._set_aside.keep(self.agent, progress.steps)
                state.leader, state.leader_step = leader, progress.steps
            symptom = "has not risen" if leader.curve.trend(1) == "flat" else "has levelled off"
            self._tell(f"the return of {leader.name} {symptom}; trying {challenger.name} from scratch")
            self._switch(challenger, agent)
            return True
        return False

    def _new_agent(self, candidate: Candidate) -> Agent:
        config = config_of(candidate, self.agent.config, self.state.given)
        config.check_algorithm()
        agent = new_agent(config, self.agent.envs, choose_device(config.device))
        agent.policy.env = self.agent.policy.env
        return agent

    def _switch(self, candidate: Candidate, agent: Agent) -> None:
        self.progress.switch_learner(candidate)
        agent.fresh_starts, agent.policy.steps = self.agent.fresh_starts, self.progress.steps
        self._use_agent(agent)
        if self.records:
            self.records.save()
        self.tidy()

    def tidy(self) -> None:
        """After a checkpoint: let go of a former leader's state."""
        self._set_aside.forget_all_but(self.state.leader_step if self.is_on else None)

    def _tell(self, event: str) -> None:
        self.state.events.append(f"auto at {self.progress.steps:,}: {event}")
