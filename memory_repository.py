"""Find the repository that a folder is in, and the project label of its memories.

A repository is identified by an id in its .git, so it keeps its memory when it moves, and another
one at the same path gets none of it. Its label is the folder in which it was first seen.
"""

from __future__ import annotations

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from memory_user_tables import Repository, UserTables

__all__: list[str] = []  # for the library's own use

OFF_SWITCH = ".fading-memory-off"  # a file
_ID_FILE = "fading-memory-id"  # in .git

_ORIGIN = re.compile(r'^\s*\[remote "origin"\][^\[]*?^\s*url\s*=\s*"?([^"\r\n]+)', re.MULTILINE)
_REMOTE_URL = re.compile(  # a password may hold a slash, and a part of the path may open with an @
    r"(?:[\w+]+://(?:.*[^/]@)?([^/:]+)(?::\d+)?/|(?:.*[^/]@)?([^/:]{2,}):(?!//))([^?#]+)"
)


def _text_in(file: Path) -> str:
    """A file's text, or "" if it cannot be read."""
    with suppress(OSError):
        return os.fsdecode(file.read_bytes()).strip()
    return ""


class Checkout(NamedTuple):
    folder: Path  # a repository's main folder, or a folder outside git
    git: Path | None = None  # the .git folder that its worktrees share
    branch: str | None = None

    @property
    def id(self) -> str:
        return _text_in(self.git / _ID_FILE) if self.git else ""

    @property
    def origin(self) -> str:
        """The origin's host and path, without credentials. Empty if it has none or a local one."""
        given = _ORIGIN.search(_text_in(self.git / "config")) if self.git else None
        url = given and _REMOTE_URL.match(given[1].strip())
        if not url:
            return ""
        return f"{(url[1] or url[2]).lower()}/{url[3].strip('/').removesuffix('.git')}"


def checkout_at(folder: str) -> Checkout:
    """The checkout that contains a folder, which may be a subfolder or in a worktree."""
    start = Path(os.path.expanduser(folder)).resolve()
    for parent in (start, *start.parents):
        git = parent / ".git"
        if os.path.isfile(git):  # a worktree's or a submodule's
            git = parent / _text_in(git).removeprefix("gitdir:").strip()
        elif not os.path.isdir(git):
            continue
        branch = _text_in(git / "HEAD").partition("ref: refs/heads/")[2]
        if branch == ".invalid":  # a placeholder: git keeps the real HEAD in a reftable
            branch = ""
        if (git / "commondir").is_file():  # only a worktree has one
            git = (git / _text_in(git / "commondir")).resolve()
            parent = git.parent if git.name == ".git" else git
        return Checkout(parent, git, branch or None)
    return Checkout(start)


def is_switched_off(folder: str) -> bool:
    """Whether the off switch is in the folder, above it, or in its repository's main folder."""
    start = Path(os.path.expanduser(folder)).resolve()
    places = (checkout_at(folder).folder, start, *start.parents)
    return any(os.path.exists(place / OFF_SWITCH) for place in places)


def project_of(tables: UserTables, checkout: Checkout) -> str:
    """The label that a checkout's memories have, or would get. Nothing is written."""
    return _repository_of(tables.repositories(), checkout).project


def register(tables: UserTables, checkout: Checkout) -> str:
    """As `project_of`, but save the repository, and give it an id if it has none."""
    if checkout.git and not checkout.id:
        with suppress(OSError):
            (checkout.git / _ID_FILE).write_text(f"{os.urandom(8).hex()}\n", encoding="ascii")
    known = tables.repositories()
    repository = _repository_of(known, checkout)
    if checkout.git and repository not in known:
        tables.save_repository(repository)
    return repository.project


def _repository_of(known: list[Repository], checkout: Checkout) -> Repository:
    """Take the label of the same repository, or else of a clone, or else make an unused one."""
    folder = str(checkout.folder)
    own_id = checkout.id
    if checkout.git and not own_id:  # it is not registered yet, or .git cannot be written
        own_id = f"at {folder}"
    found = Repository(own_id, folder, checkout.origin, folder)
    if os.path.exists(checkout.folder):
        same = (other for other in known if other.id == own_id)
    else:  # an old log names a folder that is gone
        same = (other for other in known if _has_stood_at(other, checkout.folder))
    clones = (other for other in known if found.origin and _origin_now(other) == found.origin)
    match = next(same, None) or next(clones, None)
    if match:
        return found._replace(project=match.project)
    if any(other.project == folder for other in known):
        return found._replace(project=f"{folder}#{checkout.id[:8] or 'folder'}")
    return found


def _has_stood_at(repository: Repository, folder: Path) -> bool:
    return any(map(folder.is_relative_to, (repository.folder, repository.project)))


def _origin_now(repository: Repository) -> str:
    """Read the origin afresh, since a copy of a template has the template's only at first."""
    checkout = checkout_at(repository.folder)
    return checkout.origin if checkout.id == repository.id else repository.origin
