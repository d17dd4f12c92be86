"""Reads files of each supported format as JSON rows."""
