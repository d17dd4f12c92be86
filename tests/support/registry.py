"""Short ways to act on the local service's registry."""

from datetime import UTC, datetime

from airflow_agentrft.registry.origin.provenance import StartedBy
from airflow_agentrft.registry.writer import Writer


def defaults(service):
    return {
        "role": service.role_arn,
        "s3_output_path": service.output_path,
        "model_package_group": service.group,
        "poll_interval": 0.05,
    }


def decide(service, package, status):
    """As a person does in Studio."""
    service.client().update_model_package(ModelPackageArn=package, ModelApprovalStatus=status)


def statuses(service):
    return [package.approval for package in service.packages()]


def writer(store=None, run_id="run", first_try=True):
    store = {} if store is None else store
    return Writer(StartedBy("dag", run_id, "task"), first_try, lambda: dict(store), store.update)


class Clock:
    """Stands in for the module `time`. Only a sleep moves it, by `step` seconds."""

    def __init__(self, step):
        self.now, self.step = 0.0, step

    def time(self):
        return self.now

    def sleep(self, _):
        self.now += self.step


def answering(monkeypatch, *answers):
    """Answer each review that `dag.test()` waits for, as Airflow's API does. Returns the questions, as they come.

    An answer may be a function that returns it, for what is to happen during the wait.
    """
    from airflow.models import DagRun, TaskInstance
    from airflow.models.hitl import HITLDetail
    from airflow.sdk.serde import serialize
    from airflow.utils.session import create_session
    from sqlalchemy import select

    questions, remaining, update_state = [], list(answers), DagRun.update_state

    def answer(run, **options):
        with create_session(scoped=False) as session:
            for ti in session.scalars(select(TaskInstance).filter_by(state="awaiting_input")).all():
                detail = session.get(HITLDetail, ti.id)
                questions.append(f"{detail.subject}\n{detail.body}")
                chosen = remaining.pop(0)
                detail.chosen_options = [chosen() if callable(chosen) else chosen]
                detail.responded_by = {"id": "7", "name": "reviewer"}
                detail.responded_at = datetime.now(UTC)
                event = {
                    "chosen_options": detail.chosen_options,
                    "params_input": {},
                    "responded_at": detail.responded_at,
                    "responded_by_user": detail.responded_by,
                }
                ti.next_kwargs, ti.state = serialize({"event": event}), "scheduled"
        return update_state(run, **options)

    monkeypatch.setattr(DagRun, "update_state", answer)
    return questions
