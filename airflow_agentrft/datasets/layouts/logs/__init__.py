"""Readers of logs, in which a record is one call to a model. Each finds the request and the reply for `calls.py`."""
