"""What the serving APIs share: resources that take a while to change."""

from collections.abc import Callable

from airflow_agentrft.local.service.account import Api
from airflow_agentrft.local.service.serving.outcomes import DeploymentOutcome, PendingChange


class SlowApi(Api):
    def begin(self, kind: str, name: str, status: str, end: Callable[[DeploymentOutcome], None]) -> None:
        """Call `end` once the change has taken its time. A delete takes no scripted outcome."""
        cloud = self.account.cloud
        scripted = DeploymentOutcome() if status == "Deleting" else cloud.deployment_script.take(name, kind)

        def finish(outcome: DeploymentOutcome = scripted) -> None:
            with cloud.changed:
                if change in cloud.pending_changes:
                    cloud.pending_changes.remove(change)
                    end(outcome)
                    cloud.changed.notify_all()

        cloud.pending_changes.append(change := PendingChange(kind, name, status, finish))
        if not scripted.hold:
            self.after(cloud.phase_seconds, finish)
