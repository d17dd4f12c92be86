"""Where a model came from: the job that made it, the data and run of that job, and the report of it all."""
