"""What tasks need of an AWS account, and the checks that `agentrft doctor` and `plan_only` share. They only read."""
