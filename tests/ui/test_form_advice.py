"""Each refusal that the trigger form can cause names one of its fields, and a step that works."""

import re
import runpy

import pytest

from airflow_agentrft.local.demo.examples import examples_folder, seed_examples
from airflow_agentrft.testing import Outcome

NOVA, LLAMA = "nova-textgeneration-lite-v2", "meta-textgeneration-llama-3-2-1b-instruct"
OTHERS = "more_hyperparameters"
#: Values in braces are made by the fixture `values`. `FIRST` stands for the value that the message gives.
FIRST = object()
ON_NOVA = {"model": NOVA, "training_dataset": "{NovaSFT}"}
CHOICES, AT_MOST, SET_TO = r"one of \[?'?([\w.:-]+)", r"at most ([\d.e-]+),", r"to (\d+)\."

# The technique, what was filled in, the words with the advised value as their group, and the change that they ask for.
REFUSALS = {
    "batch": ("RLVR", {"global_batch_size": "32"}, f'"Batch size" must be {CHOICES}', {"global_batch_size": FIRST}),
    "rank": ("DPO", {"lora_rank": "12"}, f'"LoRA rank" must be {CHOICES}', {"lora_rank": FIRST}),
    "rate": ("SFT", {"learning_rate": "0.01"}, f'"Learning rate" must be .*{AT_MOST}', {"learning_rate": FIRST}),
    "steps": ("AgentRFT", {"max_steps": "5000"}, rf'"Steps \(AgentRFT\)" must be .*{AT_MOST}', {"max_steps": FIRST}),
    "epochs in others": ("SFT", {OTHERS: {"max_epochs": 500}}, '^max_epochs under "Others" must be', {OTHERS: {}}),
    "misspelt": ("SFT", {OTHERS: {"sead": 1}}, "^\"Others\": .* Did you mean 'seed'", {OTHERS: {"seed": 1}}),
    "unknown": ("SFT", {OTHERS: {"xyz": 1}}, '^"Others": .* Remove it', {OTHERS: {}}),
    "too long": ("SFT", {OTHERS: {"dataset_max_len": 8192}}, r'^"Others": .* Lower it\.$', {OTHERS: {}}),
    "rank on Nova": ("SFT", ON_NOVA | {"lora_rank": "16"}, r'^"LoRA rank" .* Leave it out\.$', {"lora_rank": ""}),
    "epochs on Nova": (
        "SFT",
        ON_NOVA | {"max_epochs": "2"},
        '^"Epochs" .* put max_steps under "Others"',
        {"max_epochs": "", OTHERS: {"max_steps": 4}},
    ),
    "steps on Nova": (
        "SFT",
        ON_NOVA | {OTHERS: {"max_steps": 1}},
        '^max_steps under "Others" must be at least 4',
        {OTHERS: {"max_steps": 4}},
    ),
    "data on Nova": ("SFT", {"model": NOVA}, '^"Training data": .*`agentrft prepare` converts it', ON_NOVA),
    "no recipe": ("RLAIF", {"model": NOVA}, '^"Model": .* Choose another', {"model": " "}),
    "no model": ("SFT", {"model": "gpt-9"}, '^"Model": .* has no model', {"model": ""}),
    "no package": ("SFT", {"model": "{package}"}, '^"Model": The model package .* does not exist', {"model": ""}),
    "region": ("SFT", {"model": "{far}"}, r'^"Model" is in eu-west-1.* this region\.$', {"model": ""}),
    "licence": ("SFT", {"model": LLAMA}, 'turn on "Accept the licence"', {"accept_eula": True}),
    "no URI": ("DPO", {"training_dataset": "dpo.jsonl"}, '^"Training data" must be', {"training_dataset": ""}),
    "no file": (
        "SFT",
        {"validation_dataset": "{absent}"},
        '^"Validation data": There is nothing',
        {"validation_dataset": ""},
    ),
    "code page": ("SFT", {"training_dataset": "{latin}"}, r'^"Training data": .* in UTF-8\.', {"training_dataset": ""}),
    "large batch": ("SFT", {"global_batch_size": "128"}, f'set "Batch size" {SET_TO}', {"global_batch_size": FIRST}),
    "large batch for an agent": (
        "AgentRFT",
        {"global_batch_size": "64"},
        f'set "Batch size" {SET_TO}',
        {"global_batch_size": FIRST},
    ),
    "few rows": (
        "AgentRFT",
        {"training_dataset": "{prompts32}"},
        '^"Training data": .* Add rows: the recipe\'s smallest batch is 32',
        {"training_dataset": "{prompts33}"},
    ),
    "agent": ("AgentRFT", {"agent_env": "mine"}, r'^"Agent \(AgentRFT\)" must be', {"agent_env": " "}),
    "preset": ("RLVR", {"reward_function": "math"}, rf'\(RLVR\)" must be {CHOICES}', {"reward_function": FIRST}),
    "lambda": (
        "RLVR",
        {"reward_function": "{function}"},
        r"Use one that is registered\.$",
        {"reward_function": "{evaluator}"},
    ),
    "two presets": (
        "RLVR",
        {"reward_function": "gsm8k", OTHERS: {"preset_reward_function": "prime_math"}},
        "under \"Others\" is 'prime_math'. Remove one",
        {"reward_function": ""},
    ),
    "two rewards": (
        "RLVR",
        {"reward_function": "{evaluator}", OTHERS: {"preset_reward_function": "gsm8k"}},
        'under "Others". Remove one',
        {OTHERS: {}},
    ),
    "preset on Nova": (
        "RLVR",
        {"model": NOVA, "training_dataset": "{NovaRLVR}"},
        r'Set "Reward function \(RLVR\)" to a registered evaluator',
        {"reward_function": "{evaluator}"},
    ),
    "judge": ("RLAIF", {"reward_model_id": "gpt"}, rf'\(RLAIF\)" must be {CHOICES}', {"reward_model_id": FIRST}),
    "two judges": (
        "RLAIF",
        {"reward_model_id": "qwen.qwen3-32b-v1:0", OTHERS: {"judge_model_id": "bedrock/other"}},
        'under "Others" is .* Remove one',
        {OTHERS: {}},
    ),
    "cap": ("SFT", {"max_cost": "0.001"}, '"Cap in dollars" .*trigger the DAG again', {"max_cost": "50"}),
}


def load_form():
    return runpy.run_path(str(examples_folder() / "fine_tune_form.py"))


@pytest.fixture(scope="module")
def form():
    return load_form()


@pytest.fixture
def values(local_sagemaker):
    service, root = local_sagemaker, f"s3://{local_sagemaker.bucket}"
    prompts = [{"prompt": f"Task {number}"} for number in range(33)]
    package = service.group_arn.replace("-group", "") + "/9"
    return service.datasets | {
        "package": package,
        "far": package.replace(service.region, "eu-west-1"),
        "absent": f"{root}/absent.jsonl",
        "latin": service.put(f"{root}/latin.jsonl", '{"prompt": "Café?", "completion": "Oui"}\n'.encode("cp1252")),
        "prompts32": service.put(f"{root}/32.jsonl", prompts[:32]),
        "prompts33": service.put(f"{root}/33.jsonl", prompts),
        "function": service.lambda_arn,
        "evaluator": service.add_evaluator("reward", service.lambda_arn),
    }


@pytest.fixture
def submit(values, local_sagemaker, unpaced):
    """Runs `choose` and the technique's trainer, and returns the trainer's result."""
    from tests.support.in_memory import Run

    variables = seed_examples(local_sagemaker)

    def run(technique, fields, *, waits=False):
        filled = {name: each.format_map(values) if isinstance(each, str) else each for name, each in fields.items()}
        dag = load_form()["trainers"][0].dag.partial_subset([technique.lower()])  # A run changes the DAG's Params.
        trainer = dag.get_task(technique.lower())
        trainer.poll_interval = 0.05
        if not waits:  # It is enough that the service accepts the job.
            trainer.wait_for_completion, trainer.stop_when = False, None
        return Run(dag, filled | {"technique": technique}, dict(variables)).run()[technique.lower()]

    return run


def check_words(form, message):
    """No argument is named, outside of a hyperparameter's own name. Some field is, and none twice."""
    arguments = {name for task in form["trainers"] for name in task.template_fields if "_" in name}
    ours = re.sub(r'\w+ under "Others"', "", message)
    assert not arguments & set(re.findall(r"\w+", ours)), message
    assert not re.search(r"Operator|=True|=None|default_args|hyperparameters:|[Cc]lear the task", message), message
    assert max(message.count(f'"{field.schema["title"]}"') for field in form["PARAMS"].values()) == 1, message


@pytest.mark.parametrize(("technique", "fields", "words", "change"), REFUSALS.values(), ids=REFUSALS)
def test_a_refusal_names_a_field_and_a_step_that_works(form, submit, technique, fields, words, change):
    refused = submit(technique, fields).error
    for problem in getattr(refused, "problems", [str(refused)]):
        check_words(form, problem)
    advice = re.search(words, str(refused))
    assert advice, refused

    followed = {field: advice[1] if value is FIRST else value for field, value in change.items()}
    accepted = submit(technique, fields | followed)
    assert accepted.state == "success", accepted.error


def test_a_job_that_a_limit_ends_names_the_limit(form, submit, local_sagemaker):
    local_sagemaker.script(Outcome(hold=True, step_seconds=0.05, checkpoints=False))
    message = str(submit("AgentRFT", {"max_tokens": "1"}, waits=True).error).partition("\n")[0]
    check_words(form, message)
    assert message.endswith('"Token limit (AgentRFT)" ended it too early, raise that limit, and trigger the DAG again.')

    local_sagemaker.script(Outcome(hold=True))
    local_sagemaker.after("CreateTrainingJob", lambda _: local_sagemaker.jobs[-1].exceed_runtime())
    message = str(submit("SFT", {"max_minutes": "1"}, waits=True).error).partition("\n")[0]
    check_words(form, message)
    assert message.endswith('"Time limit in minutes". Raise that limit, or train on less, and trigger the DAG again.')


def test_a_failed_agent_job_is_resumed_by_a_clear_alone(submit, local_sagemaker):
    local_sagemaker.script(Outcome(failure="ClientError: the agent is down", at_step=2))
    message = str(submit("AgentRFT", {}, waits=True).error)
    assert re.search(r"Its last checkpoint is arn:\S+ Clear the task to go on from it\.", message), message


def test_a_warning_names_the_field_too(submit):
    planned = submit("AgentRFT", {"max_steps": "100", "max_epochs": "1", "plan_only": True})
    assert 'add rows, or raise "Epochs".' in planned.xcom["agentrft_warnings"]["warnings"][0]
