"""The service and the provider each implement the reward protocol. A reward's trial is only useful if they agree."""

import pytest

from airflow_agentrft.evaluators import protocol
from airflow_agentrft.local.service.jobs import reward_calls

ASKED = {"role": "user", "content": "Capital of Peru?"}
ROWS = {
    "query": {"query": "Capital of Peru?", "response": "Lima", "system": "Be brief."},
    "completion": {"prompt": "Capital of Peru?", "completion": "Lima"},
    "chat": {"messages": [ASKED, {"role": "assistant", "content": [{"text": "Lima"}]}]},
    "thanks": {"messages": [ASKED, {"role": "assistant", "content": "Lima"}, {"role": "user", "content": "Thanks!"}]},
    "call": {"messages": [ASKED, {"role": "assistant", "content": "Lima"}, {"role": "assistant", "tool_calls": []}]},
    "pair": {"prompt": [ASKED], "chosen": [{"role": "assistant", "content": "Lima"}], "rejected": []},
    "verl": {"prompt": [ASKED], "reward_model": {"ground_truth": "Lima"}, "extra_info": {"index": 3}},
    "nova": {"messages": [ASKED], "reference_answer": {"answer": "Lima"}},
}


@pytest.mark.parametrize("row", ROWS.values(), ids=ROWS)
def test_a_job_sends_what_the_providers_trial_sends(row):
    assert reward_calls.reference_text(row) == "Lima"
    assert reward_calls.training_event(row, "Cusco", 7) == protocol.training_sample(row, "Cusco", "7")
    assert reward_calls.evaluation_event(row, "Cusco", 7) == protocol.evaluation_sample(row, "Cusco", "7")


def test_an_evaluation_takes_the_answer_in_extra_info_first():
    row = ROWS["verl"] | {"extra_info": {"answer": "It is Lima."}}
    event = reward_calls.evaluation_event(row, "Cusco", 7)
    assert event["extra_info"]["reference_answer"] == {"text": "It is Lima."}
    assert event == protocol.evaluation_sample(row, "Cusco", "7")


def test_results_are_matched_to_samples_by_id():
    reply = [{"id": 1, "aggregate_reward_score": 0.25}, {"id": "0", "aggregate_reward_score": 1}]
    assert reward_calls.read_results(reply, [{"id": "0"}, {"id": "1"}]) == [(1, {}), (0.25, {})]
    with pytest.raises(reward_calls.RewardFailed, match="each sample's id"):
        reward_calls.read_results(reply, [{"id": "0"}, {"id": "2"}])
