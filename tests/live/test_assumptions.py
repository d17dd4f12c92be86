"""Each test settles a row of docs/reference/assumptions.md, on the account that boto3 finds. `make test-aws` runs them.

A failure means that the provider assumes something that is not so.
"""

import json
import os
import signal
import threading
from contextlib import contextmanager
from dataclasses import replace

import boto3
import pytest
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from airflow_agentrft.aws.clients import AwsClients
from airflow_agentrft.aws.errors import error_code, is_absent
from airflow_agentrft.cli.schemas import objections
from airflow_agentrft.errors import DeploymentFailedError, InvalidInputError, JobFailedError
from airflow_agentrft.jobs.apis import api_of
from airflow_agentrft.jobs.cost.prices import PriceList
from airflow_agentrft.jobs.cost.products import usual_products
from airflow_agentrft.jobs.job import KINDS, Job
from airflow_agentrft.jobs.logs import log_tail
from airflow_agentrft.jobs.outcome import failure_of
from airflow_agentrft.jobs.polling.status_poller import OVERLAP
from airflow_agentrft.jobs.requests import lookups
from airflow_agentrft.jobs.requests.arguments import Arguments
from airflow_agentrft.jobs.requests.recipes import find_recipe
from airflow_agentrft.jobs.requests.training import JOB_SCHEMA_VERSION
from airflow_agentrft.jobs.results.history import mlflow_run_of
from airflow_agentrft.jobs.results.metrics import headline
from airflow_agentrft.jobs.results.scores import read_scores
from airflow_agentrft.jobs.results.verl import register
from airflow_agentrft.registry.origin.job import job_of
from airflow_agentrft.registry.packages import describe_package, group_of, latest_approved, model_in_use
from airflow_agentrft.registry.promote import Promotion
from airflow_agentrft.serving import names
from airflow_agentrft.serving.bedrock_plan import NOVA_REGION
from airflow_agentrft.serving.chat import chat
from airflow_agentrft.stopping.conditions import STEP_TOKENS
from tests.live import ceiling
from tests.live.account import AGENT_STEPS, HOUR, Account, eventually, settings_of_stack, try_each
from tests.live.loop import Loop
from tests.live.serving import Deployments
from tests.support.registry import writer

pytestmark = [pytest.mark.aws, pytest.mark.timeout(0)]


def confirmed(what, expected):
    try:
        return input(f"To go on, type {what}: ").strip() == expected
    except (EOFError, OSError):
        return False


def confirmed_account():
    prefix = "AGENTRFT_"
    given = {key.removeprefix(prefix).lower(): text for key, text in os.environ.items() if key.startswith(prefix)}
    settings = {name: text for name, text in given.items() if text}
    if not settings.keys() & {"stack", "role_arn"}:
        pytest.exit("Name the stack that you made with `agentrft init`: make test-aws STACK=NAME", 2)
    try:
        aws = AwsClients(boto3.Session(), config=Config(retries={"mode": "standard", "max_attempts": 8}))
        settings = (settings_of_stack(aws, settings["stack"]) if "stack" in settings else {}) | settings
        needed = {"role_arn", "s3_root", *(["agent_dataset"] if "agent_env" in settings else [])}
        if missing := sorted(prefix + name.upper() for name in needed - settings.keys()):
            pytest.exit(
                f"Use a stack of `agentrft init`, or set {' and '.join(missing)}. See docs/reference/assumptions.md.", 2
            )
        account = Account(aws, settings)
        where = f"account {aws.account} at {account.sagemaker.meta.endpoint_url}"
        print(f"\nThis costs money. In {where}, it will create:", *account.plan(), sep="\n- ")
        print(ceiling.in_words(account))
    except (BotoCoreError, ClientError, InvalidInputError) as error:
        pytest.exit(f"{error} Check the stack's name, and your AWS credentials and region.", 2)
    print("It deletes all that afterwards. The jobs' CloudWatch logs and MLflow runs stay.")
    if not confirmed("the account's number", aws.account):
        pytest.exit("Nothing was created.", 2)
    return account


@contextmanager
def limited_to_the_announced_hours():
    timer = threading.Timer(ceiling.ENDPOINT_HOURS * HOUR, os.kill, (os.getpid(), signal.SIGINT))
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


@pytest.fixture(scope="module")
def account(tmp_path_factory, pytestconfig):
    account, replies = confirmed_account(), tmp_path_factory.mktemp("replies")
    own = ("stack", "group", "agent_env", "agent_dataset", "nova_package")
    pytestconfig.live_region = account.aws.region
    pytestconfig.live_names = {account.bucket, *filter(None, map(account.settings.get, own))}

    def keep(parsed, model, **_):
        name = parsed.get("TrainingJobName") or parsed.get("JobName") or parsed.get("JobCategory") or "last"
        (replies / f"{model.name}-{name}.json").write_text(json.dumps(parsed, indent=2, default=str))

    account.sagemaker.meta.events.register("after-call.sagemaker", keep)
    for ending in (signal.SIGTERM, signal.SIGHUP):  # These too must lead to the cleanup.
        signal.signal(ending, signal.default_int_handler)
    try:
        account.set_up()
        if "agent_env" in account.settings:
            # Too few prompts must fail now, and not once the other jobs have been paid for.
            assert account.agent_training
        yield account
    finally:
        print(f"\nCleaning up, which takes minutes if a job must stop. SageMaker's replies are in {replies}")
        failures = account.clean_up()
        assert not failures, f"Remove what is left of {account.name} by hand: {failures}"


def refusal(call, **request):
    with pytest.raises(ClientError) as caught:
        call(**request)
    return caught.value


# These create no job.


@pytest.mark.parametrize("kind", KINDS)
def test_an_unknown_job_is_reported_as_absent(account, kind):
    assert account.api.find(f"{account.name}-never-made", kind) is None


def test_an_unknown_group_is_reported_as_absent(account):
    assert is_absent(refusal(account.sagemaker.describe_model_package_group, ModelPackageGroupName=account.name))


def test_the_quota_codes_exist(account):
    for code in [quota.code for kind in KINDS for quota in api_of(kind).quotas.values()]:
        reply = account.aws.client("service-quotas").get_service_quota(ServiceCode="sagemaker", QuotaCode=code)
        assert "concurrent" in reply["Quota"]["QuotaName"].lower()


def test_the_prices_can_be_found(account):
    for product in usual_products("openai-reasoning-gpt-oss-20b"):
        price = PriceList(account.aws).of(product)
        print(product.name, price)
        assert (tuple(price.usd_per), all(price.usd_per.values())) == (product.billed_by[0], True)


def test_a_recipes_spec_can_be_read(account):
    model = lookups.resolve_model(account.aws, Arguments({"model": account.model}, account.aws.region))

    assert find_recipe(account.aws, model, "SFT", lora=True, sequence_length=None).spec["max_epochs"]["default"]


@pytest.mark.parametrize("kind", ["AgentRFT", "AgentRFTEvaluation"])
def test_our_documents_fit_the_schema(account, kind):
    reply = account.sagemaker.describe_job_schema_version(JobCategory=kind, JobConfigSchemaVersion=JOB_SCHEMA_VERSION)

    assert objections(kind, reply["JobConfigSchema"]) == []


def test_a_verl_model_is_registered_once(account):
    job = Job(account.name, "TrainingJob", account.name, "Completed", artifact_uri=f"{account.folder}/model")

    assert register(account.aws, job, account.groups[1]) == register(account.aws, job, account.groups[1])


@pytest.fixture(scope="module")
def loop(account, tmp_path_factory):
    if "lambda_role" not in account.settings:
        pytest.skip("The README's loop needs STACK.")
    loop = Loop(account, tmp_path_factory.mktemp("dags"))
    loop.add_week(1)
    return loop


def test_the_doctor_passes_the_stack(loop):
    from airflow_agentrft.cli.dag_checks import check_file

    findings = check_file(loop.file, None, None)
    failed = [f"{each.check}: {each.message}" for each in findings if each.status == "fail"]
    # Without a quota for instances the jobs can still be checked. After any other failure they would only cost money.
    if blocking := [each for each in failed if not each.startswith("ml.")]:
        pytest.exit("\n".join(["No job was created. Fix these first:", *blocking]), 2)
    assert failed == []


# One SFT job. The capital in its name is on purpose.


@pytest.fixture(scope="module")
def created(account):
    name, request = account.start("SFT", account.training("SFT", "sft"))
    return name, request, account.api.find(name, "TrainingJob")


@pytest.fixture(scope="module")
def trained(account, created):
    job = account.wait(created[0])
    assert failure_of(job) is None
    return job


def test_a_new_job_can_be_described_at_once(created):
    assert created[2] is not None


def test_a_second_create_is_refused_for_its_name(account, created):
    assert error_code(refusal(account.sagemaker.create_training_job, **created[1])) == "ResourceInUse"


def test_an_arn_leads_back_to_its_job_and_tags(account, created, trained):
    assert account.api.attach(trained.arn).name == created[0]
    tags = account.sagemaker.list_tags(ResourceArn=trained.arn)["Tags"]
    assert {"Key": "airflow:dag-id", "Value": account.name} in tags


def assert_listed_as_modified(account, job):
    def listed():
        jobs = account.api.list(job.kind, modified_after=job.ended_at - OVERLAP)
        return [each for each in jobs if (each.name, each.status) == (job.name, job.status)]

    assert eventually(listed, OVERLAP.total_seconds())


def test_the_end_of_a_job_counts_as_a_modification(account, trained):
    assert_listed_as_modified(account, trained)


def test_a_finished_job_can_be_told_to_stop(account, trained):
    account.api.stop(trained.name, trained.kind)

    assert account.describe(trained.name).status == "Completed"


def test_a_training_jobs_loss_can_be_read_from_mlflow(account, trained):
    if not trained.mlflow:
        pytest.skip("The account has no MLflow app.")
    reader, run_id = mlflow_run_of(account.aws, trained)

    [loss, *_] = [name for name in headline(reader.latest(run_id)) if "loss" in name]

    assert reader.history(run_id, [loss])[loss]


def test_a_jobs_package_can_be_approved_and_found(account, trained):
    package = trained.output_model_package_arn

    Promotion(account.aws, writer(run_id=account.name), package, "Approved", scores={"eval/reward": 0.5}).apply()

    assert model_in_use(account.sagemaker, group_of(package)) == package
    assert latest_approved(account.sagemaker, account.groups[0]) == package


def test_a_package_leads_back_to_its_job(account, trained):
    package = describe_package(account.sagemaker, trained.output_model_package_arn)

    assert job_of(account.aws, package).name == trained.name


# One more job each.


def test_an_evaluation_can_be_created_directly_and_leaves_scores(account, trained):
    name, _ = account.start("evaluation", account.evaluation(trained.output_model_package_arn))
    job = account.wait(name)

    assert failure_of(job) is None
    assert read_scores(account.aws, job)


def test_a_chained_job_can_be_stopped_twice_and_deleted(account, trained):
    name, _ = account.start("stopped", account.training("DPO", "dpo", model=trained.output_model_package_arn))

    for _ in range(2):
        account.api.stop(name, "TrainingJob")

    assert account.wait(name).status == "Stopped"
    account.api.delete(name, "TrainingJob")
    assert eventually(lambda: account.describe(name) is None, 600)


def test_bad_data_is_not_taken_for_a_fault_of_aws(account):
    name, _ = account.start("unfit", account.training("SFT", "unfit", check_dataset=False))
    job = account.wait(name)

    assert (job.status, type(failure_of(job))) == ("Failed", JobFailedError), job.failure_reason
    assert eventually(lambda: log_tail(account.aws, job), 60)


# The README's own two DAGs, in real Airflow.


def test_the_readmes_loop_trains_and_serves_twice(account, loop, run_dag):
    instance = ceiling.instance_for(account, account.small_model)
    print(f"\nThe next check runs the README's loop twice, with an endpoint on {instance}. It is deleted afterwards.")
    if not confirmed("the instance type", instance):
        pytest.skip("The loop was not run.")
    served = Deployments(account, None)
    served.name = loop.name

    def retrain():
        run = run_dag(loop.file, dag_id="retrain").check()
        assert run["promote"].state == "success", "The gate held back a model that was taught the test's answers."
        return run["sft"].output

    def serve():
        run_dag(loop.file, dag_id="serve").check()
        live = served.look()
        assert live.runs(live.ledger.last_passed)
        return live.ledger.last_passed.package

    try:
        first = retrain()
        with limited_to_the_announced_hours():
            assert serve() == first
            loop.add_week(2)
            second = retrain()
            assert serve() == second != first
    finally:
        failures = try_each([served.delete_endpoint, loop.adopt_jobs, account.stop_all, loop.delete_scorer])
        assert not failures, f"Remove what is left of {loop.name} by hand. An endpoint bills until then: {failures}"


# AgentRFT: one job is stopped after a step, and a second resumes from it.


@pytest.fixture(scope="module")
def agent_account(account):
    if "agent_env" not in account.settings:
        pytest.skip("AGENTRFT_AGENT_ENV is not set.")
    return account


@pytest.fixture(scope="module")
def stopped_agent(agent_account):
    name, request = agent_account.start("agent-stopped", agent_account.agent_training)
    # A step may be reported when it begins, so only the second proves that there is a checkpoint.
    agent_account.wait(name, until=lambda job: job.progress and job.progress.step >= 2)
    agent_account.api.stop(name, "AgentRFT")
    job = agent_account.wait(name)
    assert job.status == "Stopped", job.failure_reason
    return job, request


@pytest.fixture(scope="module")
def resumed_metrics(account, stopped_agent):
    checkpoint = stopped_agent[0].resumable_checkpoint_arn
    assert checkpoint, "DescribeJob names no resumable checkpoint."
    job = account.wait(account.start("agent-resumed", account.agent_training, checkpoint)[0])
    assert failure_of(job) is None
    reader, run_id = mlflow_run_of(account.aws, job)
    return reader.history(run_id, ["rollout/reward/mean", STEP_TOKENS])


def test_a_stopped_agent_job_leaves_a_model(stopped_agent):
    assert failure_of(stopped_agent[0], "stop_when") is None


def test_the_job_api_behaves_like_the_training_job_api(account, stopped_agent):
    job, request = stopped_agent
    assert_listed_as_modified(account, replace(job, ended_at=job.ended_at or job.modified_at))
    assert error_code(refusal(account.sagemaker.create_job, **request)) == "ResourceInUse"
    account.api.stop(job.name, job.kind)
    assert account.sagemaker.list_tags(ResourceArn=job.arn)["Tags"]
    assert eventually(lambda: log_tail(account.aws, job), 60)


def test_an_agent_job_resumes_from_its_checkpoint(resumed_metrics):
    assert 0 < len(resumed_metrics["rollout/reward/mean"]) < AGENT_STEPS


def test_tokens_are_logged_per_step(resumed_metrics):
    first, *_, last = (point.value for point in resumed_metrics[STEP_TOKENS])

    # A running total would grow by a step's worth each step.
    assert last < 1.5 * first


def test_an_agent_evaluation_leaves_scores_in_mlflow(agent_account):
    job = agent_account.wait(agent_account.start("agent-evaluation", agent_account.agent_evaluation())[0])

    assert failure_of(job) is None
    assert "eval/reward/mean" in read_scores(agent_account.aws, job)


# Serving. Each kind asks again, since it bills for as long as it exists.


@pytest.fixture(scope="module")
def deployments(account, trained):
    return Deployments(account, trained.output_model_package_arn)


@pytest.fixture(scope="module")
def endpoint(deployments):
    instance, offer = deployments.offer()
    print(f"\nThe next checks start {offer}. It is deleted afterwards.")
    if not confirmed("the instance type", instance):
        pytest.skip("No instance was started.")
    try:
        with limited_to_the_announced_hours():
            deployments.to_endpoint(deployments.model())
            yield deployments
    finally:
        print(f"\nDeleting the endpoint {deployments.name}. If this fails, it bills until you delete it by hand.")
        deployments.delete_endpoint()


def test_a_package_can_be_served_and_recognised(endpoint):
    live = endpoint.look()

    assert live.runs(live.ledger.last_passed)


def test_a_component_can_be_updated_in_place(endpoint):
    before = endpoint.look().ledger.last_passed

    endpoint.to_endpoint(environment={"AGENTRFT_CHECK": "second"})

    assert not endpoint.look().runs(before)


def test_an_update_that_cannot_start_is_seen_as_rolled_back(endpoint):
    model, before = endpoint.model(), endpoint.look().ledger.last_passed
    model.whole_model = f"{endpoint.folder}/"  # It holds datasets, and no model.

    with pytest.raises(DeploymentFailedError, match=r"(?s)rolled the update.*container's log"):
        endpoint.to_endpoint(model, trial=False)

    assert endpoint.look().runs(before)


def test_one_copy_takes_no_rolling_update(endpoint):
    host = endpoint.look().host
    policy = {"MaximumBatchSize": {"Type": "CAPACITY_PERCENT", "Value": 50}, "WaitIntervalInSeconds": 0}

    with pytest.raises(ClientError, match="ValidationException"):
        endpoint.aws.client("sagemaker").update_inference_component(
            InferenceComponentName=host.state.name,
            Specification=host.specifications[0],
            DeploymentConfig={"RollingUpdatePolicy": policy},
        )


def test_a_scaling_target_blocks_a_deletion(endpoint):
    name = endpoint.look().host.state.name
    endpoint.aws.client("application-autoscaling").register_scalable_target(
        ServiceNamespace="sagemaker",
        ResourceId=f"inference-component/{name}",
        ScalableDimension="sagemaker:inference-component:DesiredCopyCount",
        MinCapacity=1,
        MaxCapacity=1,
    )

    with pytest.raises(ClientError, match="ValidationException"):
        endpoint.aws.client("sagemaker").delete_inference_component(InferenceComponentName=name)


def test_adapters_share_a_base(endpoint):
    """It comes last, since it makes the endpoint anew."""
    endpoint.delete_endpoint()

    results = [endpoint.to_endpoint(adapter_name=name) for name in ("acme", "globex")]

    assert endpoint.look().adapters.keys() == {"acme", "globex"}
    for result in results:
        endpoint.smoke_test(result)


ADD = {"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}


def test_an_imported_model_answers(deployments):
    if "bedrock_role" not in deployments.settings:
        pytest.skip("AGENTRFT_BEDROCK_ROLE is not set.")
    print("\nThe next check imports the model into Bedrock, asks it one thing, and deletes it.")
    if not confirmed("import", "import"):
        pytest.skip("Nothing was imported.")
    try:
        model = deployments.to_bedrock()
        assert ":imported-model/" in model["model_id"]
        assert isinstance(chat(deployments.aws, model, "What is 2 + 5?", temperature=0, tools=[ADD])["content"], str)
    finally:
        deployments.delete_from_bedrock()


def test_a_nova_deployment_is_tried_in_private_and_keeps_its_arn(account):
    if not account.settings.keys() >= {"nova_package", "bedrock_role"}:
        pytest.skip("AGENTRFT_NOVA_PACKAGE or AGENTRFT_BEDROCK_ROLE is not set.")
    print("\nThe next check makes two custom Nova models in Bedrock, asks each one thing, and deletes them.")
    if not confirmed("nova", "nova"):
        pytest.skip("No Nova model was deployed.")
    nova = Deployments(account, account.settings["nova_package"])
    nova.aws = AwsClients(boto3.Session(region_name=NOVA_REGION))
    try:
        first = nova.to_bedrock()
        assert nova.to_bedrock(names.derived(nova.name, "second")) == first
    finally:
        nova.delete_from_bedrock()
