import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import example, given
from hypothesis import strategies as st

from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.jobs.requests.verl import config, rules
from airflow_agentrft.jobs.requests.verl.compose import compose
from airflow_agentrft.jobs.requests.verl.overrides import overrides_of, read_config, split_at_limits

TEXT = st.text(st.sampled_from("\\\"' ,=[]{}:$\n\tab1é😀")) | st.text(st.characters(codec="utf-8", min_codepoint=1))
SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | TEXT
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner | st.dictionaries(st.sampled_from(["a", "b_c"]), inner), max_size=3)
)

ACTOR, ROLLOUT = rules.ACTOR, rules.ROLLOUT
FIXED = {f"{ACTOR}.ppo_micro_batch_size_per_gpu": 4, f"{ROLLOUT}.log_prob_micro_batch_size_per_gpu": 8}


def settings(given=None, instance_type="ml.p4d.24xlarge", count=1):
    return config.with_defaults(read_config(given), instance_type, count, validates=True)


@given(VALUES)
@example("123")
@example("null")
@example("C:\\dir\\")
@example(1e-6)
@example(1e22)
def test_hydra_reads_back_exactly_the_value_that_was_given(value):
    [override] = overrides_of(read_config({"a": {"b": value}}))

    parsed = OverridesParser.create().parse_override(override)

    assert not parsed.is_sweep_override()
    assert (parsed.key_or_group, repr(parsed.value())) == ("a.b", repr(value))


def test_keys_may_be_nested_dotted_marked_or_rendered_as_text():
    given = {"a": {"b.c": 1, "+d": {"e": None, "++f": True}}, "g.h": "x"}

    assert overrides_of(read_config(given)) == ["a.b.c=1", "+a.d.e=null", "++a.d.f=true", 'g.h="x"']
    assert read_config(str(given)) == read_config(given)


def test_every_mistake_in_a_config_is_named():
    with pytest.raises(InvalidInputError) as caught:
        read_config({"a b": 1, "--multirun": 1, "c": {"d": 1}, "c.d": 2, "e": {1, 2}, "f": [{"x y": 1}]})

    for problem, words in zip(
        caught.value.problems, ["'a b'", "--multirun", "c.d twice", "e holds", "f holds"], strict=True
    ):
        assert words in problem


def test_what_the_request_cannot_carry_is_set_aside():
    awkward = ["long=" + "x" * 252, 'lines="a\nb"']
    plain = [f"key{n}=" + "x" * 250 for n in range(10, 99)] + [f"k{n}=1" for n in range(12)]

    assert split_at_limits(awkward + plain) == (plain[:100], awkward + plain[100:])


def test_the_defaults_compose_and_the_copied_ones_are_verls(verl_configs):
    composed = compose(verl_configs, settings())

    assert composed.items() >= (config._VERL_COUNTS | rules.DEFAULTS).items()
    assert composed["actor_rollout_ref.rollout.log_prob_use_dynamic_bsz"] is True
    assert list(config.broken_rules(settings(), composed)) == []


@pytest.mark.parametrize("response", [15_872, 15_873, 32_768])
def test_the_longest_sequence_fits_a_dynamic_batch(verl_configs, response):
    composed = compose(verl_configs, settings({"data.max_response_length": response}))

    longest = composed["data.max_prompt_length"] + response
    assert composed["actor_rollout_ref.rollout.log_prob_max_token_len_per_gpu"] == longest


def test_unknown_keys_and_wrong_types_are_reported_together(verl_configs):
    mistakes = {
        "trainer.total_epoch": (2, "Did you mean trainer.total_epochs?"),
        "zzz": (1, "write +zzz"),
        "+data.seed": (1, "Remove the +"),
        "custom_reward_function.path": ("r.py", "Use reward.custom_reward_function.path"),
        "actor_rollout_ref.actor.optim.lr": ("1e-6", "render_template_as_native_obj"),
    }

    with pytest.raises(InvalidInputError) as caught:
        compose(verl_configs, settings({key: value for key, (value, _) in mistakes.items()}))

    for problem, (_, mend) in zip(caught.value.problems, mistakes.values(), strict=True):
        assert mend in problem


def test_an_engine_brings_its_keys_and_references_are_followed(verl_configs):
    given = {
        "actor_rollout_ref.actor": {"megatron.tensor_model_parallel_size": 2, "ppo_mini_batch_size": "${data.seed}"},
        "data.seed": 4096,
        "+ray_kwargs.ray_init.runtime_env.env_vars": {"A": "1", "B": "${oc.env:ONLY_IN_THE_JOB}"},
        "model_engine": "megatron",
    }

    composed = compose(verl_configs, settings(given))

    assert composed["actor_rollout_ref.actor.strategy"] == "megatron"
    assert composed["ray_kwargs.ray_init.runtime_env.env_vars.A"] == "1"
    [broken] = config.broken_rules(settings(given), composed)
    assert "ppo_mini_batch_size (4096)" in broken


@pytest.mark.parametrize(
    ("given", "words"),
    [({"model_engine": "nope"}, "nope"), ({"trainer.project_name": "${no.such}"}, "no.such")],
)
def test_what_hydra_refuses_is_an_input_error(verl_configs, given, words):
    with pytest.raises(InvalidInputError, match=f"Hydra refuses config.*{words}"):
        compose(verl_configs, settings(given))


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"data.train_batch_size": 128}, "is below actor_rollout_ref.actor.ppo_mini_batch_size (256)"),
        ({"data.train_batch_size": 260, "actor_rollout_ref.rollout.n": 2}, "multiple of the 16 GPUs"),
        ({"actor_rollout_ref.rollout.tensor_model_parallel_size": 3}, "takes 3 GPUs"),
        ({"data.train_batch_size": "512"}, "render_template_as_native_obj"),
        ({"trainer.save_freq": -1}, "made from the last checkpoint"),
        ({"actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu": 4}, "rollout.log_prob_micro_batch_size_per_gpu"),
        ({f"{ACTOR}.ppo_mini_batch_size": 3}, "(3) times actor_rollout_ref.rollout.n (8) must be a multiple of the 16"),
        ({f"{ACTOR}.ulysses_sequence_parallel_size": 3}, "takes 3 GPUs"),
        ({"model_engine": "megatron", f"{ACTOR}.megatron.pipeline_model_parallel_size": 5}, "takes 5 GPUs"),
        (FIXED | {f"{ACTOR}.ppo_micro_batch_size_per_gpu": 3}, "must divide the 128 rollouts"),
        (FIXED | {f"{ROLLOUT}.log_prob_micro_batch_size_per_gpu": 5}, "must divide the 512 rollouts"),
        (FIXED | {f"{ACTOR}.ppo_micro_batch_size": 64}, "Remove the first"),
        (FIXED | {f"{ACTOR}.use_kl_loss": True}, "ref.log_prob_micro_batch_size_per_gpu"),
        (FIXED | {"algorithm.adv_estimator": "gae"}, "critic.ppo_micro_batch_size_per_gpu"),
        ({"algorithm.adv_estimator": "gae", "critic.ppo_mini_batch_size": 2048}, "below critic.ppo_mini_batch_size"),
        ({f"{ROLLOUT}.log_prob_use_dynamic_bsz": False}, "must equal"),
        ({f"{ROLLOUT}.expert_parallel_size": 4}, "expert_parallel_size must be 2"),
        ({"data.gen_batch_size": 1536}, "multiple of data.gen_batch_size"),
        ({"reward.reward_model.enable_resource_pool": True}, "Set reward.reward_model.nnodes"),
        ({"distillation": {"enabled": True, "nnodes": 1}}, "take 8 GPUs, and the trainer leaves 0"),
        (
            {f"{ACTOR}.ulysses_sequence_parallel_size": 2, "actor_rollout_ref.model.use_remove_padding": False},
            "padding",
        ),
        ({ROLLOUT: {"temperature": 0, "val_kwargs.do_sample": True}}, "temperature above 0"),
        ({"actor_rollout_ref.model.lora_rank": 1024}, "at most 512"),
    ],
)
def test_verls_rules_are_checked_without_its_configs(given, words):
    [broken] = config.broken_rules(settings(given, count=2), None, "ml.p4d.24xlarge")

    assert words in broken


@pytest.mark.parametrize(
    "given",
    [
        FIXED,
        {"algorithm.adv_estimator": "gae"},
        {f"{ACTOR}.ppo_mini_batch_size": 1, f"{ACTOR}.ulysses_sequence_parallel_size": 2},
        {"trainer.n_gpus_per_node": 6, "data.train_batch_size": 768, f"{ACTOR}.ppo_mini_batch_size": 192}
        | {"reward.reward_model": {"enable_resource_pool": True, "nnodes": 2, "n_gpus_per_node": 2}},
    ],
)
def test_what_verl_accepts_passes_with_and_without_its_configs(verl_configs, given):
    chosen = settings(given, count=2)

    for composed in (None, compose(verl_configs, chosen)):
        assert list(config.broken_rules(chosen, composed, "ml.p4d.24xlarge")) == []


@pytest.mark.parametrize(
    ("instance_type", "gpus"), [("ml.g5.xlarge", 1), ("ml.g6e.12xlarge", 4), ("ml.p5.48xlarge", 8)]
)
def test_the_defaults_fit_the_instance(instance_type, gpus):
    chosen = settings(None, instance_type)

    assert chosen["trainer.n_gpus_per_node"].value == gpus
    assert list(config.broken_rules(chosen, None)) == []


@pytest.mark.parametrize(
    ("given", "instance_type", "words"),
    [
        ({}, "ml.m5.large", "set trainer.n_gpus_per_node"),
        ({"trainer.n_gpus_per_node": 8}, "ml.g5.xlarge", "ml.g5.xlarge has 1"),
        ({"trainer.nnodes": 2}, "ml.g5.xlarge", "Use instance_count"),
    ],
)
def test_a_config_cannot_contradict_the_instances(given, instance_type, words):
    with pytest.raises(InvalidInputError, match=words):
        settings(given, instance_type)
