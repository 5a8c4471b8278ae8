"""Where the book is published on GitHub, and the addresses that follow from that."""

import os
import re
import subprocess
from contextlib import suppress
from dataclasses import dataclass

import yaml

from xaibook import paths
from xaibook.errors import InputError

COLAB_BRANCH = "colab"  # where the Pages workflow puts the copies: Colab opens notebooks only from GitHub
# A remote may hold a user's token, so only the owner and the name are kept.
_GITHUB = re.compile(r"(?:\w+://)?(?:[^/]*@)?github\.com[:/]([\w.-]+)/([\w.-]+?)(?:\.git)?/?", re.IGNORECASE)


@dataclass(frozen=True)
class Repository:
    owner: str
    name: str
    branch: str

    @property
    def url(self) -> str:
        return f"https://github.com/{self.owner}/{self.name}"

    @property
    def site(self) -> str:
        """The address that GitHub Pages gives the book, with a final slash."""
        host = f"{self.owner.lower()}.github.io"
        return f"https://{host}/" if self.name.lower() == host else f"https://{host}/{self.name}/"

    def colab(self, chapter: str) -> str:
        notebook = f"{self.owner}/{self.name}/blob/{COLAB_BRANCH}/{chapter}.ipynb"
        return f"https://colab.research.google.com/github/{notebook}"


def find_repository() -> Repository | None:
    """Take the address from book/_config.yml, or else from GitHub Actions, or else from the git remote."""
    stated = yaml.safe_load((paths.project_dir() / "book" / "_config.yml").read_bytes())["repository"]
    if stated["url"] and not _GITHUB.fullmatch(stated["url"]):
        raise InputError(
            "repository.url in book/_config.yml must be https://github.com/OWNER/NAME, or empty."
        )
    match = _GITHUB.fullmatch(stated["url"] or _checkout_address())
    return Repository(match[1], match[2], stated["branch"]) if match else None


def _checkout_address() -> str:
    # An installed copy may lie in, or be run by the workflow of, a repository that is not the book's.
    if not (paths.project_dir() / ".git").exists():
        return ""
    if name := os.environ.get("GITHUB_REPOSITORY"):
        return f"{os.environ.get('GITHUB_SERVER_URL', 'https://github.com')}/{name}"
    command = ["git", "-C", str(paths.project_dir()), "config", "--get", "remote.origin.url"]
    with suppress(FileNotFoundError):  # git is not installed
        return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()
    return ""
