"""The rules that read the evidence. Each gives one finding, or none. docs/verdict.md states their thresholds."""

import math
from collections.abc import Callable

import numpy as np
from gymnasium import spaces

from corral.core.spaces import Array
from corral.core.text import count_text, score_text
from corral.nn.action_tables import UNBOUNDED, bounds
from corral.reporting.diagnosis.evidence import Evidence, Play, error_of_gap
from corral.reporting.diagnosis.reward_terms import REST, term_steps, term_totals
from corral.reporting.diagnosis.verdict import Finding
from corral.runs.controllers import NEUTRAL_ACTION, RANDOM_PLAY
from corral.runs.recording import MAX_COLUMNS

_ALWAYS = 0.98  # the share of steps that counts as all of them
_FEWEST_STEPS = 10  # from which to say how a policy acts
_DROWNED = 0.05  # a term's size, beside the largest
_SLOW_STEP_SECONDS = 7e-4


def _listed(names: list[str], most: int = 6) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def no_better_than_a_baseline(evidence: Evidence) -> Finding | None:
    if not (evidence.play and (name := evidence.unbeaten)):
        return None
    own, other = evidence.play.result, evidence.baselines[name].result
    gap, margin = own.mean - other.mean, 2 * error_of_gap(own, other)
    if not evidence.progress.steps:
        advice = "A clone is at best as good as its teacher. Record more or better episodes, or go on with algo=auto."
    elif name == RANDOM_PLAY:
        advice = "Train for longer, and see with `corral check` whether actions and observations reach the simulator."
    elif name != NEUTRAL_ACTION:
        advice = "If that action really is the best, all is well. If it means doing nothing, make acting pay more."
    else:
        advice = "See whether a penalty outweighs what acting gains, and lower it until a good controller beats this."
    if gap > 0 and margin > gap > 0.5 * abs(own.mean - evidence.floor):
        advice += " More eval_episodes would show whether the lead is real."
    return Finding(
        kind="no_better_than_baseline",
        is_problem=True,
        title=f"The policy is no better than {name}.",
        evidence=f"It scores {score_text(own.mean)} against {score_text(other.mean)}: a difference of "
        f"{score_text(gap)} ± {score_text(margin)} over {count_text(len(own.returns), 'episode')}.",
        advice=advice,
    )


def no_reward(evidence: Evidence) -> Finding | None:
    progress, play = evidence.progress, evidence.play
    if progress.reward_range is None:
        return None
    (lowest, highest), steps = progress.reward_range, f"{progress.steps:,} steps"
    # With a constant reward, the length of an episode still tells something.
    lengths, means = {one.length for one in progress.recent}, {f"{one.mean:.6g}" for one in progress.curve.points}
    is_always_as_long = len(lengths) <= 1 and len(means) <= 1
    # One that has learned to avoid every cost, and ends no episode, may still be missing a goal.
    idle = ([play] if play else []) if evidence.has_learned else evidence.plays
    is_idling_best = any(
        not any(trace.terminated for trace in one.traces) and (one.rewards >= highest).mean() >= _ALWAYS for one in idle
    )
    if lowest == highest and (highest == 0 or is_always_as_long) and not evidence.has_learned:
        seen = f"Each of the {steps} paid {score_text(highest)}, so nothing told good actions from bad ones."
    elif lowest < highest <= 0 and is_idling_best:
        seen = f"None of the {steps} paid more than {score_text(highest)}. There were only costs to avoid."
    else:
        return None
    return Finding(
        kind="no_reward",
        is_problem=not evidence.has_learned,
        title="No reward was ever seen.",
        evidence=seen,
        advice="Pay for progress towards the goal, start some episodes near it, or explore with more noise or novelty.",
    )


def usual_action(play: Play) -> tuple[list[float], float]:
    """The most frequent one, and its share of the steps. Empty unless all of an action is discrete, and recorded."""
    columns, actions = play.recording.acted, play.actions
    if not 0 < len(columns) < MAX_COLUMNS or any(one.leaf.dtype.kind == "f" for one in columns) or not len(actions):
        return [], 0.0
    found, counts = np.unique(actions[:: len(actions) // 5000 + 1], axis=0, return_counts=True)
    return found[counts.argmax()].tolist(), float(counts.max() / counts.sum())


def action_text(action: list[float]) -> str:
    values = ", ".join(f"{value + 0.0:.3g}" for value in action)
    return values if len(action) == 1 else f"[{values}]"


def _bounds_of_actions(play: Play) -> tuple[Array, Array]:
    low, high = np.array([[bound[entry] for bound in bounds(leaf)] for leaf, entry in play.recording.acted]).T
    return np.clip(low, -1e300, 1e300), np.clip(high, -1e300, 1e300)


def pinned_actions(evidence: Evidence) -> Finding | None:
    if not (play := evidence.play) or not play.recording.acted or len(actions := play.actions) < _FEWEST_STEPS:
        return None
    low, high = _bounds_of_actions(play)
    is_continuous = np.array([leaf.dtype.kind == "f" for leaf, _ in play.recording.acted]) & (low < high)
    near = np.where(high - low < UNBOUNDED, 0.01 * (high - low), 0)
    at_low, at_high = (actions <= low + near).mean(0), (actions >= high - near).mean(0)
    # Full force one way or the other is often the best that a policy can do.
    shares = np.maximum(at_low, at_high) if evidence.has_learned else at_low + at_high
    is_pinned = is_continuous & (shares >= _ALWAYS)
    if is_pinned.sum() <= (is_continuous.sum() / 2 if evidence.has_learned else 0):
        return None
    names = [column.name("action") for column, pinned in zip(play.recording.acted, is_pinned, strict=True) if pinned]
    return Finding(
        kind="pinned_actions",
        is_problem=not evidence.has_learned,
        title="Actions are pinned at their bounds.",
        evidence=f"That holds for {_listed(names)}, in {shares[is_pinned].mean():.0%} of steps.",
        advice="Widen the action space if more force would help. Otherwise, give large actions a cost.",
    )


def one_action(evidence: Evidence) -> Finding | None:
    if not (play := evidence.play) or not play.recording.acted or len(actions := play.actions) < _FEWEST_STEPS:
        return None
    action, share = usual_action(play)
    if not action:
        low, high = _bounds_of_actions(play)
        middle, near = np.median(actions, axis=0), 0.005 * np.where(high - low < UNBOUNDED, high - low, 0.2)
        action, share = middle.tolist(), float((np.abs(actions - middle) <= near).all(1).mean())
    # A policy may wait for most of an episode, and gain everything with a few other actions.
    if share < (1 if evidence.has_learned else _ALWAYS) or pinned_actions(evidence):
        return None
    return Finding(
        kind="one_action",
        is_problem=not evidence.has_learned,
        title="It takes one action always.",
        evidence=f"The same action, {action_text(action)}, comes in {share:.0%} of {len(actions):,} steps.",
        advice="Check that the observation shows what should decide the action, and that another action can pay.",
    )


def ends_episodes_early(evidence: Evidence) -> Finding | None:
    """Reaching a goal at a cost for each step looks much the same, so something must speak against that."""
    if not ((play := evidence.play) and evidence.baselines):
        return None
    ended = [trace for trace in play.traces if trace.terminated and trace.is_whole]
    name, longest = max(evidence.baselines.items(), key=lambda pair: pair[1].mean_length)
    if len(ended) < 0.8 * len(play.traces) or play.mean_length > 0.7 * longest.mean_length:
        return None

    def before_the_end(one: Play) -> float:
        rewards = np.concatenate([trace.rewards[: trace.episode.length - 1] for trace in one.traces])
        return float(rewards.mean()) if len(rewards) else -math.inf

    random, usual = evidence.baselines[RANDOM_PLAY], before_the_end(longest)
    last, success = float(np.mean([trace.rewards[-1] for trace in ended])), play.result.metrics.get("success_rate")
    gains_by_length = (
        usual < 0 and last <= 0 and before_the_end(play) < usual / 2 and play.result.mean > longest.result.mean
    )
    is_easy = np.mean([trace.terminated for trace in random.traces]) >= 0.8
    was_paid_more = evidence.progress.reward_range is not None and evidence.progress.reward_range[1] > 0
    is_no_goal = success < 0.5 if success is not None else last < 2 * usual or was_paid_more
    if not (gains_by_length and (is_no_goal or (is_easy and success is None))):
        return None
    return Finding(
        kind="ends_episodes_early",
        is_problem=is_no_goal or not evidence.has_learned,
        title="It gains by ending episodes early.",
        evidence=f"Its episodes last {play.mean_length:,.0f} steps, against {longest.mean_length:,.0f} for {name}. "
        f"A step pays {score_text(usual)}, and the end {score_text(last)}.",
        advice="Make a failure cost more than the rest of an episode would, or pay for each step survived. "
        "If the end is the goal, put is_success in the last step's info.",
    )


def one_term_drowns_the_others(evidence: Evidence) -> Finding | None:
    if not (evidence.play and evidence.weights):
        return None
    # A policy that has given up shows nothing of what acting would cost.
    gave_up = evidence.unbeaten not in (None, RANDOM_PLAY)
    player, play = (RANDOM_PLAY, evidence.baselines[RANDOM_PLAY]) if gave_up else ("the policy", evidence.play)
    terms = {name: steps for name, steps in term_steps(play.traces, evidence.weights).items() if steps.any()}
    if len(terms) < 2:
        return None
    sizes = {name: float(np.abs(steps).mean()) for name, steps in terms.items()}
    totals = term_totals(play.traces, evidence.weights)
    largest = min(terms, key=lambda name: totals.get(name, 0)) if gave_up else max(sizes, key=sizes.__getitem__)
    others = [name for name in terms if name != largest]
    is_aim = np.ptp(terms[largest]) > 0 and (terms[largest].max() > 0 or evidence.has_learned)
    if gave_up:
        drowns = terms[largest].max() <= 0 and -totals.get(largest, 0) > sum(
            abs(totals.get(name, 0)) for name in others
        )
    else:  # small costs beside one aim are the usual design
        are_costs = all(terms[name].max() <= 0 for name in others)
        drowns = sum(sizes[name] for name in others) < _DROWNED * sizes[largest] and not (is_aim and are_costs)
    if not drowns:
        return None
    name = "a part that no info reports" if largest == REST else largest
    compared = _listed([f"{other} {score_text(totals.get(other, 0))}" for other in others])
    return Finding(
        kind="drowned_terms",
        is_problem=True,
        title=f"One reward term, {name}, drowns the others.",
        evidence=f"For {player} it adds {score_text(totals.get(largest, 0))} to a return, beside {compared}.",
        advice="Scale it down, or the others up, until the behaviour that you want pays the most.",
    )


def constant_observation(evidence: Evidence) -> Finding | None:
    """Random play counts too, since a good policy may hold a value steady."""
    traces = [trace for play in evidence.plays for trace in play.traces if len(trace.rewards)]
    if not (evidence.baselines and sum(len(trace.rewards) for trace in traces) >= _FEWEST_STEPS):
        return None
    first, *others = (play.recording for play in evidence.plays)
    leaves = [leaf for leaf in first.leaves if leaf.name not in evidence.ignored and leaf.size]
    whole = [
        leaf
        for leaf in leaves
        if leaf.name in first.unchanged
        and all(np.array_equal(first.unchanged[leaf.name], other.unchanged.get(leaf.name, ())) for other in others)
    ]
    spans = np.ptp(np.concatenate([trace.observations for trace in traces]), axis=0)
    names = [leaf.name or "the whole observation" for leaf in whole] + [
        column.name("observation")
        for column, span in zip(first.observed, spans, strict=True)
        # Flags and long vectors, such as one-hot codes, have entries that a few episodes never reach.
        if not span and column.leaf in leaves and column.leaf not in whole and column.leaf.size <= MAX_COLUMNS
        if column.leaf.dtype.kind == "f"
        or (evidence.unbeaten and not isinstance(column.leaf.space, spaces.MultiBinary))
    ]
    steps, when = f"{sum(len(trace.rewards) for trace in traces):,} steps", "in any of"
    is_frozen = len(first.observed) >= sum(leaf.size for leaf in leaves) and any(len(one.rewards) > 2 for one in traces)
    if not names and evidence.unbeaten and is_frozen and not any(np.ptp(one.observations, 0).any() for one in traces):
        names, when = ["the whole observation"], "within an episode, in"
    if not names:
        return None
    return Finding(
        kind="constant_observation",
        is_problem=len(whole) == len(leaves) or not evidence.has_learned,
        title="An observation never changes.",
        evidence=f"There was no change {when} {steps}, with random play among them: {_listed(names)}.",
        advice="Check that `step` computes it anew. If it is meant to be constant, leave it out.",
    )


def _evaluations_held(evidence: Evidence) -> bool:
    scores = evidence.progress.scores
    if len(scores.points) < 2:
        return False
    return scores.peak().mean - scores.points[-1].mean <= abs(scores.peak().mean - evidence.floor) / 4


def collapse(evidence: Evidence) -> Finding | None:
    progress, floor = evidence.progress, evidence.floor
    for kind, curve in (("evaluation", progress.scores), ("training", progress.curve)):
        if len(curve.points) < 2:
            continue
        peak, last = curve.peak(), curve.points[-1] if curve is progress.scores else curve.around(1)
        start = floor if curve is progress.scores else curve.points[0].mean
        fall, rise, error = peak.mean - last.mean, peak.mean - start, math.hypot(peak.error, last.error)
        if rise > 4 * error and fall > max(3 * error, rise / 2):
            kept = (
                "best.safetensors holds the best policy." if evidence.has_best_file else "Give out= to keep the best."
            )
            is_disputed = curve is not progress.scores and _evaluations_held(evidence)
            if is_disputed:
                kept = "Evaluations did not fall, so the training task may have become harder."
            return Finding(
                kind="collapse",
                is_problem=not is_disputed,
                title="It peaked and then collapsed.",
                evidence=f"The {kind} return was {score_text(peak.mean)} at step {peak.steps:,}, and "
                f"{score_text(last.mean)} at the end. {kept}",
                advice="Use a lower learning_rate, or one that falls. See whether the simulator drifts over time.",
            )
    return None


def greedy_is_worse(evidence: Evidence) -> Finding | None:
    if not (evidence.play and evidence.sampled):
        return None
    greedy, sampled = evidence.play.result, evidence.sampled.result
    gap, span = sampled.mean - greedy.mean, sampled.mean - min(evidence.floor, greedy.mean)
    if gap <= max(3 * error_of_gap(sampled, greedy), span / 3, 0.02 * abs(sampled.mean)):
        return None
    return Finding(
        kind="greedy_worse_than_sampled",
        is_problem=True,
        title="Greedy play is far worse than sampled play.",
        evidence=f"Greedy actions score {score_text(greedy.mean)}, and sampled ones {score_text(sampled.mean)}.",
        advice="Act with deterministic=False, and set eval_deterministic=false. A greedy policy gets stuck where "
        "two states look alike, which memory or a frame_stack may mend.",
    )


def still_improving(evidence: Evidence) -> Finding | None:
    curve, scores = evidence.progress.curve, evidence.progress.scores.points
    if len(curve.points) < 3 or collapse(evidence) or no_reward(evidence):
        return None
    first, before, last = curve.points[0], curve.around(0.7), curve.around(1)
    rise, gain = last.mean - first.mean, last.mean - before.mean
    if rise <= 3 * math.hypot(first.error, last.error) or gain <= max(
        2 * math.hypot(before.error, last.error), rise / 7
    ):
        return None
    # The training return also rises when only the exploration noise shrinks.
    earlier = [point.mean for point in scores if point.steps <= 0.7 * evidence.progress.steps]
    if earlier and scores[-1].mean - max(earlier) <= 0.1 * abs(scores[-1].mean - evidence.floor):
        return None
    return Finding(
        kind="still_improving",
        is_problem=False,
        title="It was still improving.",
        evidence=f"The training return rose from {score_text(before.mean)} at step {before.steps:,} to "
        f"{score_text(last.mean)} at the end.",
        advice="Train for longer, with `corral resume --time` or a larger --steps.",
    )


def slow_simulator(evidence: Evidence) -> Finding | None:
    seconds, steps = evidence.progress.seconds, evidence.progress.steps
    training = seconds["env"] + seconds["acting"] + seconds["update"]
    if not (steps and training):
        return None
    share, each = seconds["env"] / training, seconds["env"] / steps * evidence.parallel_steps
    if share < (0.7 if each > _SLOW_STEP_SECONDS else 0.95):
        return None
    return Finding(
        kind="slow_simulator",
        is_problem=False,
        title="The time went into the simulator.",
        evidence=f"It took {share:.0%} of the training time, at about {each * 1000:.3g} ms a step.",
        advice="Profile its `step`, repeat each action for several of its ticks, or give the run more cores.",
    )


RULES: tuple[Callable[[Evidence], Finding | None], ...] = (
    no_better_than_a_baseline,
    one_term_drowns_the_others,  # before no_reward, which it may explain
    no_reward,
    ends_episodes_early,
    constant_observation,
    pinned_actions,
    one_action,
    collapse,
    greedy_is_worse,
    still_improving,
    slow_simulator,
)
RULES_WITHOUT_STEPS = no_better_than_a_baseline, slow_simulator  # for an env with several agents
