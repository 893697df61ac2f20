"""How a run's events are kept in Airflow's task state store, and read back."""
