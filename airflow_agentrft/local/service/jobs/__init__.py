"""A job's life in the service, the back ends that do its work, and the files that it leaves."""
