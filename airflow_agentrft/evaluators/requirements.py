"""Installs a reward's requirements for Lambda's platform, whatever the worker's is."""

import hashlib
import json
import logging
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from airflow_agentrft.errors import AgentRFTError, InvalidInputError
from airflow_agentrft.rendered import digest

log = logging.getLogger(__name__)

# Lambda runs Python 3.11 on Amazon Linux 2, with glibc 2.26, and later versions on Amazon Linux 2023, with 2.34.
_GLIBC_MINOR = 34 if sys.version_info >= (3, 12) else 26
#: Newer than any wheel asks for.
_ANY_GLIBC_MINOR = 50


@dataclass(frozen=True)
class Requirements:
    lines: tuple[str, ...]
    #: Paths in the lines start from here.
    folder: Path

    @classmethod
    def of(cls, given: str | Path | Sequence[str], folder: Path) -> "Requirements | None":
        """From the path of a requirements file, or from its lines. None if there is nothing to install."""
        if isinstance(given, str | Path):
            try:
                file = folder / given
                given, folder = _text_of(file).splitlines(), file.parent
            except (OSError, UnicodeError) as error:
                raise InvalidInputError(
                    f'requirements must be a requirements file, or a list such as ["sympy==1.14.0"]: {error}'
                ) from error
        lines = tuple(line for line in (str(line).strip() for line in given) if line and not line.startswith("#"))
        return cls(lines, folder) if lines else None

    @property
    def digest(self) -> str:
        """Also covers the wheels and requirements files that the lines name, and those that they name in turn."""
        files = _files_named(" ".join(self.lines), self.folder)
        for file in files:  # It grows meanwhile.
            if file.suffix != ".whl":
                # pip looks for a requirements file beside this one, and for a wheel in its working directory.
                named = _files_named(_text_of(file, errors="replace"), file.parent, self.folder)
                files += [path for path in named if path not in files]
        return digest([self.lines, [hashlib.sha256(path.read_bytes()).hexdigest() for path in files]])

    def install(self) -> dict[str, bytes]:
        """The installed files, by their paths in the zip."""
        with tempfile.TemporaryDirectory(prefix="agentrft-reward-") as scratch:
            listed, target = Path(scratch, "requirements.txt"), Path(scratch, "installed")
            lines = (" ".join(map(self._with_full_path, line.split())) for line in self.lines)
            listed.write_text("\n".join(lines), encoding="utf-8")
            command = [sys.executable, "-m", "pip", "install", "--requirement", str(listed), "--target", str(target)]
            command += ["--only-binary=:all:", "--no-compile", "--no-user", "--no-input", "--disable-pip-version-check"]
            if (pip := self._pip(command, _GLIBC_MINOR)).returncode:
                if not self._pip([*command, "--dry-run"], _ANY_GLIBC_MINOR).returncode:
                    raise InvalidInputError(_too_new(pip.stderr))
                raise AgentRFTError(
                    "pip could not install the reward's requirements. Each needs a wheel for Linux on x86-64, and the"
                    f" worker needs pip and a package index.\n{pip.stderr[-2000:]}"
                )
            log.info("Installed %s", ", ".join(sorted(path.stem for path in target.glob("*.dist-info"))))
            return {
                path.relative_to(target).as_posix(): path.read_bytes() for path in target.rglob("*") if path.is_file()
            }

    def _pip(self, command: list[str], glibc_minor: int) -> subprocess.CompletedProcess[str]:
        platforms = [*(f"manylinux_2_{minor}" for minor in range(glibc_minor, 4, -1)), "manylinux2014"]
        command = [*command, *(f"--platform={platform}_x86_64" for platform in platforms)]
        return subprocess.run(command, cwd=self.folder, capture_output=True, text=True, check=False)

    def _with_full_path(self, word: str) -> str:
        """pip looks for a nested requirements file beside the file that names it, which is a temporary one here."""
        return path.as_uri() if (path := _local_file(self.folder, word)) else word


def _too_new(said: str) -> str:
    """pip lists the versions that have a wheel for the platform, oldest first."""
    cause = f"Lambda runs Python {sys.version_info.major}.{sys.version_info.minor} with glibc 2.{_GLIBC_MINOR}"
    found = re.search(r"satisfies the requirement (([\w.-]+)\S*).*\(from versions: (.*)\)", said)
    if found is None:
        return f"{cause}, and a requirement has wheels only for a newer one. Pin an older version.\n{said[-2000:]}"
    releases = [version for version in found[3].split(", ") if re.fullmatch(r"[\d.]+(post\d+)?", version)]
    fix = f"The newest that would do is {found[2]}=={releases[-1]}." if releases else "No version of it would do."
    return f"{cause}, and {found[1]} has wheels only for a newer one. {fix}"


def _text_of(file: Path, errors: str = "strict") -> str:
    content = file.read_bytes()
    return content.decode(json.detect_encoding(content), errors)


def _files_named(text: str, *folders: Path) -> list[Path]:
    return [path.resolve() for word in text.split() for folder in folders if (path := _local_file(folder, word))]


def _local_file(folder: Path, word: str) -> Path | None:
    path = folder / word
    return path if word.endswith((".whl", ".txt", ".in")) and "://" not in word and path.is_file() else None
