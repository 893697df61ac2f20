"""botocore parses its list of endpoints anew for each session, which is most of what a new AWS client costs."""

from functools import cache

from botocore.loaders import JSONFileLoader


def parse_once():
    """Only that file is shared. The others are changed in place by those who load them."""
    load = JSONFileLoader().load_file
    shared = cache(load)
    JSONFileLoader.load_file = staticmethod(lambda path: (shared if path.endswith("endpoints") else load)(path))
