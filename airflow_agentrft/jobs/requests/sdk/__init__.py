"""Captures the request that a SageMaker SDK trainer would send."""
