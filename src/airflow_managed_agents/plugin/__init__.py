"""The run page in Airflow's UI."""
