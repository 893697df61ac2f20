"""The demo, and the loopback stand-ins for vendors that it runs against."""
