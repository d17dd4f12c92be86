"""Reads a row of any layout into a `Chat`. `choice.py` lists the readers, and picks one by the row's fields."""
