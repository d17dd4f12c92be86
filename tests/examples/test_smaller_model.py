import json

from airflow_agentrft.local.demo.examples import script_jobs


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
