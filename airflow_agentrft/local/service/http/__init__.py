"""The HTTP server, AWS's wire protocols, and the checks and faults that every request passes."""
