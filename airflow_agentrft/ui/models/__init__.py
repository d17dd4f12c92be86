"""The Models page: what is approved, what serves, how good it is and what it cost. Its templates are in `models/`."""
