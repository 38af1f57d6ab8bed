"""Fills the kernel cache, as while an image is built."""

import tempfile

from .. import settings
from ..cuda import compiler
from ..fabric.nvshmem import build


def fill_cache(architecture: int, spans_nodes: bool) -> None:
    """Start-up only warns of a cache that it cannot write. Here that is an error."""
    folder = settings.cache_dir()
    folder.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=folder).close()
    compiler.cubins_for(architecture)
    if spans_nodes:
        build.cubin_for(architecture)
