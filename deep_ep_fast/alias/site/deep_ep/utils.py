"""Where some frameworks look for the event classes."""

from deep_ep_fast import EventHandle, EventOverlap

__all__ = ["EventHandle", "EventOverlap"]
