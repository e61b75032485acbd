"""Records the versions that a workspace is used with, in a file that pip can install from."""

import json
from contextlib import suppress
from functools import cache
from importlib import metadata
from urllib.parse import urlsplit

from packaging.requirements import Requirement
from packaging.version import Version

from histodg._util.files import write_text
from histodg.workspace.paths import Workspace

REQUIREMENTS_FILE = "requirements.txt"
HEADER = "# The versions that this study was made with. histodg writes this file.\n"


def write_requirements(workspace: Workspace) -> bool:
    """Writes the file, unless it is up to date or the user's own. Returns whether it did."""
    path, text = workspace.root / REQUIREMENTS_FILE, _installed()
    held = path.read_bytes() if path.exists() else HEADER.encode()
    if text is None or held == text.encode() or not held.startswith(HEADER.strip().encode()):
        return False
    write_text(path, text)
    return True


@cache
def _installed() -> str | None:
    try:
        own = metadata.distribution("histodg")
    except metadata.PackageNotFoundError:  # It runs from a folder.
        return None
    lines = []
    for needed in map(Requirement, own.requires or ()):
        if needed.marker is None or needed.marker.evaluate({"extra": ""}):
            with suppress(metadata.PackageNotFoundError):
                extras = f"[{','.join(sorted(needed.extras))}]" if needed.extras else ""
                # A local suffix, such as torch's +cu130, names a build that an index may lack.
                version = Version(metadata.version(needed.name)).public
                lines.append(f"{needed.name}{extras}=={version}\n")
    return HEADER + _own_line(own) + "".join(lines)


def _own_line(own: metadata.Distribution) -> str:
    """Names histodg by its git address. A bare name could fetch someone else's package."""
    origin = json.loads(own.read_text("direct_url.json") or "{}")
    address, commit = urlsplit(origin.get("url", "")), origin.get("vcs_info", {}).get("commit_id")
    if not commit or address.scheme == "file":
        return f"# Install histodg {own.version} itself from its wheel or its repository.\n"
    user, _, host = address.netloc.rpartition("@")
    # Any other user's name may be a token.
    public = address._replace(netloc=f"git@{host}" if user == "git" else host)
    return f"histodg @ git+{public.geturl()}@{commit}\n"
