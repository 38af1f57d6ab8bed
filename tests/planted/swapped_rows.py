"""Combine returns three tokens or more in reverse order."""

import deep_ep_fast
from deep_ep_fast import Config, ElasticBuffer  # noqa: F401


class Buffer(deep_ep_fast.Buffer):
    def combine(self, *arguments, **options):
        rows, weights, event = super().combine(*arguments, **options)
        event.current_stream_wait()
        return rows.flip(0) if len(rows) >= 3 else rows, weights, event
