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
    refuses_repeats: int
    max_tokens: int
    most_tokens: int
    earlier_stamp: int

class MoveArgs:
    call: Call
    send_index: int
    rank_prefix: int
    stamp: int
    tokens: Sequence[int]
    rows: Sequence[int]
    field_bytes: Sequence[int]
    biases: Sequence[int]
    orders: int
    is_by_slot: int
    order_width: int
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
    MASKS_RANKS = ...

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
    phase: Phase
    order: int
    tag: int
    epoch: int
    waited_ns: int
    awaited: list[int]

class Ledger:
    calls: list[int]
    bytes_sent: list[int]
    waited_ns: list[int]

class Report:
    """A `FabricReport` has the same members, as a `FabricLedger` has those of a `Ledger`."""

    failure: int
    rejection: int
    heartbeat: int
    timeout_ns: int
    operation: int
    failed_tag: int
    def members(self) -> list[int]: ...
    def blame(self) -> tuple[int, list[int]]:
        """The rank that declared the failure, and those that it awaited."""
    def earliest_wait(self) -> Wait | None: ...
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

class _Queue:
    report: Report
    generation: int
    def load(self, cubin: bytes, names: Sequence[str], /) -> tuple[list[Kernel], int]: ...
    def never_unload(self) -> None: ...
    def launch(
        self,
        kernel: Kernel,
        args: LayoutArgs | AnnounceArgs | PlanArgs | MoveArgs | FabricLayoutArgs | FabricMoveArgs,
        blocks: int,
        threads: int,
        shared_bytes: int,
        work_stream: int,
        /,
    ) -> None: ...
    def launch_local(
        self, kernel: Kernel, args: SlotArgs, blocks: int, shared_bytes: int, stream: int, /
    ) -> None: ...
    def join(self, stream: int, /) -> None: ...
    def include_replays_on(self, stream: int, /) -> None: ...
    def await_answer(self, question: int, seconds: float, /) -> bool: ...
    def await_idle(self, seconds: float, /) -> bool: ...
    def take_silenced(self, peer: int, /) -> int: ...
    def ledger(self) -> Ledger: ...
    def has_failed(self) -> bool: ...
    def has_ended(self) -> bool: ...
    def set_abort(self) -> None: ...
    def release(self) -> None: ...

class Endpoint(_Queue):
    def __init__(
        self, device: int, rank: int, num_ranks: int, stream: int, arena: Arena, /
    ) -> None: ...
    def allocate_region(self, staging_bytes_per_peer: int, /) -> bytes: ...
    def connect(self, peer: int, region: bytes, /) -> None: ...
    def reset(self, epoch: int, inbox_epoch: int, /) -> None: ...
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
    def locate_rows(self, args: MoveArgs, /) -> None: ...
    def is_reachable(self, address: int, num_bytes: int, /) -> bool: ...

class _Shape:
    slot_bytes: int
    row_bytes: int
    row_stride: int
    scale_words: int
    max_tokens: int
    hidden: int
    topk: int
    experts_per_rank: int
    def __init__(self, plan: Sequence[int], element: int, cast: int, /) -> None: ...

class ExchangeShape(_Shape):
    inboxes: Sequence[int]
    routes_offset: int
    rows_offset: int
    counts_pitch: int
    routes_pitch: int
    rows_pitch: int
    tile_words: int

class _LowLatencyLaunch:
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

class Exchange(_LowLatencyLaunch):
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
    def launch_slots(self, args: SlotArgs, tag: int, stream: int, /) -> None: ...

# ---- ElasticBuffer: csrc/slots.h.

SLOT_THREADS: int
SCRATCH_HEAD_WORDS: int

class SlotArgs:
    given: Sequence[int]
    results: Sequence[int]
    biases: Sequence[int]
    notes: int
    scratch: int
    note_words: int
    num_tokens: int
    max_tokens: int
    topk: int
    index_bytes: int
    experts_per_rank: int
    alignment: int
    num_compact: int
    num_rows: int
    row_bytes: int
    num_scales: int
    scale_bytes: int
    scales_pitch: int
    num_rank_sums: int
    tile_words: int
    buffer_bytes: int
    is_expanded: int
    heeds_nodes: int
    zeroes_gaps: int
    returns_each_slot: int
    def set_routes(self, addresses: Sequence[int], /) -> None: ...
    def set_summary(self, addresses: Sequence[int], /) -> None: ...
    def set_tally(self, address: int, stride: int, element_bytes: int, /) -> None: ...
    def set_element(self, element: int, /) -> None: ...

# ---- Groups that span nodes: csrc/fabric.h.

FABRIC_THREADS: int
FABRIC_CONTROL_BYTES: int
GREETING_BANKS: int
GREETING_HEAD_BYTES: int
REASON_BYTES: int
MANIFEST_BYTES: int
REQUEST_BYTES: int
MAX_EXPERTS: int
MAX_CHUNK_TOKENS: int
MAX_CHUNK_SLOTS: int
MAX_LINK_SLOTS: int
MAX_GENERATIONS: int

class Window:
    own: int
    mates: Sequence[int]

class Atlas:
    pe: Sequence[int]
    node: Sequence[int]
    local: Sequence[int]
    mate: Sequence[int]
    remote: Sequence[int]
    gateway: Sequence[int]
    berth: Sequence[int]
    own_gateway: Sequence[int]
    own_berth: Sequence[int]
    first_member: Sequence[int]
    members: Sequence[int]
    guests: Sequence[int]

class Fabric:
    window: Window
    transport: int
    greetings_offset: int
    greeting_bytes: int
    staging_offset: int
    rank: int
    num_ranks: int
    num_nodes: int
    num_mates: int
    num_berths: int

class FabricLayoutArgs:
    layout: LayoutArgs
    tokens_per_node: int
    index_bytes: int

class FabricMoveArgs:
    def __init__(
        self, move: MoveArgs, chunks: Sequence[int | Sequence[int]], is_gather: bool, /
    ) -> None: ...

class DecodeShape(_Shape):
    window: Window
    part_bytes: int
    scratch_offset: int
    max_rows: int

class FabricEndpoint(_Queue):
    def __init__(self, device: int, stream: int, /) -> None: ...
    def attach(self, fabric: Fabric, atlas: Atlas, /) -> None: ...
    def reset(self, generation: int, stamp_salt: int, /) -> None: ...
    def launch_mask(
        self,
        kernel: Kernel,
        status: int,
        rank: int,
        is_masked: bool,
        restarts: bool,
        stream: int,
        /,
    ) -> None: ...

class Decode(_LowLatencyLaunch):
    def __init__(
        self,
        endpoint: FabricEndpoint,
        launches: Sequence[tuple[Kernel, int, int]],
        call: Call,
        shape: DecodeShape,
        /,
    ) -> None: ...

def driver_version() -> int: ...
def device_uuid(device: int, /) -> str: ...
def link_to(device: int, peer_uuid: str, /) -> tuple[bool, bool] | None: ...
def serve_this_thread(arena: Arena | None, on_miss: OnMiss, /) -> None: ...
def await_background_releases(seconds: float, /) -> None: ...
def remove_on_clean_exit(path: bytes, /) -> None: ...
