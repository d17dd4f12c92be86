"""Dollars: prices, the estimate before a job, the caps while it runs, and the account afterwards."""
