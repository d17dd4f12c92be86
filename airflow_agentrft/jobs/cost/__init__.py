"""Prices, the estimate before a job, the caps while it runs, and its cost afterwards."""
