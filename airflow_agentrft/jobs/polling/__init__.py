"""One poller for all the triggers of a process."""
