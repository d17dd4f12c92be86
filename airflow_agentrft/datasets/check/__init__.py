"""The check that runs before a job is paid for: it reads every row, reports, and writes a clean copy if needed."""
