import json

from airflow_agentrft.local.demo.examples import script_jobs
from airflow_agentrft.local.service import Outcome


def test_the_student_learns_only_right_answers_and_passes_without_a_gain(run_example, service):
    script_jobs(service)

    run = run_example("smaller_model.py").check()

    answers = [json.loads(line) for line in service.read(run["answers"].xcom["rows_uri"]).splitlines()]
    right = [row for row in answers if row["ground_truth"] in row["answer"]]
    taught = service.read(run["good"].output["train"]).decode().splitlines()
    assert len(answers) > len(right) == len(taught)
    assert all("This ticket goes to" in row for row in taught)
    assert run["student"].output["reward"] == run["teacher"].output["reward"]
    assert run["promote"].output == run["sft"].output == service.packages(f"{service.group}-small")[0].arn


def test_a_worse_student_does_not_replace_a_better_one_and_the_teacher_is_paid_once(run_example, service):
    service.script(Outcome(quality=0.95), Outcome(quality=0.7), kind="SFT")
    first = run_example("smaller_model.py").check()

    second = run_example("smaller_model.py").check()

    assert (first["promote"].state, second["promote"].state) == ("success", "skipped")
    assert (second["gate"].output["passed"], second["better"].output["passed"]) == (True, False)
    assert sum("-answers" in job.name or "-teacher" in job.name for job in service.jobs) == 2
