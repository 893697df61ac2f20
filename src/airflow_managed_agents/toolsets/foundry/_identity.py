"""Whom a request speaks for: the audience of its token, and the end user. Nothing here does I/O."""

import logging
import re
from urllib.parse import urlsplit

from airflow_managed_agents.exceptions import TerminalAgentError

log = logging.getLogger(__name__)


def token_scope(endpoint: str, cloud_environment: str | None) -> str:
    """The endpoint's host names the cloud. Behind a proxy it does not, and the connection's field decides."""
    host = urlsplit(endpoint).hostname or ""
    proxied = not host.endswith(".services.ai.azure.com")
    government = host.endswith(".azure.us") or (proxied and cloud_environment == "AzureUSGovernment")
    return "https://ai.azure.us/.default" if government else "https://ai.azure.com/.default"


def user_headers(user_identity: object, isolation_key: object) -> dict[str, str]:
    """
    The values may come from a template, so they are checked here and not at parse time.

    An isolation key is not sent as an identity. That needs a permission which its Dag may lack, and would hide the
    conversations and runs that the Dag has started.
    """
    if user_identity is not None:
        if not re.fullmatch(r"[\w.:@-]{1,256}", identity := str(user_identity), re.ASCII):
            raise TerminalAgentError("user_identity must be 1 to 256 ASCII letters, digits or any of . _ : - @")
        return {"x-ms-user-identity": identity}
    if isolation_key is None:
        return {}
    key = str(isolation_key)
    if not (key and key == key.strip() and key.isascii() and key.isprintable()):
        raise TerminalAgentError("user_isolation_key goes in a header: it must be one line of ASCII.")
    log.warning(
        "Foundry has deprecated isolation keys, and may ignore or refuse user_isolation_key. To keep users' sessions "
        "apart, set user_identity in its place."
    )
    return {"x-ms-user-isolation-key": key}
