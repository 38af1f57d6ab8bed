"""Runs the DeepEP classes of vLLM and SGLang, unedited, without the rest of either server."""

import functools
import importlib

import torch

import cuda_on_cpu
import deep_ep_fast as ep

from . import loader, stand_ins


def start_worker(rank, backend, *arguments, **options):
    """One rank of a server. `backend` names the engine, and then the engine's backend."""
    engine, name = backend.split()
    return _import(engine, rank.device.type).Worker(rank, name, *arguments, **options)


@functools.cache
def _import(engine, device_type):
    _prepare_process(device_type)
    with loader.importing(engine, stand_ins.BY_ENGINE[engine](device_type)):
        return importlib.import_module(f".{engine}_worker", __name__)


@functools.cache
def _prepare_process(device_type):
    ep.install_alias()
    torch.compile = lambda **_: lambda function: function  # Importing it would take seconds.
    if device_type == "cpu":
        cuda_on_cpu.install()
        torch.Event = torch.cuda.Event
        torch.accelerator.synchronize = torch.accelerator.empty_cache = torch.cuda.synchronize
        torch.cuda.get_device_properties = stand_ins.device_properties
