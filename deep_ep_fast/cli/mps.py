"""NVIDIA's Multi-Process Service, without which processes that share a GPU take turns on it."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_CONTROL = "nvidia-cuda-mps-control"
_PIPE_VARIABLE = "CUDA_MPS_PIPE_DIRECTORY"
_TIMEOUT_SECONDS = 30


def is_active() -> bool:
    return Path(os.environ.get(_PIPE_VARIABLE, "/tmp/nvidia-mps"), "control").exists()


@contextmanager
def private_daemon() -> Iterator[None]:
    """Processes started inside run under MPS, if it is installed. Changes no setting of the GPU."""
    if is_active() or shutil.which(_CONTROL) is None:
        yield
        return
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        before = dict(os.environ)
        ours = before | {_PIPE_VARIABLE: folder, "CUDA_MPS_LOG_DIRECTORY": folder}
        if not _control(["-d"], ours):
            yield
            return
        os.environ.update(ours)
        # Clients number the GPUs that the daemon sees, so they must not filter them again.
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        try:
            yield
        finally:
            os.environ.clear()
            os.environ.update(before)
            _control([], ours, command=b"quit\n")


def _control(options: list[str], environment: dict[str, str], command: bytes = b"") -> bool:
    with suppress(OSError, subprocess.SubprocessError):
        subprocess.run(
            [_CONTROL, *options],
            input=command,
            env=environment,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            timeout=_TIMEOUT_SECONDS,
            check=True,
        )
        return True
    return False
