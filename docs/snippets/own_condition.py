from dataclasses import dataclass

from airflow_agentrft import History, StopCondition


@dataclass(frozen=True)
class Collapsed(StopCondition):
    metric: str

    @property
    def metrics(self) -> frozenset[str]:
        return frozenset([self.metric])

    def reason(self, history: History) -> str | None:
        values = [point.value for point in history.series(self.metric)]
        if values and values[-1] < max(values) / 2:
            return f"{self.metric} fell from {max(values):g} to {values[-1]:g}"
        return None
