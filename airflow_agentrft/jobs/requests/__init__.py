"""Turns a task's arguments into a checked request."""
