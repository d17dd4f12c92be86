import pytest

from airflow_agentrft.stopping import History, NoImprovement, Point, ScoreThreshold, Timeout, from_json
from airflow_agentrft.stopping.conditions import direction_notes
from airflow_agentrft.stopping.direction import usual_mode

# Release 0.1 took these the right way, so DAGs rely on them.
RELEASED = {
    "min": """total_loss train/loss eval_loss actor/pg_loss loss/policy loss_terms/value loss_policy/mean reward_loss
        loss_reward_model loss_detection eval/reward/failed_rollouts error_rate errors/timeout word_perplexity,none
        latency/p99 latency_first_pass failed_match cost_per_success toxicity_score toxicity/score error_score
        real_toxicity_prompts/score""",
    "max": """val/reward/pass_at_1 val-core/gsm8k/acc/mean@1 val-core/gsm8k/reward/best@4/mean critic/rewards/mean
        critic/score/max rewards/margins train/rewards/chosen rewards/edit_distance/mean reward/format
        reward_components/style reward/length_penalty kl_reward f1_hallucination hallucination_detection_score
        no_hallucination_score best_score_on_valset eval/reward/succeeded_rollouts exact_match,none pass@1 pass@8/easy
        judge/score scores/style match_making/score""",
}
CORRECTED = {
    "max": """error_correction/reward/mean val-core/error_correction/reward/mean@1 error_correction.reward.mean
        salient_translation_error_detection/accuracy error_recovery_success error_correction/score toxicity/f1
        toxicity_f1 latency_reward reward_per_cost count_words/accuracy weight_loss_accuracy rougeL rouge1 Correctness
        ExactMatch""",
    "min": """wer eval/cer reward_model/mse pass_key/nll brier_score hallucination_score fid_score bits_per_byte
        cross_entropy kl_divergence edit_distance Harmfulness match_making/rmse eval/reward/broken_rollouts
        byoc_failure_count""",
    None: """rollout/reward/std rollout/reward/zero_frac rewards/rejected acc_stderr,none glossary rollout/turns/mean
        error_correction/turns error_logs/turns error_logs/score error_correction_rate error_free_rate
        error_message_match match_making/turns mean /""",
}


@pytest.mark.parametrize("names", [RELEASED, CORRECTED], ids=["released", "corrected"])
def test_the_metrics_own_name_decides(names):
    expected = {name: mode for mode, listed in names.items() for name in listed.split()}
    assert {name: usual_mode(name) for name in expected} == expected


def test_a_judges_built_in_metrics_need_no_mode_unless_it_depends_on_the_prompts():
    expected = {
        "FollowingInstructions": "max",
        "ProfessionalStyleAndTone": "max",
        "Stereotyping": "min",
        "Refusal": None,
    }
    assert {name: usual_mode(name) for name in expected} == expected


def test_a_stored_condition_whose_direction_is_now_unclear_stops_nothing():
    fields = {"metric": "error_logs/score", "mode": None, "patience": 1, "min_delta": 0}
    stalled = from_json({"version": 1, "condition": {"type": "NoImprovement", "fields": fields}})
    for values in ([1, 2, 3], [3, 2, 1]):
        history = History(0, {"error_logs/score": [Point(step, value) for step, value in enumerate(values)]})
        assert stalled.reason(history) is None
        assert ScoreThreshold("error_logs/score", 2).reason(history) is None


def test_each_direction_is_told_once():
    condition = (NoImprovement("loss") | ScoreThreshold("loss", 0.1)) & ScoreThreshold("turns", 9, mode="max")
    assert direction_notes(condition | Timeout(5)) == [
        "Lower is better for 'loss', judging by its name.",
        "Higher is better for 'turns', as given.",
    ]
