// The handshake that opens every throughput step between nodes. Each rank sends each peer a header,
// perhaps with counts or an error message as its body, and then sets `opened` there. It waits for
// all peers' flags. All ranks validate the same headers, and so reach the same status.
//
// Messages alternate between two banks, since a peer can be one handshake ahead but not two. The
// handshake is also the barrier between two uses of the staging, because a rank starts it only
// after its earlier kernels have ended.
#pragma once

#include "../sync/handshake.cuh"
#include "wait_for_all.cuh"

namespace deep_ep_fast::rdma {

class Handshake {
 public:
  __device__ Handshake(const Net& net, const Call& call)
      : net_(net), call_(call), members_(call.is_low_latency ? net.unmasked() : net.everyone()) {}

  __device__ const Header* header_of(int peer) const { return at<Header>(cell(peer, peer, 0)); }
  __device__ u64 body_of(int peer) const { return cell(peer, peer, 0) + kHandshakeHeadBytes; }
  __device__ u64* flag_of(int peer) const { return &net_.control.opened[bank(peer)][peer]; }
  __device__ u64 number_with(int peer) const { return net_.control.handshakes[peer] + 1; }

  // Called by each of `num_warps` warps. A whole warp calls `write_body(peer, address)`.
  template <class WriteBody>
  __device__ void post(Header header, u32 body_bytes, int warp, int num_warps,
                       WriteBody write_body) const {
    write_signature(header, call_);
    for (int peer = warp; peer < net_.num_ranks; peer += num_warps) {
      if (!(from_lane(members_, peer % 32) >> peer / 32 & 1)) continue;
      const u64 target = cell(peer, net_.rank, 0), send_buffer = cell(peer, peer, 1);
      const u64 message = net_.write_address(net_.rdma.window, peer, target, send_buffer);
      if (lane_id() == 0) *at<Header>(message) = header;
      write_body(peer, message + kHandshakeHeadBytes);
      net_.post(peer, target, send_buffer,
                body_bytes ? kHandshakeHeadBytes + round_up(body_bytes, 16) : sizeof(Header));
    }
    fence_system();
  }

  // Called by one warp, after a barrier that follows `post`: signals, waits and validates.
  __device__ Status exchange(u64 plan_id) {
    net_.release(true);
    net_.for_each(members_, [&](int peer) {
      net_.signal(peer, &net_.control.opened[bank(peer)][net_.rank], number_with(peer));
    });
    const u64 step = call_.is_low_latency ? 0 : net_.control.step + 1;
    WaitForAll wait_for_all(net_, call_, {kHeaders, step, 0}, 2 * net_.control.clock);
    const auto flag = [&](int peer) { return flag_of(min(peer, net_.num_ranks - 1)); };
    if (!wait_for_all.await(
            members_, flag, [&](int peer) { return number_with(peer); }, [](RankSet) {})) {
      return Status::kFailed;
    }
    bool is_invalid = false;
    net_.for_each(members_, [&](int peer) {
      is_invalid |= is_invalid_header(read_header(header_of(peer)), call_, plan_id);
    });
    return any_lane(is_invalid) ? Status::kRejected : Status::kAgreed;
  }

  // Called by that same warp. It switches banks, so `header_of` is not valid afterwards.
  __device__ void conclude(Status status, bool finishes_call) const {
    RdmaControl& control = net_.control;
    u64 rejection = 0;
    if (status == Status::kRejected) {
      report_headers_and_reasons();
      rejection = failure_word(net_, kRejected, 0);
      // A host that does not wait for this call has already returned from it, so the rejection must
      // become a lasting failure. Every peer decides the same from the same headers.
      bool is_lasting = false;
      net_.for_each(members_, [&](int peer) { is_lasting |= !__ldcg(&header_of(peer)->syncs); });
      if (any_lane(is_lasting) && lane_id() == 0) set_failure(net_, rejection);
    }
    const bool counts = status == Status::kAgreed && !call_.is_low_latency;
    const u64 step = control.step + 1;
    if (status != Status::kFailed) {
      record_progress(net_.rdma.report, call_, counts ? step : 0,
                      finishes_call ? kFinishedFlag : 0);
    }
    __syncwarp();
    net_.for_each(members_, [&](int peer) { ++control.handshakes[peer]; });
    report_failure(net_.rdma, call_);
    // Releases every lane's writes to the report, before lane 0 tells the host to read it.
    fence_system();
    __syncwarp();
    if (lane_id() != 0) return;
    if (counts) control.step = step;
    if (call_.request_id != 0) {
      net_.rdma.report->rejection = rejection;
      store_release(&net_.rdma.report->completed_id, call_.request_id);
    }
  }

 private:
  const Net& net_;
  const Call& call_;
  RankSet members_;

  __device__ int bank(int peer) const {
    const u64 number = number_with(peer);
    return number % 2 + 2 * (number >> kEpochBits & 1);
  }

  // The address of a message in the bank in use with `peer`. Half 0 receives, and half 1 sends.
  __device__ u64 cell(int peer, int index, int half) const {
    const Rdma& rdma = net_.rdma;
    const u64 cells = (half * kHandshakeBanks + bank(peer)) * net_.num_ranks + index;
    return rdma.window.own + rdma.handshakes_offset + cells * rdma.handshake_bytes;
  }

  __device__ void report_headers_and_reasons() const {
    report_headers(net_, members_, [&](int peer) { return header_of(peer); });
    net_.for_each(members_, [&](int peer) {
      if (__ldcg(at<i32>(address_of(&header_of(peer)->error_code))) != kHostError) return;
      for (int i = 0; i < kReasonBytes; ++i) {
        net_.rdma.report->reasons[peer][i] = __ldcg(at<char>(body_of(peer)) + i);
      }
    });
  }
};

__device__ inline void no_body(int, u64) {}

}  // namespace deep_ep_fast::rdma
