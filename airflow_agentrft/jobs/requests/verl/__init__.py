"""Runs verl as a SageMaker training job on the user's image. Nothing here imports verl."""
