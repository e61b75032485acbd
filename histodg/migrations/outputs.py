"""Release 0.1.0 did not mark the files that it wrote, so they would pass for the user's own."""

from histodg._util.outputs import has_marker, write_output
from histodg.workspace import Workspace

_DEFAULT_OUTPUTS = ("inspect/*.png", "diagnosis/*/diagnosis.json", "diagnosis/*/embedding.png")


def mark_outputs(workspace: Workspace) -> None:
    """Mark what `inspect` and `diagnose` wrote into the local folder, so they can replace it."""
    for pattern in _DEFAULT_OUTPUTS:
        for path in workspace.local.glob(pattern):
            if not has_marker(path):
                write_output(path, path.read_bytes(), force=True)
