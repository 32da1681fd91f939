"""Ranks what the algorithms propose, and joins it with the user's settings, which always win."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from corral.algorithms.proposals import Choice, Proposal, Survey
from corral.algorithms.registry import ALGORITHMS, DEFAULT_ALGORITHM, LEARNER_SETTINGS
from corral.algorithms.settings import AlgorithmSettings
from corral.core.errors import InputError
from corral.nn.encoders import code_named_by, named
from corral.runs.auto_state import AutoState, Candidate
from corral.runs.config import Config
from corral.runs.learning_curve import Trend
from corral.runs.storage.stored_config import to_data

_IMAGE_SETTINGS = ("encoder", "encoder_kwargs", "image_layout", "resize", "grayscale", "normalize_images")
_EVALUATION_SETTINGS = ("eval_every", "eval_env", "eval_env_kwargs")  # the survey cannot tell what those cost


def belongs_to_an_algorithm(name: str) -> bool:
    """Whether only some algorithms have this setting, or it does not mean the same to all."""
    return name in ("n_steps", "ent_coef") or (name in LEARNER_SETTINGS and name not in AlgorithmSettings.model_fields)


def algorithms_for(given: Mapping[str, Any]) -> list[str]:
    """Those that heed all these settings, with the default first."""

    def heeds(algo: str, name: str) -> bool:
        if name == "n_steps" and ALGORITHMS[algo].off_policy != ALGORITHMS[DEFAULT_ALGORITHM].off_policy:
            return any(not ALGORITHMS[DEFAULT_ALGORITHM].uses(other, given[other]) for other in names)
        return ALGORITHMS[algo].uses(name, given[name]) or given[name] == Config.model_fields[name].default

    names = given.keys() & LEARNER_SETTINGS
    ordered = sorted(
        (algo for algo in ALGORITHMS if ALGORITHMS[algo].learns_from_envs), key=lambda algo: algo != DEFAULT_ALGORITHM
    )
    return [algo for algo in ordered if all(heeds(algo, name) for name in names)]


def _is_on(name: str, given: Mapping[str, Any]) -> bool:
    return name in given and given[name] != Config.model_fields[name].default


def _settled_by(given: Mapping[str, Any]) -> set[str]:
    """The user's settings, and those that would clash with them."""
    settled = set(given)
    if _is_on("use_sde", given):
        settled |= {"noise_correlation", "log_std_init"}
    if code_named_by(named(given.get("encoder"))):  # it was written for the observations as they are
        settled.add("frame_stack")
    return settled


def _proposals(survey: Survey, given: Mapping[str, Any]) -> dict[str, Proposal]:
    keeps_images = any(_is_on(name, given) for name in _IMAGE_SETTINGS) and given.get("encoder") != "mlp"
    survey = replace(survey, batch_size=given.get("batch_size"), keeps_images=keeps_images)
    survey = replace(survey, has_demonstrations=bool(given.get("demonstrations")))
    own = (algo for algo in algorithms_for(given) if "propose" in vars(ALGORITHMS[algo]))
    return {algo: proposal for algo in own if (proposal := ALGORITHMS[algo].propose(survey)) and proposal.merit > 0}


def _spelled(settings: Mapping[str, Any]) -> str:
    return " ".join(f"{name}={str(value).lower().replace(' ', '')}" for name, value in settings.items())


def _extended(candidate: Candidate, choices: Sequence[Choice], settled: Collection[str]) -> Candidate:
    """A fresh candidate with these choices too, less their settings that are settled or that a later one replaces."""
    chosen, reasons = dict(candidate.chosen), list(candidate.reasons)
    for index, choice in enumerate(choices):
        overruled = {*settled, *(name for later in choices[index + 1 :] for name in later.settings)}
        if settings := {name: value for name, value in choice.settings.items() if name not in overruled}:
            chosen |= settings
            reasons.append(f"{_spelled(settings)}: {choice.reason}")
    return Candidate(candidate.name, chosen, reasons, candidate.patience)


def plain_candidate(algo: str, reason: str, patience: int = 0) -> Candidate:
    return Candidate(algo, {"algo": algo}, [f"algo={algo}: {reason}"], patience)


def first_candidates(survey: Survey, given: Mapping[str, Any]) -> list[Candidate]:
    """In order of merit."""
    settled = {*_settled_by(given), *(["n_envs"] if survey.n_envs else [])}
    ranked = sorted(_proposals(survey, given).items(), key=lambda pair: -pair[1].merit)
    shared = _more_evaluation(survey) if given.keys().isdisjoint(_EVALUATION_SETTINGS) else []
    return [
        _extended(plain_candidate(algo, one.reason, one.patience), [*one.choices, *shared], settled)
        for algo, one in ranked
    ]


def _more_evaluation(survey: Survey) -> list[Choice]:
    """With few episodes, luck picks the best policy and decides the trials."""
    length = survey.time_limit if survey.time_limit < math.inf else max(10 * survey.episode_length, 200)
    episodes = int(min(survey.affordable_steps(2e-5) / 200 / length, 50))
    return [Choice("episodes are cheap, and more give a surer score", eval_episodes=episodes)] if episodes >= 15 else []


def challengers(state: AutoState, leader: Candidate, trend: Trend, config: Config) -> list[Candidate]:
    """The untried remedies for a stuck leader, and the other algorithms, in order of merit.

    They share the run's envs and its evaluations, so they differ only in the learner's settings.
    """
    assert state.survey
    # A clone starts high, and in self-play the opponents improve too, so a flat curve does not show that it is stuck.
    if config.demonstrations or state.survey.has_several_agents:
        return []
    given = {name: getattr(config, name) for name in state.given if name in Config.model_fields}
    settled = {*_settled_by(given), "action_mask", *(Config.model_fields.keys() - LEARNER_SETTINGS)}
    found: list[tuple[float, Candidate]] = []
    for algo, proposal in _proposals(replace(state.survey, n_envs=config.n_envs), given).items():
        if algo != leader.chosen["algo"]:
            plain = plain_candidate(algo, proposal.reason, proposal.patience)
            found.append((proposal.merit, _extended(plain, proposal.choices, settled)))
            continue
        for choice, if_flat, if_levelled in proposal.remedies:
            free = {key: value for key, value in choice.settings.items() if key not in settled}
            if next(iter(choice.settings)) in free and any(leader.settings.get(key) != free[key] for key in free):
                name = f"{algo} with {_spelled(choice.settings).split()[0]}"
                remedied = replace(_extended(leader, [choice], settled), name=name)
                found.append((if_flat if trend == "flat" else if_levelled, remedied))
    found.sort(key=lambda pair: -pair[0])
    return [candidate for merit, candidate in found if merit > 0 and candidate.name not in state.tried]


def config_of(candidate: Candidate, config: Config, given: Collection[str]) -> Config:
    """The config with this learner in place of its own.

    Args:
        candidate: It may come from someone else's checkpoint, so it can name no code.
        config: Has the user's settings, and those of the run and its envs.
        given: The names of the user's settings.
    """
    own = candidate.settings or candidate.chosen
    own = {name: value for name, value in own.items() if name in LEARNER_SETTINGS and name not in given}
    if candidate.chosen.get("algo") not in ALGORITHMS or code_named_by(own.get("encoder")):
        raise InputError("The checkpoint is damaged: it names a learner that algo=auto would not choose.")
    kept = {name: value for name, value in config.given().items() if name not in LEARNER_SETTINGS or name in given}
    return Config.parse(own | kept | {"algo": candidate.chosen["algo"]})


def record_settings(candidate: Candidate, config: Config, given: Collection[str]) -> None:
    """Keep the defaults that it was built with."""
    data = to_data(config)
    candidate.settings = {name: data[name] for name in data if name in LEARNER_SETTINGS and name not in given}
