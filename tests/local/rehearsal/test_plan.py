"""How a recipe's hyperparameters become work for a laptop."""

import math

import pytest

from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.local.rehearsal.plan import Plan, Scale
from airflow_agentrft.local.service.apis.admission import fill_hyperparameters
from airflow_agentrft.local.service.catalog.recipes import MODELS

RECIPES = {recipe.name: recipe for model in MODELS.values() for recipe in model.recipes if recipe.sequence_length}
LORA = {recipe.technique: recipe for recipe in MODELS["openai-reasoning-gpt-oss-20b"].recipes if recipe.lora}
UNCUT = Scale(max_steps=10**6, max_batch_size=10**6, max_rollouts=10**6, max_lora_rank=512, learning_rate_factor=1)


def plan(recipe, rows=1024, scale=None, **given):
    settings = fill_hyperparameters(recipe, {name: str(value) for name, value in given.items()})
    return Plan.of(recipe.technique.replace("MTRL", "AgentRFT"), settings, rows, scale or Scale())


def test_every_recipe_fits_the_scale_at_both_ends_of_each_range():
    scale = Scale()
    for recipe in RECIPES.values():
        for name, rules in recipe.spec.items():
            for value in rules.get("enum") or [rules.get("min", ""), rules.get("max", "")]:
                made = plan(recipe, **{name: value})
                most = scale.max_batch_size if recipe.technique in ("SFT", "DPO") else scale.max_rollouts
                assert 1 <= made.steps_per_epoch <= made.steps <= scale.max_steps, (recipe, name, value)
                assert 1 <= made.batch_size * made.group_size <= most, (recipe, name, value)
                assert made.group_size > 1 or recipe.technique in ("SFT", "DPO")
                assert 1 <= made.lora_rank <= scale.max_lora_rank


def test_a_large_enough_scale_leaves_the_hyperparameters_as_they_are():
    given = {"global_batch_size": 32, "max_epochs": 3, "learning_rate": 5e-5, "lora_rank": 16, "lora_alpha": 128}
    made = plan(LORA["DPO"], 100, UNCUT, adam_beta=0.05, seed=3, **given)
    assert (made.steps, made.steps_per_epoch, made.batch_size, made.learning_rate) == (9, 3, 32, 5e-5)
    assert (made.lora_rank, made.lora_alpha, made.beta, made.seed) == (16, 128, 0.05, 3)


def test_a_smaller_rank_keeps_the_adapters_strength():
    made = plan(LORA["SFT"], lora_rank=64, lora_alpha=256)
    assert (made.lora_rank, made.lora_alpha) == (8, 32)


@pytest.mark.parametrize(("given", "steps"), [({"max_steps": 3, "max_epochs": 9}, 3), ({"max_epochs": 2}, 4)])
def test_the_first_limit_reached_ends_the_job(given, steps):
    assert plan(LORA["MTRL"], 70, global_batch_size=32, **given).steps == steps


def test_a_switch_that_is_off_overrules_its_setting():
    assert plan(LORA["RLVR"], kl_loss_coef=0.1).beta == 0.1
    assert plan(LORA["RLVR"], kl_loss_coef=0.1, use_kl_loss=False).beta == 0
    assert plan(LORA["SFT"], gradient_clipping=False).max_grad_norm == 0


def test_too_few_rows_for_the_real_batch_are_refused_although_the_rehearsal_could_run():
    with pytest.raises(InvalidInputError, match="100 rows, fewer than one batch of 128"):
        plan(LORA["RLVR"], 100)


@pytest.mark.parametrize("value", [0, -1, math.nan])
def test_a_scale_must_be_positive(value):
    with pytest.raises(InvalidInputError, match="max_steps must be above 0"):
        Scale(max_steps=value)
