"""Airflow operators: thin shells around a workflow run."""
