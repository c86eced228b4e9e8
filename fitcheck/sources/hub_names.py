"""A place on the Hub, as people write it: an id, with a revision or a subfolder, or the browser's address."""

import os
import re
from typing import NamedTuple
from urllib.parse import unquote

from fitcheck.spec.errors import FitcheckError

_NAME = r"\w[\w.-]{0,95}"
_REVISION = r"refs/(?:pr|convert)/[\w.-]+|\w[\w.%+-]{0,199}"
_PATH = r"(?:/\w[\w.=+% -]{0,199}){0,10}"
_ID = re.compile(rf"(?P<repo>{_NAME}(?:/{_NAME})?)(?:@(?P<revision>{_REVISION}))?(?P<path>{_PATH})", re.ASCII)
_FILE_PAGE = re.compile(
    rf"(?P<repo>{_NAME}(?:/{_NAME})??)/(?:tree|blob|resolve|raw|commits?)/(?P<revision>{_REVISION})(?P<path>{_PATH})",
    re.ASCII,
)
_SITE = r"(?:https?://)?(?:www\.)?(?:huggingface\.co|hf\.co)"
_OTHER_PAGE = re.compile(r"/(?:discussions|settings)(?:/.*)?$")
_FILE = re.compile(r"(?:^|/)[^/]*\.(?:json|md|safetensors|bin|txt|py|model|jinja)$")


class HubPlace(NamedTuple):
    repo: str
    revision: str | None = None
    """None for the main branch."""
    subfolder: str | None = None

    def __str__(self) -> str:
        revision = f"@{self.revision}" if self.revision else ""
        return self.repo + revision + (f"/{self.subfolder}" if self.subfolder else "")


def hub_place(name: str) -> HubPlace | None:
    """None if the name is nothing of the kind."""
    sites = [_SITE, "hf:/"]
    if mirror := os.environ.get("HF_ENDPOINT"):
        sites.append(re.escape(mirror.rstrip("/")))
    address = re.match(rf"(?:{'|'.join(sites)})/([^?#]*)", name.strip(), re.I)
    text = (_OTHER_PAGE.sub("", address[1]) if address else name.strip()).rstrip("/")
    if address and text.startswith(("datasets/", "spaces/", "collections/")):
        raise FitcheckError(f"{name[:200]} is not the page of a model. Give the model's address or id.")
    found = _FILE_PAGE.fullmatch(text) or _ID.fullmatch(text)
    if found is None or (not address and text.endswith(".json")):
        return None
    revision = unquote(found["revision"] or "main")
    subfolder = _FILE.sub("", unquote(found["path"]).lstrip("/"))
    if ".." in f"{revision}/{subfolder}":
        return None
    return HubPlace(found["repo"], None if revision == "main" else revision, subfolder or None)
