from airflow_agentrft.local.demo.weekly import add_day_of_chats
from airflow_agentrft.local.service import DeploymentOutcome, Outcome


def test_a_customer_is_retrained_only_for_its_own_data_and_holds_up_no_other(run_example, service, unpaced):
    outcomes = {}

    def script(call):
        if "-sft" in call.job_name:
            tags = {tag["Key"]: tag["Value"] for tag in call.params["Tags"]}
            service.script(outcomes.pop(tags["customer"]), name=call.job_name)

    def run(**trained):
        """Only these customers may start a training job, and each must."""
        outcomes.update(trained)
        training = run_example("many_customers.py", dag_id="many_customers")
        assert outcomes == {}
        if any(task.asset_events for task in training.mapped("retrain.promote")):
            run_example("many_customers.py", dag_id="serve_customers").check()
        return training.state, set(service.endpoints["approved-models"].serves)

    def newest(customer):
        return service.packages(f"{service.group}-{customer}")[-1].arn

    service.before("CreateTrainingJob", script)

    state, served = run(acme=Outcome(failure="ClientError: row 7 is too long"), globex=Outcome(quality=0.6))
    assert (state, served) == ("failed", {first := newest("globex")})

    add_day_of_chats(service, 100, "customers/globex")
    assert run(acme=Outcome(quality=0.6), globex=Outcome(quality=0.3)) == ("success", {newest("acme"), first})

    jobs_so_far = len(service.jobs)
    add_day_of_chats(service, 100, "customers/acme")
    assert run(acme=Outcome(quality=0.95)) == ("success", {newest("acme"), first})
    assert [job.tags["customer"] for job in service.jobs[jobs_so_far:]] == ["acme"] * 3


def test_a_failed_deployment_costs_no_job_and_the_next_one_serves_the_adapter(run_example, service, unpaced):
    def run(dag_id):
        return run_example("many_customers.py", dag_id=dag_id)

    service.script(Outcome(quality=0.9), Outcome(quality=0.9), kind="SFT")
    run("many_customers").check()
    jobs_so_far = len(service.jobs)
    service.script_deployment(DeploymentOutcome(failure="The container did not start"))

    assert [run(dag_id).state for dag_id in ("serve_customers", "many_customers")] == ["failed", "success"]
    run("serve_customers").check()

    approved = {service.packages(f"{service.group}-{name}")[0].arn for name in ("acme", "globex")}
    assert (set(service.endpoints["approved-models"].serves), len(service.jobs)) == (approved, jobs_so_far)
