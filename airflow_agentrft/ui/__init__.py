"""The job panel in Airflow's UI. Every Airflow process imports this package, so it imports nothing."""

#: Tells tasks that have yet to start a job from other tasks. A subclass shows up once it has a status.
JOB_OPERATORS = (
    "AgentEvaluationOperator",
    "AgentRFTOperator",
    "DPOOperator",
    "JobSensor",
    "ModelEvaluationOperator",
    "RLAIFOperator",
    "RLVROperator",
    "SFTOperator",
    "SubmitJobOperator",
    "VERLOperator",
)
