"""A task that does what its run's conf says, for testing the local Airflow itself."""

import time

from airflow.sdk import Connection, Variable, dag, task


@dag
def plumbing():
    @task
    def act(dag_run=None):
        print("first line\nsecond line")
        time.sleep(dag_run.conf.get("sleep", 0))
        return [Variable.get("plumbing"), Connection.get("plumbing").extra_dejson]

    act()


plumbing()
