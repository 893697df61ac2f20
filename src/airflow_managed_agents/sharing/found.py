"""What a look into a cache or a ledger can find."""

from typing import Literal, NamedTuple

from airflow_managed_agents.replay.events import Payer
from airflow_managed_agents.sharing.files import Said


class Found(NamedTuple):
    """With no ``said``, a key that may have been acted on. ``why`` says so, or why its answer cannot be used."""

    source: Literal["cache", "ledger"]
    by: Payer | None
    said: Said | None = None
    why: str | None = None
    #: The ledger's token for it, and the digest of the arguments that it was sent with.
    claim: str | None = None
    sent: str | None = None
    #: Another task may yet answer it.
    is_open: bool = False
    is_unknown: bool = False
