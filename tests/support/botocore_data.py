"""botocore parses its list of endpoints anew for each session, which is most of what a new AWS client costs."""

from functools import cache

from botocore.loaders import JSONFileLoader


def parse_once():
    JSONFileLoader.load_file = staticmethod(cache(JSONFileLoader().load_file))
