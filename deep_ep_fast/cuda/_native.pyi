"""Types of the host module. csrc/protocol.h and csrc/host/*.h say what each name means."""

from collections.abc import Sequence
from enum import Enum

from deep_ep_reference import EPError

MAX_PEERS: int
MAX_RING_SLOTS: int
MAX_WORKER_WARPS: int
COUNTING_THREADS: int
SITE_BITS: int
GENERATION_BIT: int
INBOX_SLOTS: int
HOOK_CELLS: int

class CudaError(EPError): ...

class Call:
    def __init__(
        self,
        signature: Sequence[int],
        timeout_ns: int,
        question: int,
        tag: int,
        syncs: bool,
        is_low_latency: bool,
        masks: bool,
        operation: int,
        /,
    ) -> None: ...

class LayoutArgs:
    topk_idx: int
    tokens_per_rank: int
    slots_per_expert: int
    is_token_in_rank: int
    num_tokens: int
    topk: int
    num_experts: int

class AnnounceArgs:
    call: Call
    stamp: int
    ends_call: int
    def tell(self, note: bytes, /) -> None: ...
    def leave(self) -> None: ...
    def refuse(self, error_class: int, reason: bytes, /) -> None: ...

class PlanArgs:
    call: Call
    is_token_in_rank: int
    slots_per_expert: int
    topk_idx: int
    send_index: int
    rank_prefix: int
    stamp: int
    num_tokens: int
    topk: int
    index_bytes: int
    num_experts: int
    fixed_rows: int

class MoveArgs:
    call: Call
    send_index: int
    rank_prefix: int
    stamp: int
    tokens: Sequence[int]
    rows: Sequence[int]
    field_bytes: Sequence[int]
    biases: Sequence[int]
    in_arena: int
    num_tokens: int
    num_rows: int
    topk: int
    experts_per_rank: int
    ring_slots: int
    slot_rows: int
    buffer_bytes: int
    stream_warps: int
    part_bytes: int

class Objection(Enum):
    NONE = ...
    REFUSED = ...
    BAD_EXPERT_ID = ...
    BAD_PLAN = ...

class FailureKind(Enum):
    TIMED_OUT = ...
    INTERRUPTED = ...
    REJECTED = ...
    OVERRUN = ...
    UNMAPPED = ...

class OnMiss(Enum):
    REFUSE = ...
    CLAIM_OR_REFUSE = ...
    CLAIM_OR_SPILL = ...

class Header:
    signature: list[int]
    details: list[int]
    stamp: int
    objection: Objection
    syncs: int
    fixed_rows: int

class Phase(Enum):
    CREDITS = ...
    ARRIVALS = ...
    HEADERS = ...
    RINGS = ...
    CLOSING = ...

class Wait:
    tag: int
    epoch: int
    waited_ns: int
    awaited: int

class Ledger:
    calls: list[int]
    bytes_sent: list[int]
    waited_ns: list[int]

class Report:
    failure: int
    rejection: int
    heartbeat: int
    timeout_ns: int
    operation: int
    failed_tag: int
    members: int
    def wait(self, phase: Phase, /) -> Wait: ...
    def marks(self) -> list[tuple[int, int, bool, bool]]:
        """Each one's tag and epoch, and whether it is of low-latency mode, and finished."""
    def arriving_rows(self, rank: int, /) -> int: ...
    def expert_counts(self, count: int, /) -> list[int]: ...
    def header(self, rank: int, /) -> Header: ...
    def reason(self, rank: int, /) -> bytes: ...

class Arena:
    bytes: int
    room: int
    def __init__(self, device: int, max_bytes: int, /) -> None: ...

class Kernel:
    max_shared_bytes: int

class Endpoint:
    report: Report
    def __init__(
        self, device: int, rank: int, num_ranks: int, stream: int, arena: Arena, /
    ) -> None: ...
    def load(self, cubin: bytes, names: Sequence[str], /) -> list[Kernel]: ...
    def allocate_region(self, staging_bytes_per_peer: int, /) -> bytes: ...
    def connect(self, peer: int, region: bytes, /) -> None: ...
    def reset(self, epoch: int, inbox_epoch: int, /) -> None: ...
    def launch(
        self,
        kernel: Kernel,
        args: LayoutArgs | AnnounceArgs | PlanArgs | MoveArgs,
        blocks: int,
        threads: int,
        shared_bytes: int,
        work_stream: int,
        /,
    ) -> None: ...
    def launch_mask(
        self,
        kernel: Kernel,
        status: int,
        to_mask: int,
        to_unmask: int,
        restart_epochs: tuple[int, int] | None,
        stream: int,
        /,
    ) -> None: ...
    def add_inbox(self, num_bytes: int, /) -> tuple[int, bytes] | None: ...
    def drop_last_inbox(self) -> None: ...
    def map(self, memory: bytes, /) -> int: ...
    def include_replays_on(self, stream: int, /) -> None: ...
    def locate_rows(self, args: MoveArgs, /) -> None: ...
    def is_reachable(self, address: int, num_bytes: int, /) -> bool: ...
    def await_answer(self, question: int, seconds: float, /) -> bool: ...
    def await_idle(self, seconds: float, /) -> bool: ...
    def take_silenced(self, peer: int, /) -> int: ...
    def ledger(self) -> Ledger: ...
    def has_failed(self) -> bool: ...
    def set_abort(self) -> None: ...
    def release(self) -> None: ...

class ExchangeShape:
    slot_bytes: int
    routes_offset: int
    rows_offset: int
    counts_pitch: int
    routes_pitch: int
    rows_pitch: int
    row_bytes: int
    row_stride: int
    scale_words: int
    max_tokens: int
    hidden: int
    topk: int
    experts_per_rank: int
    tile_words: int
    def __init__(
        self, inboxes: Sequence[int], plan: Sequence[int], element: int, cast: int, /
    ) -> None: ...

class Exchange:
    def __init__(
        self,
        endpoint: Endpoint,
        kernel: Kernel,
        call: Call,
        shape: ExchangeShape,
        blocks: int,
        shared_bytes: int,
        starts_early: bool,
        /,
    ) -> None: ...
    def launch(
        self,
        stream: int,
        sends: bool,
        receives: bool,
        hook_cell: int,
        tag: int,
        tensors: Sequence[int],
        tallies: Sequence[int] | None,
        /,
    ) -> bool: ...

def driver_version() -> int: ...
def device_uuid(device: int, /) -> str: ...
def link_to(device: int, peer_uuid: str, /) -> tuple[bool, bool] | None: ...
def serve_this_thread(arena: Arena | None, on_miss: OnMiss, /) -> None: ...
def await_background_releases(seconds: float, /) -> None: ...
def remove_on_clean_exit(path: bytes, /) -> None: ...
