"""What the demo's simulated jobs make up."""

from airflow_agentrft.local.demo.examples import script_jobs
from airflow_agentrft.local.demo.weekly import WEAK_RUN


def train(service, name, run_id="run", **hyperparameters):
    request = service.sample_request("SFT", name, **hyperparameters)
    service.client().create_training_job(**request, Tags=[{"Key": "airflow:run-id", "Value": run_id}])
    return service.job(name).wait()


def test_the_loss_follows_the_learning_rate_and_the_rank(local_sagemaker):
    choices = [{"lora_rank": 64}, {}, {"learning_rate": 5e-5}, {"learning_rate": 1e-5}]
    jobs = [train(local_sagemaker, f"job-{n}", max_epochs=1, **choice) for n, choice in enumerate(choices)]
    losses = [job.metrics["total_loss"][-1][1] for job in jobs]
    assert losses == sorted(set(losses))


def test_each_weekly_model_beats_the_one_before_unless_its_run_is_the_weak_one(local_sagemaker):
    def share_right(job):
        truths = [f"Order {order} is on its way." for order in range(100)]
        return sum(job.outcome.answers({"query": "?", "response": truth}) == truth for truth in truths) / 100

    script_jobs(local_sagemaker)
    in_use = train(local_sagemaker, "weekly-retraining-sft-0", max_epochs=1)
    assert share_right(train(local_sagemaker, "weekly-retraining-sft-weak", WEAK_RUN)) < share_right(in_use)
    for week in range(1, 7):
        candidate = train(local_sagemaker, f"weekly-retraining-sft-{week}", max_epochs=1)
        assert share_right(candidate) > share_right(in_use) + 0.2
        in_use = candidate
