"""Moves a benchmark into a network namespace that has only loopback."""

import os
import sys

SEALED = "LEVER_IN_OWN_NAMESPACE"


def seal() -> None:
    """Runs the calling script again in a sealed namespace, because Lever does not seal an instance."""
    if SEALED not in os.environ:
        as_user = [] if os.geteuid() == 0 else ["--map-current-user", "--keep-caps"]
        script = 'ip link set lo up && exec "$@"'
        os.environ[SEALED] = "1"
        os.execvp("unshare", ["unshare", "--net", *as_user, "sh", "-c", script, "sh", sys.executable, *sys.argv])
