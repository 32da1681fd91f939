"""Compares the reset rule that a batched env declares with the one that its steps show."""

from collections.abc import Iterator

import numpy as np

from corral.core.spaces import Array
from corral.envs.checker.findings import CheckFinding, UncheckableError
from corral.envs.checker.subject import Step, Subject
from corral.envs.engine.buffers import allocate_buffers
from corral.envs.engine.rule_inference import RuleInference

_ENOUGH_ENDINGS = 20  # to contradict a declared rule by how observations look
_DOES = {
    "same_step": "resets in the step that ends an episode",
    "next_step": "resets in the step after an episode's end",
    "disabled": "never resets by itself",
}


class RuleWatcher:
    """Where no rule is declared, the subject follows the inferred one, as training does."""

    def __init__(self, subject: Subject, starts: list[Array]) -> None:
        self.subject = subject
        self.buffers = allocate_buffers(subject.layout, subject.action_layout, subject.count)
        self._show(starts)
        self.inference = RuleInference(self.buffers)
        self.inference.after_reset(np.ones(subject.count, bool))
        self.ended = np.zeros(subject.count, bool)
        self.endings, self.hides_final = 0, False

    def _show(self, observations: list[Array]) -> None:
        with np.errstate(all="ignore"):  # a value that does not fit is another finding
            for buffer, leaf in zip(self.buffers.observations, observations, strict=True):
                buffer[...] = leaf

    def after_step(self, step: Step) -> Array:
        """Returns the envs in which the step was no transition."""
        subject, buffers = self.subject, self.buffers
        shows_final = bool(step.info.keys() & {"final_obs", "final_observation"})
        fillers = self.ended & (subject.rule == "next_step")
        if (fillers & (step.rewards != 0)).any() and subject.declared_rule:
            problem = "It declares next-step resets, but pays a reward in the step after an episode's end."
            subject.note(CheckFinding("reset-rule", problem))
        if not self.inference.is_settled:
            self._show(step.observations)
            buffers.rewards[:], buffers.terminated[:], buffers.truncated[:] = step[1:4]
            inferred_fillers = self.inference.after_step(shows_final)
            if not subject.declared_rule:
                subject.rule, fillers = self.inference.rule, inferred_fillers
            elif self.inference.rule == "disabled":
                raise UncheckableError("reset-rule", self._contradiction())
        self.ended = step.terminated | step.truncated
        self.endings += int(self.ended.sum())
        self.hides_final |= bool(step.truncated.any()) and not shows_final
        return fillers

    def _contradiction(self) -> str:
        return f"It declares that it {_DOES[str(self.subject.declared_rule)]}, but it {_DOES[self.inference.rule]}."

    def judge(self) -> Iterator[CheckFinding]:
        declared, shown = self.subject.declared_rule, self.inference.rule
        is_clear = self.inference.is_settled or (shown == "next_step" and self.endings >= _ENOUGH_ENDINGS)
        if declared is None:
            found = f"it {_DOES[shown]}" if self.endings else "no episode ended here"
            problem = f"This batched env does not say when it resets. Corral works that out from its steps: {found}."
            yield CheckFinding("reset-rule", problem, is_fault=False)
        elif is_clear and shown != declared:
            yield CheckFinding("reset-rule", self._contradiction())
        if self.hides_final and self.subject.rule == shown == "same_step":
            problem = "It hides the last observation at a time limit, so the one before is bootstrapped from."
            yield CheckFinding("final-observation", problem, is_fault=False)
