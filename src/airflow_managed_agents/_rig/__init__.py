"""A local Airflow and the stand-in servers, for the demo, the tests and the benchmarks."""
