from airflow_agentrft.local.sandbox import SandboxServer


class Doubling:
    """One episode. The server makes an object for each."""

    def __init__(self, task_id, params):
        self.number, self.solved = int(task_id), False

    @staticmethod
    def task_ids(split):
        return ["1", "2", "3"] if split == "train" else ["4"]

    def start(self):
        return [{"role": "user", "content": f"What is twice {self.number}?"}]

    def step(self, action):
        """Returns what the model sees next, and whether the episode is over."""
        self.solved = action.strip() == str(2 * self.number)
        return "Right." if self.solved else "Try again.", self.solved

    def score(self):
        return float(self.solved)


if __name__ == "__main__":
    SandboxServer({"doubling": Doubling}, port=8000).run()
