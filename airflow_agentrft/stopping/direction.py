"""Whether a metric is better when it rises or when it falls. Stop conditions, gates and sweeps share this rule."""

import re
from itertools import pairwise

_UNCLEAR = "unclear"


def _set(words: str) -> frozenset[str]:
    return frozenset(words.split())


# In order of precedence: `f1` decides in `toxicity_f1`, and `toxicity` decides in `toxicity_score`.
_FALLING_MEASURES = _set(
    "loss losses error errors err perplexity ppl failed failure failures broken latency cost regret nll xent "
    "crossentropy logloss mse rmse mae mape smape wer cer ter eer ece brier fid bpb bpc bits kl kld divergence fpr fnr"
)
_RISING_MEASURES = _set(
    "reward rewards acc accuracy accuracies f1 bleu sacrebleu rouge chrf meteor bertscore precision recall auc auroc "
    "ndcg mrr mcc em qem correctness completeness faithfulness helpfulness coherence relevance"
)
_SUCCESSES = _set("pass match success")
_FLAWS = _set("toxicity hallucination hallucinations harmfulness stereotyping bias violation violations distance")
_SCORES = _set("score scores")
_FALLING = _FALLING_MEASURES | _FLAWS
_TELLING = _FALLING | _RISING_MEASURES | _SUCCESSES | _SCORES

# Names such as reward/std and rewards/rejected contain `reward`, yet neither direction is better for them.
_NEITHER = _set("std stderr var variance rejected")
# Fewer failures are better, but reward/num_prompts is no reward.
_COUNTS = _set("frac num count")
# After a word like `error`, these name a task: `error_correction` does not count errors.
_TASKS = _set("correction detection recovery handling identification estimation analysis reduction savings free")
_NEGATIONS = _set("no non not anti without")
_PREPOSITIONS = _set("per on at of for with without after before vs")
# The last parts of a path such as reward/best@4/mean only say how the values were summed up.
_STATISTICS = _set("mean avg average median min max sum total best worst maj last final p")
# A folder such as loss_terms/ holds more of the measure that it names.
_GROUPS = _set("components terms parts breakdown extra metrics stats fn func function functions rate prompts")


def usual_mode(metric: str) -> str | None:
    """`min` for a name like a loss, `max` for one like a reward, None if the name does not tell.

    The metric's own name, at the end of its path, decides. The folders before it count only if that says too little.
    """
    if re.search(r"(^|/)rewards/[^/]+/mean$", metric):  # TRL logs each reward function so, whatever it is called.
        return "max"
    if metric in ("FollowingInstructions", "ProfessionalStyleAndTone"):  # Built-in metrics of Bedrock's judge.
        return "max"
    parts = [_words(part) for part in metric.split("/")]
    while len(parts) > 1 and _STATISTICS.issuperset(parts[-1]):
        parts.pop()
    *folders, name = parts
    mode = _mode_of(name)
    if mode is None:
        scored = not _SCORES.isdisjoint(name)
        mode = _mode_of_folders(folders, scored=scored) or ("max" if scored else None)
    return None if mode == _UNCLEAR else mode


def direction_note(metric: str, mode: str | None = None) -> str:
    """A sentence for the log. `mode` is the one that the user gave, if any."""
    taken = mode or usual_mode(metric)
    if taken is None:
        return f"The name {metric!r} does not say whether higher or lower is better."
    why = "as given" if mode else "judging by its name"
    return f"{'Lower' if taken == 'min' else 'Higher'} is better for {metric!r}, {why}."


def _words(part: str) -> list[str]:
    """The name's words in lower case, without numbers, and without the `error` of a task like `error_correction`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", part).lower()
    words = re.findall(r"f1|[a-z]+", re.sub(r"cross[\W_]entropy", "crossentropy", spaced))
    dropped = {at for at, (word, after) in enumerate(pairwise(words)) if word in _FALLING and after in _TASKS}
    dropped |= {
        at + 1 for at, (before, word) in enumerate(pairwise(words)) if word in _FALLING and before in _NEGATIONS
    }
    # `loss_detection` is the loss of a model's detection head.
    return [word for at, word in enumerate(words) if at not in dropped or words[at : at + 2] == ["loss", "detection"]]


def _mode_of(words: list[str]) -> str | None:
    """None if the words say no more than "score"."""
    if _NEITHER.intersection(words) or (_COUNTS.intersection(words) and _FALLING.isdisjoint(words)):
        return _UNCLEAR
    for at, word in enumerate(words):
        if word in _PREPOSITIONS and (mode := _mode_of(words[:at])):  # `cost_per_success` is a cost.
            return mode
    measures = [word for word in words if word in _FALLING_MEASURES | _RISING_MEASURES]
    if not measures:
        return "max" if _SUCCESSES.intersection(words) else "min" if _FLAWS.intersection(words) else None
    # In English the last noun says what a thing is: `reward_loss` is a loss. But losses are also named `loss_<term>`.
    measure = "loss" if ("loss", measures[-1]) in pairwise(words) and words[0] == "loss" else measures[-1]
    if measure in _RISING_MEASURES:
        return "max"
    # `error_message_match` may count errors or matches.
    return (
        _UNCLEAR if measure in {"error", "cost"} and _SUCCESSES.intersection(words[words.index(measure) :]) else "min"
    )


def _mode_of_folders(folders: list[list[str]], *, scored: bool) -> str | None:
    """A folder named for a measure, as in `loss/policy`, decides. One that merely mentions it may be a data source."""
    for words in reversed(folders):
        mode = _mode_of(words) or ("max" if _SCORES.intersection(words) else None)
        if mode:
            is_measure = words[-1] in _TELLING | _GROUPS | _STATISTICS or _PREPOSITIONS.intersection(words)
            return mode if is_measure or (scored and mode == "max") else _UNCLEAR
    return None
