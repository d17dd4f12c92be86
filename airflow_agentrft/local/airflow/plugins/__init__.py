"""The plugins folder of a throwaway Airflow's API server."""
