"""An auth manager with permissions per Dag, which the simple one lacks."""

from airflow.api_fastapi.auth.managers.simple.simple_auth_manager import SimpleAuthManager


class PerDagAuthManager(SimpleAuthManager):
    """The user ``outsider`` has the Dag ``run_page_mapped``, and no other."""

    def is_authorized_dag(self, *, user, details=None, **rest):
        if user.get_name() == "outsider" and (details is None or details.id != "run_page_mapped"):
            return False
        return super().is_authorized_dag(user=user, details=details, **rest)
