"""The code that calls Airflow, other than the operators, sensors, triggers, hooks and links themselves."""
