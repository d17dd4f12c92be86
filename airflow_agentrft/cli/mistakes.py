"""Turns whatever ended a command into an exit code and one line that says how to fix it."""

from enum import IntEnum
from traceback import walk_tb

import typer

from airflow_agentrft import errors
from airflow_agentrft.aws.errors import error_code, error_message, is_denied, is_transient, needs_new_keys


class ExitCode(IntEnum):
    OK = 0
    FAILED = 1
    MISTAKE = 2
    NO_SUCH_JOB = 3
    UNREACHABLE = 4
    TIMED_OUT = 124
    INTERRUPTED = 130
    CLOSED_PIPE = 141


_OWN_ERRORS = {
    errors.JobFailedError: ExitCode.FAILED,
    errors.JobStoppedError: ExitCode.FAILED,
    errors.DeploymentError: ExitCode.FAILED,
    errors.JobNotFoundError: ExitCode.NO_SUCH_JOB,
    errors.LostContactError: ExitCode.UNREACHABLE,
    errors.JobTimeoutError: ExitCode.TIMED_OUT,
    errors.AgentRFTError: ExitCode.MISTAKE,
}
_SIGN_IN = "Run `aws configure` or `aws sso login`, or pass --profile."


def explain(error: BaseException) -> tuple[ExitCode, str] | None:
    """Returns None for an unexpected error, which is a bug in the provider."""
    if isinstance(error, KeyboardInterrupt):
        return ExitCode.INTERRUPTED, "Interrupted."
    if isinstance(error, typer.Abort):
        return ExitCode.INTERRUPTED, "Cancelled. Nothing was changed."
    if isinstance(error, BrokenPipeError):
        return ExitCode.CLOSED_PIPE, "The output was closed before all of it was written."
    if isinstance(error, errors.InvalidInputError):
        return ExitCode.MISTAKE, " ".join(error.problems)
    if isinstance(error, errors.AgentRFTError):
        return next(code for kind, code in _OWN_ERRORS.items() if isinstance(error, kind)), str(error)
    if hasattr(error, "format_message"):  # A usage error. Its class is click's or typer's, by typer's version.
        if type(error).__name__ == "NoArgsIsHelpError":
            return ExitCode.MISTAKE, ""
        command = getattr(getattr(error, "ctx", None), "command_path", "agentrft")
        message = error.format_message()
        return ExitCode.MISTAKE, f"{message}{'' if message.endswith(('.', '?')) else '.'} See `{command} --help`."
    return _explain_aws(error) or ((ExitCode.MISTAKE, str(error)) if isinstance(error, OSError) else None)


def _explain_aws(error: BaseException) -> tuple[ExitCode, str] | None:
    from botocore import exceptions

    message = error_message(error).rstrip(".")
    if isinstance(error, exceptions.NoRegionError):
        return ExitCode.MISTAKE, "No AWS region is set. Pass --region, or set AWS_DEFAULT_REGION."
    if isinstance(error, exceptions.ProfileNotFound):
        return ExitCode.MISTAKE, f"{message}. List the profiles with `aws configure list-profiles`."
    unusable = (
        exceptions.NoCredentialsError,
        exceptions.PartialCredentialsError,
        exceptions.CredentialRetrievalError,
        exceptions.TokenRetrievalError,
        exceptions.SSOError,
    )
    if isinstance(error, unusable) or needs_new_keys(error):
        return ExitCode.MISTAKE, f"There are no usable AWS credentials: {message}. {_SIGN_IN}"
    if is_denied(error):
        return ExitCode.MISTAKE, f"Access was denied: {message}. Allow it, or pass another --profile."
    if is_transient(error):
        return ExitCode.UNREACHABLE, f"AWS did not answer: {message}. Check the region and the network, and try again."
    if isinstance(error, exceptions.ClientError):
        return ExitCode.MISTAKE, f"AWS refused {error.operation_name}: {error_code(error)}: {message}."
    if isinstance(error, exceptions.BotoCoreError) or _is_bad_setting(error):
        return ExitCode.MISTAKE, f"{message}. Check your AWS settings."
    return None


def _is_bad_setting(error: BaseException) -> bool:
    """botocore raises a plain ValueError for a setting that it cannot read while it makes a client."""
    frames = walk_tb(error.__traceback__)
    return isinstance(error, ValueError) and any(frame.f_code.co_name == "create_client" for frame, _ in frames)
