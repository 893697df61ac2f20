"""One trial for several contenders, and how this provider stands among them."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial

from benchmarks.contenders import LABELS, TEMPORAL, available
from benchmarks.meter import Sample
from benchmarks.results import Row, Target, collect, compare, least, ratio

_DURABLE_PEERS = {"DBOS": ("dbos",), "Temporal": TEMPORAL}


def field(contenders: Iterable[str], trial: Callable[[str], Sample], repeats: int) -> dict[str, Row]:
    """The row of each that is available. If bare asyncio is one, wall times are also given against its own."""
    names = available(contenders)
    rows = dict(zip(names, collect({LABELS[name]: partial(trial, name) for name in names}, repeats), strict=True))
    if "asyncio" in rows:
        compare(rows.values(), "wall", rows["asyncio"].median("wall"), "over_asyncio")
    return rows


def against_durable_peers(rows: Mapping[str, Row], figure: str, text: str, limit: float) -> list[Target]:
    """This provider's durable run against each peer that ran, in whichever of its forms does best."""
    targets = []
    for peer, forms in _DURABLE_PEERS.items():
        if ran := [rows[name] for name in forms if name in rows]:
            share = ratio(rows["durable"].median(figure), least(ran, figure))
            targets.append(Target(f"{text}, against {peer}'s", share, limit))
    return targets
