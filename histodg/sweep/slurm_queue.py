"""Asking Slurm which jobs it still has."""

import os
import shutil
import subprocess

from histodg.errors import UserError


def require_slurm() -> None:
    for command in ("sbatch", "srun", "squeue"):
        if shutil.which(command) is None:
            raise UserError(f"--slurm needs {command}, which is not here. Use a login node.")


def active_jobs() -> set[str]:
    """Returns the ids of this user's waiting and running jobs."""
    require_slurm()
    command = ["squeue", "--noheader", "--array", "--all", f"--user={os.getuid()}", "--format=%i"]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise UserError(f"Slurm does not answer: {done.stderr.strip()}")
    return set(done.stdout.split())
