"""What a job left: metrics, scores and model packages."""
