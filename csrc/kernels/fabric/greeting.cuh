// The handshake that opens every throughput step: each rank sends each other a header, and perhaps
// counts or a reason. All draw the same verdict. It is also the barrier between two uses of the
// staging, since a rank greets only once its earlier kernels have ended.
#pragma once

#include "../handshake.cuh"
#include "muster.cuh"

namespace deep_ep_fast::fabric {

class Greeting {
 public:
  __device__ Greeting(const Net& net, const Call& call)
      : net_(net), call_(call), members_(call.is_low_latency ? net.unmasked() : net.everyone()) {}

  __device__ const Header* header_of(int peer) const { return at<Header>(cell(peer, peer, 0)); }
  __device__ u64 body_of(int peer) const { return cell(peer, peer, 0) + kGreetingHeadBytes; }
  __device__ u64* flag_of(int peer) const { return &net_.control.greeted[bank(peer)][peer]; }
  __device__ u64 number_with(int peer) const { return net_.control.greetings[peer] + 1; }

  // By each of `num_warps` warps. `write_body(peer, address)` is called by a whole one.
  template <class WriteBody>
  __device__ void post(Header header, u32 body_bytes, int warp, int num_warps,
                       WriteBody write_body) const {
    sign(header, call_);
    for (int peer = warp; peer < net_.num_ranks; peer += num_warps) {
      if (!(from_lane(members_, peer % 32) >> peer / 32 & 1)) continue;
      const u64 target = cell(peer, net_.rank, 0), outbox = cell(peer, peer, 1);
      const u64 draft = net_.draft(net_.fabric.window, peer, target, outbox);
      if (lane_id() == 0) *at<Header>(draft) = header;
      write_body(peer, draft + kGreetingHeadBytes);
      net_.post(peer, target, outbox,
                body_bytes ? kGreetingHeadBytes + round_up(body_bytes, 16) : sizeof(Header));
    }
    fence_system();
  }

  // By one warp, once all have posted.
  __device__ Verdict exchange(u64 stamp) {
    net_.release(true);
    net_.for_each(members_, [&](int peer) {
      net_.raise(peer, &net_.control.greeted[bank(peer)][net_.rank], number_with(peer));
    });
    const u64 step = call_.is_low_latency ? 0 : net_.control.step + 1;
    Muster muster(net_, call_, {kHeaders, step, 0}, 2 * net_.control.clock);
    const auto flag = [&](int peer) { return flag_of(min(peer, net_.num_ranks - 1)); };
    if (!muster.await(
            members_, flag, [&](int peer) { return number_with(peer); }, [](RankSet) {})) {
      return Verdict::kFailed;
    }
    bool objects = false;
    net_.for_each(members_, [&](int peer) {
      objects |= objects_to(read_header(header_of(peer)), call_, stamp);
    });
    return any_lane(objects) ? Verdict::kRejected : Verdict::kAgreed;
  }

  // By that warp. Afterwards the headers can no longer be found.
  __device__ void conclude(Verdict verdict, bool finishes_call) const {
    FabricControl& control = net_.control;
    u64 rejection = 0;
    if (verdict == Verdict::kRejected) {
      report_headers_and_reasons();
      rejection = failure_word(net_, kRejected, 0);
      // A rank whose host has gone on cannot take the call back. Peers reach this verdict too.
      bool is_lasting = false;
      net_.for_each(members_, [&](int peer) { is_lasting |= !__ldcg(&header_of(peer)->syncs); });
      if (any_lane(is_lasting) && lane_id() == 0) adopt(net_, rejection);
    }
    const bool counts = verdict == Verdict::kAgreed && !call_.is_low_latency;
    const u64 step = control.step + 1;
    if (verdict != Verdict::kFailed) {
      leave_mark(net_.fabric.report, call_, counts ? step : 0, finishes_call ? kFinishedMark : 0);
    }
    __syncwarp();
    net_.for_each(members_, [&](int peer) { ++control.greetings[peer]; });
    report_failure(net_.fabric, call_);
    fence_system();  // Every lane has written to the report.
    __syncwarp();
    if (lane_id() != 0) return;
    if (counts) control.step = step;
    if (call_.question != 0) {
      net_.fabric.report->rejection = rejection;
      store_release(&net_.fabric.report->answer, call_.question);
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

  // In the bank that is in use with `peer`. Half 0 is for what arrives, and half 1 for drafts.
  __device__ u64 cell(int peer, int index, int half) const {
    const Fabric& fabric = net_.fabric;
    const u64 cells = (half * kGreetingBanks + bank(peer)) * net_.num_ranks + index;
    return fabric.window.own + fabric.greetings_offset + cells * fabric.greeting_bytes;
  }

  __device__ void report_headers_and_reasons() const {
    report_headers(net_, members_, [&](int peer) { return header_of(peer); });
    net_.for_each(members_, [&](int peer) {
      if (__ldcg(at<i32>(address_of(&header_of(peer)->objection))) != kRefused) return;
      for (int i = 0; i < kReasonBytes; ++i) {
        net_.fabric.report->reasons[peer][i] = __ldcg(at<char>(body_of(peer)) + i);
      }
    });
  }
};

__device__ inline void no_body(int, u64) {}

}  // namespace deep_ep_fast::fabric
