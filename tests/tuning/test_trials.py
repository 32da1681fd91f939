from hypothesis import given
from hypothesis import strategies as st

from corral.tuning.trials import Point, Result, Trial, is_weak, pareto_front, winner


def point(score, seconds=1.0):
    return Point(score=score, seconds=seconds, steps=1)


def trial(number, score, seconds=1.0, outcome="complete", **more):
    return Trial(number, {}, Result(outcome=outcome, last=point(score, seconds), **more))


def test_a_trial_below_the_median_of_four_rivals_at_the_same_check_is_weak():
    rivals = [[point(score), point(score + 100)] for score in (1, 2, 3, 4)]
    assert is_weak([point(2.4)], rivals, False)
    assert not is_weak([point(2.5)], rivals, False)
    assert not is_weak([point(0)], rivals[:3], False)
    assert is_weak([point(50), point(50)], rivals, False)
    assert not is_weak([point(0), point(0)], [checks[:1] for checks in rivals], False)


def test_where_time_counts_a_quick_trial_may_score_less():
    rivals = [[point(10, seconds=5)]] * 4
    assert not is_weak([point(1, seconds=4)], rivals, True)
    assert is_weak([point(1, seconds=6)], rivals, True)


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5)), max_size=12))
def test_the_front_is_what_nothing_dominates(pairs):
    front = pareto_front(trial(number, *pair) for number, pair in enumerate(pairs))
    expected = {(s, t) for s, t in pairs if not any(a >= s and b <= t and (a, b) != (s, t) for a, b in pairs)}
    assert [(one.last.score, one.last.seconds) for one in front] == sorted(expected)


def test_only_a_complete_original_wins_and_ties_go_to_the_sooner():
    trials = [
        trial(0, 9, outcome="pruned"),
        trial(1, 5, seconds=3, checks=[point(1)]),
        trial(2, 5, seconds=4, checks=[point(4)]),
        trial(3, 5, seconds=2, checks=[point(5)], repeat_of=1),
    ]
    assert winner(trials, weigh_time=False).number == 2
    assert winner(trials, weigh_time=True).number == 1
    assert winner(trials[:1], weigh_time=False) is None
