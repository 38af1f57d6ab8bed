"""A dispatch's counts are lost if another dispatch is made before its hook."""

import deep_ep_fast
from deep_ep_fast import Config, ElasticBuffer  # noqa: F401


class Buffer(deep_ep_fast.Buffer):
    latest = None

    def low_latency_dispatch(self, *arguments, **options):
        rows, counts, handle, event, hook = super().low_latency_dispatch(*arguments, **options)
        self.latest = handle

        def stale_hook():
            hook()
            if self.latest is not handle:
                counts.zero_()

        return rows, counts, handle, event, hook and stale_hook
