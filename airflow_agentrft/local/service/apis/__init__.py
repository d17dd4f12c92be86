"""The AWS operations that create and describe jobs, packages, functions and prices."""
