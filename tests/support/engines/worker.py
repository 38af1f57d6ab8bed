"""What a rank of either engine does with its model: start up, and serve batches."""

import torch

from support import options_for

from .model import Model


class BaseWorker:
    """A step is a prefill or a decode, of the whole batch or of two halves that overlap."""

    can_capture = can_overlap_halves = True

    def __init__(self, rank, payload, sizes):
        self.rank, self.sizes, self.model = rank, sizes, Model(rank, payload, sizes)
        self._graphs, self._capture_stream = {}, torch.cuda.Stream()

    def begin(self, batch, counts, is_prefill, in_halves):
        """Returns the function that runs this step. `counts` has each rank's number of tokens."""
        raise NotImplementedError

    def after_profile_run(self):
        pass

    def before_replay(self):
        pass

    def start_up(self):
        """The profile run with the largest batch, and then the graphs, in one memory pool."""
        self.step([self.sizes.prefill] * self.rank.count, is_prefill=True)
        self.after_profile_run()
        is_gpu = self.rank.device.type == "cuda"
        self.graph_pool = torch.cuda.graph_pool_handle() if is_gpu else None
        if self.can_capture:
            for num_tokens in self.sizes.graphs:
                for in_halves in self._ways():
                    self._graphs[num_tokens, in_halves] = self._capture(num_tokens, in_halves)

    def serve(self):
        """Prefills, replays and eager decodes take turns, with a different rank idle in each."""
        ranks, sizes = range(self.rank.count), self.sizes
        for in_halves in self._ways():
            for is_prefill, most in ((True, sizes.prefill), (False, sizes.decode)):
                idle = (2 * in_halves + is_prefill) % len(ranks)
                counts = [0 if rank == idle else most - 3 * rank for rank in ranks]
                self.step(counts, is_prefill, in_halves)
                for num_tokens in sizes.graphs if self.can_capture else ():
                    self.replay(num_tokens, in_halves)
        self.step([sizes.decode] * len(ranks), is_skewed=True)
        self.step([1] + [0] * (len(ranks) - 1), is_prefill=True)
        self.buffer.check()
        assert self.buffer.backend == options_for(self.rank)["backend"]

    def step(self, counts, is_prefill=False, in_halves=False, is_skewed=False, without_rank=None):
        batch = self.model.batch(counts[self.rank.index], is_skewed)
        outputs = self.begin(batch, counts, is_prefill, in_halves)()
        self.model.assert_dense(outputs, batch, without_rank)

    def replay(self, num_tokens, in_halves=False, without_rank=None):
        inputs, run = self._graphs[num_tokens, in_halves]
        for old, new in zip(inputs, self.model.batch(num_tokens), strict=True):
            old.copy_(new)
        self.before_replay()
        self.model.assert_dense(run(), inputs, without_rank)

    def shut_down(self):
        torch.cuda.synchronize()
        self._graphs.clear()

    def _ways(self):
        return (False, True) if self.can_overlap_halves else (False,)

    def _capture(self, num_tokens, in_halves):
        """The graph's inputs, and what replays it. Without a GPU that makes the calls again."""
        inputs = self.model.batch(num_tokens)
        step = inputs, [num_tokens] * self.rank.count, False, in_halves
        if self.rank.device.type == "cpu":
            return inputs, lambda: self.begin(*step)()
        self.model.assert_dense(self.begin(*step)(), inputs)
        graph, stream = torch.cuda.CUDAGraph(), self._capture_stream
        with torch.cuda.stream(stream):
            run = self.begin(*step)
            with torch.cuda.graph(graph, self.graph_pool, stream):
                outputs = run()

        def replay():
            graph.replay()
            return outputs

        return inputs, replay
