"""Adopts a task's job or creates it, exactly once."""
