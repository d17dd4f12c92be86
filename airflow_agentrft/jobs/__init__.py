"""SageMaker jobs: building a request, submitting it once, polling it, its results and its cost."""
