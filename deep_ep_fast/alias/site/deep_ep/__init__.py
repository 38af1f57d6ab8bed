"""deep_ep_fast under DeepEP's name."""

from deep_ep_fast import *  # noqa: F403

from . import utils as utils
