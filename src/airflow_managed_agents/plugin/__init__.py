"""The run page: a tab on each task instance in Airflow's UI."""
