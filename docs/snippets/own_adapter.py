from airflow.sdk import DAG

from airflow_agentrft import GEPAOperator, MaxSteps


class Mentions:
    """Scores a prompt by the words that it mentions."""

    def evaluate(self, batch, candidate, capture_traces=False):
        from gepa import EvaluationBatch

        scores = [float(word in candidate["style"]) for word in batch]
        return EvaluationBatch(outputs=batch, scores=scores, trajectories=batch)

    def make_reflective_dataset(self, candidate, eval_batch, components_to_update):
        return {"style": [{"Feedback": f"Mention {word}."} for word in eval_batch.trajectories]}


with DAG("own_adapter"):
    GEPAOperator(
        task_id="search",
        adapter=Mentions,
        trainset=["brevity", "sources", "tone"],
        prompts={"style": "Write well."},
        reflection_model="my-larger-model",
        stop_when=MaxSteps(10),
    )
