"""Fine-tune a model by filling in a form: press **Trigger**, then open the run's **Fine-tuning** tab.

Fields left empty take their value from the `agentrft_*` Variables, or from the model's recipe. A field that names
another technique is ignored.
"""

import json
import re
from decimal import Decimal

from airflow.sdk import DAG, Param, task

from airflow_agentrft import AgentRFTOperator, DPOOperator, MaxTokens, RLAIFOperator, RLVROperator, SFTOperator, Timeout
from airflow_agentrft.errors import InvalidInputError

ROOT = "{{ var.value.agentrft_s3_root }}"
TECHNIQUES = {
    "AgentRFT": "AgentRFT: reinforcement learning on an agent's episodes",
    "SFT": "SFT: imitate example answers",
    "DPO": "DPO: prefer chosen over rejected answers",
    "RLVR": "RLVR: learn from a reward that a program computes",
    "RLAIF": "RLAIF: learn from a judge model",
}
PRESET_REWARDS = ["gsm8k", "prime_code", "prime_math"]
# The form's default reward and judge give way to a hyperparameter under "Others".
OTHERS = "{% set others = ti.xcom_pull('choose', key='hyperparameters') or {} %}"
REWARD = (
    OTHERS
    + "{% set reward = (params.reward_function or '') | trim or others.get('preset_reward_function') or 'gsm8k' %}"
)
JUDGE = OTHERS + (
    "{% set judge = (params.reward_model_id or '') | trim %}"
    "{{ judge if judge or 'judge_model_id' in others else var.value.agentrft_reward_model_id }}"
)
AGENT_DEFAULTS = {"max_steps": 30, "max_epochs": 30, "global_batch_size": 32}


def text(title, description, **schema):
    return Param(None, description, title=title, type=["null", "string"], **schema)


def number(title, description, examples, **schema):
    """A text field, since Airflow's number field changes what is typed: 2e-5 becomes 1. The API may send a number.

    Without `examples`, Airflow would parse a field of two types as JSON after each key press.
    """
    return Param(None, description, title=title, type=["null", "string", "number"], examples=examples, **schema)


def section(name, **fields):
    for field in fields.values():
        field.schema["section"] = name
    return fields


# A trainer's messages name an argument by its field's title. `fills` tells it of those that pass through `choose`.
PARAMS = {
    # Fields in no section are the ones that the form opens on.
    "technique": Param(
        "AgentRFT", "How to train.", title="Technique", type="string", enum=list(TECHNIQUES), values_display=TECHNIQUES
    ),
    "model": text("Model", "A hub id, or an earlier run's package ARN. Empty: the Variable agentrft_model."),
    "accept_eula": Param(False, "A gated model trains only if you do.", title="Accept the licence", type="boolean"),
    "plan_only": Param(False, "Check everything and show the plan. Start no job.", title="Plan only", type="boolean"),
    **section(
        "Datasets",
        training_dataset=text(
            "Training data",
            "An S3 URI or a dataset's ARN. Empty: the technique's file in data/ under the Variable agentrft_s3_root.",
        ),
        validation_dataset=text("Validation data", "Rows that are scored but not trained on."),
    ),
    **section(
        "Hyperparameters",
        learning_rate=number("Learning rate", "Such as 2e-5 or 0.00002. Empty: the recipe's default.", ["2e-5"]),
        max_epochs=number("Epochs", "Passes over the data. Empty: the recipe's default, or 30 for AgentRFT.", ["2"]),
        global_batch_size=number("Batch size", "Rows a step. Empty: the recipe's default, or 32 for AgentRFT.", ["32"]),
        lora_rank=number("LoRA rank", "The adapter's size. Empty: the recipe's default.", ["16"]),
        more_hyperparameters=Param(
            None,
            'Any that the recipe has, as JSON: {"temperature": 0.7}.',
            title="Others",
            type=["null", "string", "object"],
            examples=['{"temperature": 0.7}'],
            fills=["hyperparameters"],
        ),
    ),
    **section(
        "Reward or agent",
        agent_env=text(
            "Agent (AgentRFT)",
            "An AgentCore runtime or a Lambda function, by ARN. Empty: the Variable agentrft_agent_env.",
        ),
        reward_function=text(
            "Reward function (RLVR)",
            "A preset, or a registered evaluator's ARN. Empty: gsm8k.",
            examples=PRESET_REWARDS,
        ),
        reward_model_id=text("Judge (RLAIF)", "A Bedrock model id. Empty: the Variable agentrft_reward_model_id."),
    ),
    **section(
        "Budget",
        max_cost=number(
            "Cap in dollars",
            "At list prices. A job that cannot fit is refused, or stopped at the cap. Empty: none.",
            ["50"],
        ),
        max_minutes=number(
            "Time limit in minutes",
            "The job is stopped after this long. AgentRFT keeps its last checkpoint; the others fail. Empty: 240.",
            ["240"],
            fills=["max_runtime", "stop_when"],
        ),
        max_steps=number(
            "Steps (AgentRFT)", "Training ends after this many, or sooner if Epochs run out. Empty: 30.", ["30"]
        ),
        max_tokens=number(
            "Token limit (AgentRFT)",
            "The job is stopped once it has used this many, and keeps its last checkpoint. Empty: 50,000,000.",
            ["50,000,000"],
            fills=["stop_when"],
        ),
    ),
}


def is_same_number(typed, number):
    """JSON may hold a number as text, such as "2e-5"."""
    try:
        return float(str(typed)) == number
    except ValueError:
        return False


class Form:
    """Reads the fields. Each mistake adds to `problems`, so that all are reported at once."""

    def __init__(self, params):
        self.params, self.problems = params, []

    def text(self, name):
        return "" if self.params[name] is None else str(self.params[name]).strip()

    def refuse(self, name, why):
        self.problems.append(f'"{PARAMS[name].schema["title"]}" is {self.text(name)}, {why}')

    def number(self, name, *, whole=True, most=10**15):
        """None if the field is empty or wrong."""
        if not (
            typed := self.text(name).replace("\N{MINUS SIGN}", "-").removeprefix("$" if name == "max_cost" else "")
        ):
            return None
        if re.fullmatch(r"[1-9]\d{0,2}([,_\s])\d{3}(\1\d{3})*(\.\d+)?", typed):
            typed = re.sub(r"[,_\s]", "", typed)
        elif "," in typed:
            return self.refuse(name, "which is ambiguous: a comma may only group thousands. Use a point for decimals.")
        elif isinstance(self.params[name], str) and re.fullmatch(r"[1-9]\d{0,2}(\.\d{3})+", typed):
            return self.refuse(name, "which is ambiguous: the point may group thousands. Write only the digits needed.")
        if not re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,2})?", typed):
            how = "in digits" if whole else f"like {PARAMS[name].schema['examples'][0]}"
            return self.refuse(name, f"which is not a number. Write it {how}, or leave it empty.")
        value = Decimal(typed)
        if value <= 0:
            return self.refuse(name, "and must be above 0. Or leave it empty.")
        if value > most:
            return self.refuse(name, f"and must be at most {most:,}.")
        if whole and value != int(value):
            return self.refuse(name, "and must be a whole number.")
        return int(value) if whole else float(value)

    def others(self):
        others = self.params["more_hyperparameters"]
        try:
            others = others if isinstance(others, dict) else json.loads(self.text("more_hyperparameters") or "{}")
            json.dumps(others, allow_nan=False)  # Python reads NaN, which no XCom can hold.
            return {name.strip(): value for name, value in others.items() if value is not None}
        except (ValueError, AttributeError):
            self.refuse("more_hyperparameters", 'which is not a JSON object. Write it like {"name": 0.7}.')
            return {}

    def hyperparameters(self, *counts):
        fields = {"learning_rate": self.number("learning_rate", whole=False)}
        if (fields["learning_rate"] or 0) >= 1:
            fields["learning_rate"] = self.refuse("learning_rate", "and must be far below 1. Write it like 2e-5.")
        fields |= {name: self.number(name) for name in counts}
        filled, others = {name: value for name, value in fields.items() if value is not None}, self.others()
        for name in filled:
            if name in others and not is_same_number(others[name], filled[name]):
                self.refuse(name, f'but "Others" sets {name} to {others[name]}. Remove one of the two.')
        return others | filled


def read_form(params):
    """The trainer's arguments that need parsing. Fields of another technique are not read."""
    form, counts = Form(params), ["max_epochs", "global_batch_size", "lora_rank"]
    arguments = {"seconds": 60 * (form.number("max_minutes", most=28 * 24 * 60) or 240)}
    arguments["dollars"] = (
        form.number("max_cost", whole=False) or ""
    )  # Airflow takes an XCom of None for a missing one.
    if params["technique"] == "AgentRFT":
        arguments["hyperparameters"] = AGENT_DEFAULTS | form.hyperparameters(*counts, "max_steps")
        arguments["tokens"] = form.number("max_tokens") or 50_000_000
    else:
        arguments["hyperparameters"] = form.hyperparameters(*counts)
    if form.problems:
        raise InvalidInputError(form.problems)
    return arguments


def dataset(name):
    return "{{ (params.training_dataset or '') | trim or var.value.agentrft_s3_root ~ '/data/" + name + ".jsonl' }}"


with DAG(
    "fine_tune_form",
    doc_md=__doc__,
    schedule=None,
    params=PARAMS,
    tags=["agentrft"],
    default_args={
        "model": "{{ (params.model or '') | trim or var.value.agentrft_model }}",
        "validation_dataset": "{{ params.validation_dataset }}",
        "accept_eula": "{{ params.accept_eula }}",
        "plan_only": "{{ params.plan_only }}",
        "role": "{{ var.value.agentrft_role_arn }}",
        "s3_output_path": f"{ROOT}/output",
        "model_package_group": "{{ var.value.agentrft_model_package_group }}",
        "mlflow_resource_arn": "{{ var.value.agentrft_mlflow_arn }}",
        "retries": 2,
    },
):

    @task.branch(retries=0)
    def choose(params=None, ti=None):
        for name, value in read_form(params).items():
            ti.xcom_push(name, value)
        return params["technique"].lower()

    @task(trigger_rule="none_failed_min_one_success")
    def use_model(params=None, ti=None):
        """Your next step goes here. It gets the package's ARN, also from a job that was stopped early."""
        package_arn = ti.xcom_pull(task_ids=params["technique"].lower())
        print(f"The new model is {package_arn}")
        return package_arn

    chosen = choose()
    shared = {"hyperparameters": chosen["hyperparameters"], "max_cost": chosen["dollars"]}
    single_turn = shared | {"max_runtime": chosen["seconds"]}
    trainers = [
        SFTOperator(task_id="sft", training_dataset=dataset("sft"), **single_turn),
        DPOOperator(task_id="dpo", training_dataset=dataset("dpo"), **single_turn),
        RLVROperator(
            task_id="rlvr",
            training_dataset=dataset("rlvr"),
            preset_reward_function=REWARD + "{{ reward if ':' not in reward }}",
            custom_reward_function=REWARD + "{{ reward if ':' in reward }}",
            **single_turn,
        ),
        RLAIFOperator(
            task_id="rlaif",
            training_dataset=dataset("rlaif"),
            reward_model_id=JUDGE,
            **single_turn,
        ),
        AgentRFTOperator(
            task_id="agentrft",
            training_dataset=dataset("agent"),
            agent_env="{{ (params.agent_env or '') | trim or var.value.agentrft_agent_env }}",
            checkpoint_package_group="{{ var.value.agentrft_checkpoint_package_group }}",
            resume=True,  # After a failure, a clear goes on from the last checkpoint.
            stop_when=Timeout(chosen["seconds"]) | MaxTokens(chosen["tokens"]),
            **shared,
        ),
    ]
    trainers >> use_model()
