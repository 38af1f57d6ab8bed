"""Which workloads and SM counts a suite measures. An option not swept has its first value."""

from argparse import Namespace

from workloads import MODELS, Workload, granite_layers

Setting = tuple[Workload, int]  # With the SMs a rank, or 0 where calls choose their own.


def sm_counts(options: Namespace) -> list[Setting]:
    return [(_first(options, options.tokens), num_sms) for num_sms in options.sms]


def everything(options: Namespace) -> list[Setting]:
    others = [(workload, options.sms[0]) for workload in _shapes(options, options.tokens)]
    return sm_counts(options) + others


def tenfold_tokens(options: Namespace) -> list[Setting]:
    """Of the narrowest model, so that they fit on a shared GPU."""
    model = min(options.models, key=lambda name: MODELS[name].hidden)
    counts = options.tokens[0], 10 * options.tokens[0]
    return [(Workload(model, options.routings[0], count), options.sms[0]) for count in counts]


def all_decoding(options: Namespace) -> list[Setting]:
    return [(workload, 0) for workload in _shapes(options, options.decoding_tokens)]


def smallest_decoding(options: Namespace) -> list[Setting]:
    return [(_first(options, sorted(options.decoding_tokens)), 0)]


def largest_decoding(options: Namespace) -> list[Setting]:
    return [(_first(options, sorted(options.decoding_tokens, reverse=True)), 0)]


def decoding_sm_counts(options: Namespace) -> list[Setting]:
    return [(largest_decoding(options)[0][0], num_sms) for num_sms in options.sms]


def imbalances(options: Namespace) -> list[Setting]:
    """Uniform routing, and each recorded layer. With Qwen3's widths, unless that is left out."""
    model = "qwen3" if "qwen3" in options.models else options.models[0]
    routings = "uniform", *(f"layer {layer}" for layer in granite_layers())
    return [(Workload(model, routing, options.tokens[0]), options.sms[0]) for routing in routings]


def _first(options: Namespace, tokens: list[int]) -> Workload:
    return Workload(options.models[0], options.routings[0], tokens[0])


def _shapes(options: Namespace, tokens: list[int]) -> list[Workload]:
    first = _first(options, tokens)
    return [
        *(first._replace(routing=routing) for routing in options.routings),
        *(Workload(model, first.routing, count) for model in options.models for count in tokens),
    ]
