"""Turns a row into the form that a job takes: respelt names, other layouts, and the other model family's form."""
