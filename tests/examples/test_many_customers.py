from airflow_agentrft.local.demo.weekly import add_day_of_chats
from airflow_agentrft.local.service import Outcome


def test_a_customer_is_retrained_only_for_its_own_data_and_holds_up_no_other(run_example, service, unpaced):
    outcomes = {}

    def script(call):
        if "-sft" in call.job_name:
            tags = {tag["Key"]: tag["Value"] for tag in call.params["Tags"]}
            service.script(outcomes.pop(tags["customer"]), name=call.job_name)

    def run(**trained):
        """Only these customers may start a training job, and each must."""
        outcomes.update(trained)
        state = run_example("many_customers.py").state
        assert outcomes == {}
        return state, set(service.endpoints["approved-models"].serves)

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
