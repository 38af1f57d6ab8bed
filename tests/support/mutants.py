"""The library with faults that `plant` switches while the ranks live. Each wraps one method."""

import functools
import inspect

import torch

import deep_ep_fast
from deep_ep_fast import Config  # noqa: F401

_planted, _kept = {}, {}


def plant(_rank, method=None, fault=None, *details):
    """From now on `method` is `fault(call, arguments, *details)`, and all others are sound."""
    _planted.clear()
    _planted[method] = fault, details


def _mutable(name):
    sound = getattr(deep_ep_fast, name)

    def wrap(method):
        function = getattr(sound, method)

        @functools.wraps(function)
        def wrapper(*positional, **keywords):
            if f"{name}.{method}" not in _planted:
                return function(*positional, **keywords)
            fault, details = _planted[f"{name}.{method}"]
            bound = inspect.signature(function).bind(*positional, **keywords)
            return fault(lambda: function(*bound.args, **bound.kwargs), bound.arguments, *details)

        return wrapper

    methods = [one for one in dir(sound) if "dispatch" in one or "combine" in one]
    methods = [one for one in methods if not one.startswith(("_", "get_"))]
    methods = [one for one in methods if inspect.isfunction(getattr(sound, one))]
    return type(name, (sound,), {method: wrap(method) for method in [*methods, "__init__"]})


Buffer, ElasticBuffer, EPBuffer, HybridEPBuffer = map(
    _mutable, ("Buffer", "ElasticBuffer", "EPBuffer", "HybridEPBuffer")
)


def ignores(call, arguments, name, value):
    arguments[name] = value
    return call()


def changes(call, arguments, name, change):
    if arguments.get(name) is not None:
        arguments[name] = change(arguments[name])
    return call()


def edits(call, _arguments, edit):
    results = call()
    edit(*results)
    return results


def first_bias(bias):
    return bias[0] if isinstance(bias, tuple) else bias


def early_bias(bias):
    return tuple(one.clone() for one in bias) if isinstance(bias, tuple) else bias.clone()


def flushed(x):
    return x.masked_fill(x.abs() < torch.finfo(x.dtype).tiny, 0)


def through_bf16(x):
    return x.bfloat16().to(x.dtype)


def without_repeats(ids):
    return ids.masked_fill((ids[:, :, None] == ids[:, None, :]).tril(-1).any(2), -1)


def scales_read_as_dense(x):
    if not isinstance(x, tuple) or x[1].stride(0) != 1:
        return x
    return x[0], x[1].T.reshape(x[1].shape)


def _bytes_of_rows(received):
    return (received[0] if isinstance(received, tuple) else received).view(torch.uint8)


def zero_late_rows(received, *_):
    _bytes_of_rows(received)[..., 1024:, :] = 0


def zero_late_columns(received, *_):
    rows = received[0] if isinstance(received, tuple) else received
    _bytes_of_rows(rows)[..., 4096 * rows.element_size() :] = 0


def unmask_weights(_rows, ids, weights, *_):
    if weights is not None:
        weights[ids < 0] = 1


def zero_ids_of_padding(_rows, ids, *_):
    if ids is not None:
        ids[(ids < 0).all(1)] = 0


def dirty_weights_of_padding(_rows, ids, weights, *_):
    if ids is not None and weights is not None:
        weights[(ids < 0).all(1)] = torch.nan


def fill_gaps(received, _ids, _weights, handle, *_):
    _bytes_of_rows(received)[int(handle.psum_num_recv_tokens_per_expert[-1]) :] = 1


def hide_overflow(_rows, _ids, _weights, handle, *_):
    handle.overflowed.zero_()


def shift_source_tokens(_received, _counts, handle, *_):
    handle[0].add_(1)


def row_major_scales(call, _arguments):
    received, *rest = call()
    if isinstance(received, tuple):
        received = received[0], received[1].contiguous()
    return received, *rest


def keeps_is_token_in_rank(call, arguments):
    """As DeepEP's handle does: a later dispatch reads the caller's tensor again."""
    if (handle := arguments.get("handle")) is None:
        results, in_rank = call(), arguments["is_token_in_rank"]
        _kept[id(results[4])] = in_rank, in_rank.clone()
        return results
    received, *rest = call()
    if not torch.equal(*_kept[id(handle)]):
        _bytes_of_rows(received).zero_()
    return received, *rest


def is_as_strict_as_deepep(call, arguments):
    expands, handle = arguments.get("do_expand", False), arguments.get("handle")
    assert expands or not arguments.get("do_zero_padding")
    assert handle is None or handle.do_expand == expands
    return call()
