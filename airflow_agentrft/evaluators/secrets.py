"""Recognises passwords and keys, so that they stay out of a reward's zip. It goes by value, by name and by form."""

import os
import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import PurePath
from typing import Any
from urllib.parse import unquote

from airflow_agentrft.errors import InvalidInputError

# "eos_token" and "pad_token" are no secrets, so a token counts only if its name says nothing of a tokenizer.
_NAME = re.compile(
    r"(pass(word|wd|phrase)|(^|[_.-])(pw|pwd|pass)|secret|credentials?|(api|access|private|secret|fernet)[_.-]?key"
    r"|(?<!eos_)(?<!bos_)(?<!pad_)(?<!unk_)(?<!sep_)(?<!end_)(?<!stop_)(?<!start_)(?<!answer_)token)$",
    re.IGNORECASE,
)
#: A URL with a password, a private key, a Slack webhook, and the keys of AWS, Slack, GitHub, Hugging Face and OpenAI.
_IN_VALUE = re.compile(
    r"://[^/\s:@]*:[^/\s@{$]+@|-----BEGIN [A-Z ]*PRIVATE KEY|hooks\.slack\.com/services/\w"
    r"|\b(A[KS]IA[A-Z0-9]{16}\b|xox[abp]-[\w-]{20}|(gh[pos]|hf)_[A-Za-z0-9]{30}|sk-[\w-]{32})"
)
_SETTING = re.compile(r"""(?<![\w.-])([\w.-]++)["']?[ \t]*[:=][ \t]*["']?([^\s"',}]+)""")
_FILE = re.compile(
    r".*\.(env|pem|key|p12|pfx|jks|tfstate|tfvars)|env(\..*)?|.*\.env\..*|id_(rsa|ecdsa|ed25519)|airflow\.(cfg|db)"
    r"|(credentials|secrets?)(\.(?!py$).*)?",
    re.IGNORECASE,
)
#: Files that hold settings. Data, such as .jsonl and .csv, may well speak of passwords.
SETTINGS_SUFFIXES = (".json", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".conf", ".properties", ".sh")
#: In a connection or a database's address, written as a URL or as JSON.
_PASSWORD_IN_SETTING = re.compile(r'://[^/\s:@]*:([^/\s@]+)@|"password"\s*:\s*"([^"]+)"')
#: A shorter secret, such as "test" or "airflow", would be found in ordinary text.
_SHORTEST_KNOWN = 12


def is_secret_file(path: PurePath) -> bool:
    return bool(_FILE.fullmatch(path.name))


def among(entries: Iterable[tuple[Any, Any]]) -> list[str]:
    """The names of the entries that hold a secret."""
    return [
        name
        for name, value in entries
        if isinstance(name, str)
        and isinstance(value, str)
        and value
        and (_NAME.search(name) or _IN_VALUE.search(value))
    ]


def in_settings(text: str) -> list[str]:
    return among(entry for entry in _SETTING.findall(text) if not re.fullmatch(r"[$<{\[].*|[\d.]{1,4}|null", entry[1]))


def refuse_known(files: Mapping[str, bytes], masked: Iterable[str]) -> None:
    """Look for the secrets that this process holds, under whatever name they were packed.

    :param masked: The values that Airflow hides in logs.
    """
    known = dict.fromkeys(masked, "a secret that Airflow masks, such as a connection's password")
    for name in set(among(os.environ.items())) - {"PWD", "OLDPWD"}:
        known[os.environ[name]] = f"the value of the environment variable {name}"
    for name, value in os.environ.items():
        passwords = _PASSWORD_IN_SETTING.findall(value)
        known |= {unquote(each): f"the password in the environment variable {name}" for each in map("".join, passwords)}
    for secret, what in known.items():
        if len(secret) < _SHORTEST_KNOWN:
            continue
        sought = secret.encode(errors="replace")
        if holder := next((name for name, content in files.items() if sought in content), None):
            raise InvalidInputError(
                f"{holder} holds {what}, which would be stored in the Lambda's code. Move it out of what is packed. If"
                " the reward needs it, fetch it inside the function, from Secrets Manager for example."
            )


def refuse_unread(names: Iterable[str], read: Collection[str], holder: str) -> None:
    if unread := sorted(set(names).difference(read)):
        raise InvalidInputError(
            f"{holder} holds {', '.join(unread)}, which looks like a secret, and which the reward never reads. It would"
            " be stored in the Lambda's code. Move it to a variable or a file that the reward does not use."
        )
