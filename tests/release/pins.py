"""Compares what a release pinned with what there is now. A later release may add, but not change or remove."""

_AT_LEAST = "at least"


def at_least(items):
    """A collection in no order, which may grow. A plain list must stay as it is."""
    return {_AT_LEAST: sorted({repr(item): item for item in items}.values(), key=repr)}


def broken(pinned, now, where=""):
    """Return a line for each pinned thing that is gone or has another value."""
    if isinstance(pinned, dict) and isinstance(now, dict):
        if _AT_LEAST in pinned and _AT_LEAST in now:
            lost = [item for item in pinned[_AT_LEAST] if all(broken(item, other) for other in now[_AT_LEAST])]
            return [f"{where} has lost {item!r}" for item in lost]
        gone = [f"{where}/{key} is gone" for key in pinned if key not in now]
        return gone + [line for key in pinned if key in now for line in broken(pinned[key], now[key], f"{where}/{key}")]
    if isinstance(pinned, list) and isinstance(now, list) and len(pinned) == len(now):
        return [line for index, item in enumerate(pinned) for line in broken(item, now[index], f"{where}/{index}")]
    if where.endswith("/repeats") and now is True:  # A flag that may now be repeated can still be given once.
        return []
    same = pinned == now and isinstance(pinned, bool) == isinstance(now, bool)
    return [] if same else [f"{where} was {pinned!r}, and is {now!r}"]
