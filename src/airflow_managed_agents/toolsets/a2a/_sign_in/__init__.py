"""Renewable credentials from a cloud's Airflow connection. Each cloud's module loads its SDK."""
