import pytest

from swiftrl.messages import UserError
from swiftrl.rewards.trial import try_rewards


def scores(trials):
    return {trial.name: (trial.gold_score, trial.wrong_score) for trial in trials}


@pytest.mark.parametrize("answer", ["Two and two.\n#### 4", "-1/2", "A", "light blue", "50%"])
@pytest.mark.parametrize("rendered", ["Q?", "Q?<think>\n"])
@pytest.mark.parametrize("form", [{}, {"mark": "answer"}, {"think": False}])
def test_built_ins_tell_gold_from_wrong(scorer, group, encode, answer, rendered, form):
    trials = try_rewards(scorer(accuracy={}, format={"args": form}), group(answer=answer, rendered=rendered), encode)
    assert scores(trials) == {"accuracy": (1, 0), "format": (1, 0)}


def test_boxes_are_tried_as_boxes(scorer, group, encode):
    assert scores(try_rewards(scorer(iou={}), group(answer=[1, 2, 3, 4]), encode)) == {"iou": (1, 0)}


def test_a_users_function_is_tried_in_the_form_it_reads(scorer, group, encode):
    built = scorer(
        hashes=lambda solution_str, ground_truth: solution_str == f"#### {ground_truth}",
        blind=lambda completions: [0, 0],
        models={"rm": lambda groups: pytest.fail("a trial must not call a model")},
        rm={"model": "folder"},
    )
    trials = try_rewards(built, group(answer="4"), encode)
    assert scores(trials) == {"hashes": (1, 0), "blind": (0, 0)}
    assert trials[0].gold_response == "#### 4"


def test_a_trial_raises_what_a_run_would_skip(scorer, group, encode):
    with pytest.raises(UserError, match="ZeroDivisionError"):
        try_rewards(scorer(mine={"fn": lambda completions: 1 / 0, "on_error": "skip_group"}), group(), encode)
