"""Turns one rank's slices of named tensors into a backend's operations, and reports the progress."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Executor
from functools import partial
from typing import Generic, Protocol, TypeVar

import numpy as np

from ninelives.kernels.interface import Floats, Kernels, T
from ninelives.kernels.projections import Expert, ExpertBiases, Experts, Linear, Routing
from ninelives.models.lora import LoraLayers
from ninelives.specs.lora import HEAD
from ninelives.specs.model import Activation, Dtype, ModelSpec
from ninelives.specs.sharding import Cut, Share
from ninelives.weights.checkpoint import Checkpoint
from ninelives.weights.fingerprint import fingerprint
from ninelives.weights.formats import has_weight, load_time_format, take_stack, take_weight
from ninelives.weights.kv_scales import kv_scale, take_kv_scales
from ninelives.weights.quantised import Weight
from ninelives.weights.slices import Outputs, deinterleave, read_ahead, runs_of, slice_of, slice_of_plain
from ninelives.weights.stored import Stored

_Loaded = TypeVar("_Loaded")
_WholeExperts = tuple[list[Expert], list[Stored]]  # with the biases of gate, up and down, if there are any


class Block(Protocol[T]):
    def __call__(self, x: T, add: T | None = None) -> T:
        """Return a function of x, plus `add`."""


class Peers(Protocol[T]):
    """The other ranks. All must make the same calls in the same order, and get the same bits back."""

    def sum(self, part: T, add: T | None) -> T:
        """Return the sum of every rank's part, plus `add`. The part may be overwritten."""

    def side_by_side(self, part: T, widths: Sequence[int]) -> T: ...

    def lookup(self, table: Linear[T], held: Cut, tokens: T) -> T:
        """Fetch each token's row from the rank that holds it."""


class Journal(Protocol):
    def once(self, build: Callable[[], _Loaded]) -> _Loaded:
        """Return what `build` does, or what it did for an earlier worker. Only `build` may read files."""


class Loader(Generic[T]):
    """Each module's format follows from the tensors that it has, never from a list or another module.

    A size given as a `Cut` loads only that run. A projection whose inputs are cut gives a part of its result,
    which `summed` completes.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        spec: ModelSpec,
        kernels: Kernels[T],
        on_progress: Callable[[int, int], None],
        *,
        dtype: Dtype,
        shares: Sequence[Share],
        rank: int,
        peers: Peers[T] | None,
        readers: Executor | None,
        journal: Journal | None = None,
        fingerprints: dict[str, int] | None = None,
        lora: LoraLayers[T] | None = None,
    ) -> None:
        """`fingerprints` is filled with a checksum of each operation's weights, under their names."""
        self._fingerprints = fingerprints
        self._journal = journal
        self._lora = lora
        self.kernels = kernels
        self.dtype = dtype  # in which keys and values are held
        self.share = shares[rank]
        self.shares = shares
        self._peers = peers
        self._readers = readers
        self._checkpoint = checkpoint
        self._spec = spec
        self._at_load = load_time_format(spec)
        self._on_progress = on_progress
        self._total_bytes = checkpoint.left_bytes

    def has(self, name: str) -> bool:
        return self._once(lambda: self._checkpoint.has(name))

    def has_weight(self, module: str) -> bool:
        """Tell whether the checkpoint holds a module's weight, plain or quantised."""
        return self._once(lambda: has_weight(self._checkpoint, module))

    def summed(self, part: Block[T]) -> Block[T]:
        """Sum a block's result over the ranks. The residual is added last, so it is rounded only once."""
        peers = self._peers
        return part if peers is None else lambda x, add=None: peers.sum(part(x), add)

    def side_by_side(self, width_of: Callable[[Share], int]) -> Callable[[T], T]:
        """Return a function that joins every rank's columns, in the order of the ranks."""
        peers, widths = self._peers, [width_of(share) for share in self.shares]
        return (lambda part: part) if peers is None else lambda part: peers.side_by_side(part, widths)

    def vocabulary(
        self, name: str, head: str | None = "lm_head"
    ) -> tuple[Callable[[T], T], Callable[[T], T]]:
        """Load the embedding and the head, which is tied if it has no name. Both give whole results."""
        peers, held, hidden = self._peers, self.share.vocab, self._spec.hidden_size
        table = self._table(name, held, hidden)
        if head and not self._spec.tie_embeddings:
            logits = self.linear({head: held}, hidden)
        else:
            logits = self._lora.linear(table, {HEAD: held}, hidden) if self._lora else table
        embed: Callable[[T], T] = table.lookup if peers is None else partial(peers.lookup, table, held)
        if self._lora:
            embed = self._lora.embedding(embed, name, hidden, held.whole)
        if peers is None:
            return embed, logits
        joined = self.side_by_side(lambda share: share.vocab.size)
        return embed, lambda x: joined(logits(x))

    def table(self, name: str, rows: int, width: int) -> Callable[[T], T]:
        """Load one more embedding, of which the rank holds `share.rows_of(rows)`. It gives whole rows."""
        peers, held = self._peers, self.share.rows_of(rows)
        table = self._table(name, held, width)
        return table.lookup if peers is None else partial(peers.lookup, table, held)

    def linear(
        self, sizes: Mapping[str, Outputs], in_features: int | Cut, *, bias: bool = False
    ) -> Linear[T]:
        """Load one projection whose output is that of the named modules, side by side."""
        base = self._once(partial(self._read_modules, sizes, in_features, bias, self.kernels.linear))
        return self._lora.linear(base, sizes, in_features) if self._lora else base

    def whole_table(self, name: str, *shape: int) -> Callable[[T], T]:
        """Load an embedding that every rank holds whole. Its rows run over all its axes but the last."""

        def read() -> Linear[T]:
            (rows,) = self._checkpoint.take(name, *shape).matrices(math.prod(shape[:-1]))
            return self._load([name], [rows], lambda: self.kernels.linear([rows], []))

        return self._once(read).lookup

    def convolution(self, name: str, out_features: int, *kernel: int) -> Linear[T]:
        """Load a convolution whose stride is its size, as a projection of each flattened patch."""

        def read() -> Linear[T]:
            stored = self._checkpoint.take(f"{name}.weight", out_features, *kernel)
            weight = stored.seen_as((out_features, math.prod(kernel)), stored.dtype)
            bias = self._checkpoint.take(f"{name}.bias", out_features)
            return self._load([name], [weight, bias], lambda: self.kernels.linear([weight], [bias]))

        return self._once(read)

    def diagonal(self, name: str, size: int) -> Linear[T]:
        """Load a gain for each column, as a projection."""

        def read() -> Linear[T]:
            gains = self._checkpoint.take(name, size)
            weight = gains.derived(
                (size, size), gains.dtype, lambda rows, columns: np.diag(gains.view())[np.ix_(rows, columns)]
            )
            return self._load([name], [weight], lambda: self.kernels.linear([weight], []))

        return self._once(read)

    def glu(
        self, gate: str, up: str, out_features: Cut, in_features: int, activation: Activation, *, bias: bool
    ) -> Callable[[T], T]:
        sizes = {gate: out_features, up: out_features}
        build = partial(self.kernels.glu, activation=activation)
        base = self._once(partial(self._read_modules, sizes, in_features, bias, build))
        return self._lora.glu(base, sizes, in_features) if self._lora else base

    def experts(
        self,
        name: str,
        routing: Routing,
        activation: Activation,
        *,
        parts: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
    ) -> Experts[T]:
        """Load this rank's experts, or its slice of each. `summed` completes their result.

        `parts` are the names of an expert's gate, up and down projections.
        """
        return self._routed(name, routing, activation, lambda: (self._whole_experts(name, parts), []))

    def interleaved_experts(self, name: str, routing: Routing, activation: Activation) -> Experts[T]:
        """Like `experts`, in gpt-oss's layout: with biases, and with gate and up in alternate outputs."""
        return self._routed(name, routing, activation, partial(self._whole_interleaved, name))

    def kv_scales(self, name: str) -> tuple[float, float]:
        """Read what an attention module's keys and values are divided by in an FP8 cache: by default, 1."""

        def read() -> tuple[float, float]:
            keys, values = take_kv_scales(self._checkpoint, name)
            if not (found := keys | values):
                return 1.0, 1.0
            return self._load(found, list(found.values()), lambda: (kv_scale(keys), kv_scale(values)))

        return self._once(read)

    def rms_norm(self, name: str) -> Callable[[T], T]:
        """Load a norm of the hidden state."""
        spec = self._spec
        gains = self.floats(f"{name}.weight", spec.hidden_size) + spec.norm_offset
        return self.kernels.rms_norm(gains, spec.norm_eps)

    def layer_norm(self, name: str, width: int, eps: float) -> Callable[[T], T]:
        weight, bias = (self.floats(f"{name}.{part}", width) for part in ("weight", "bias"))
        return self.kernels.layer_norm(weight, bias, eps)

    def floats(self, name: str, rows: Outputs, *rest: int) -> Floats:
        """Read a small tensor in fp32. Only its first axis may be cut."""
        runs = runs_of(rows)

        def read() -> Floats:
            stored = self._checkpoint.take(name, runs[0].whole, *rest)
            parts = [_run(stored, run) for run in runs]
            return self._load([name], parts, lambda: np.concatenate([part.widened() for part in parts]))

        return self._once(read)

    def number(self, name: str) -> float:
        def read() -> float:
            stored = self._checkpoint.take_flat(name)
            return self._load([name], [stored], lambda: float(stored.widened()[0]))

        return self._once(read)

    def _once(self, read: Callable[[], _Loaded]) -> _Loaded:
        return self._journal.once(read) if self._journal else read()

    def _table(self, name: str, held: Cut, width: int) -> Linear[T]:
        def read() -> Linear[T]:
            whole = self._checkpoint.take(f"{name}.weight", held.whole, width)
            rows = self._shard(name, whole, held, Cut.all(width), is_table=True)
            return self._load([name], [rows], lambda: self.kernels.linear([rows], []))

        return self._once(read)

    def _routed(
        self, name: str, routing: Routing, activation: Activation, take: Callable[[], _WholeExperts]
    ) -> Experts[T]:
        held = self.share.experts
        inner = self.share.expert
        outer = Cut.all(self._spec.hidden_size)
        shard = partial(self._shard, name)

        def read() -> Experts[T]:
            whole, whole_biases = take()
            experts = [
                Expert(shard(gate, inner, outer), shard(up, inner, outer), shard(down, outer, inner))
                for gate, up, down in whole[held.start : held.stop]
            ]
            cuts = zip(whole_biases, (inner, inner, outer), strict=False)
            biases = [slice_of_plain(bias, held, cut) for bias, cut in cuts]

            def build() -> Experts[T]:
                if not biases:
                    return self.kernels.experts(experts, routing, activation, held.start)
                gate, up, down = (bias.widened() for bias in biases)
                if inner.start:  # the ranks' results are summed, so only the first adds this bias
                    down = np.zeros_like(down)
                return self.kernels.experts(
                    experts, routing, activation, held.start, ExpertBiases(gate, up, down)
                )

            return self._load([name], [*(weight for expert in experts for weight in expert), *biases], build)

        return self._once(read)

    def _whole_experts(self, name: str, parts: tuple[str, str, str]) -> list[Expert]:
        """Find every expert's weights, which may be fused or stored one by one. Nothing is read yet."""
        hidden = self._spec.hidden_size
        count, width = self._spec.experts.count, self._spec.experts.width
        both: list[Weight] = []
        downs: list[Weight] = []
        if self._checkpoint.has(f"{name}.gate_up_proj"):
            both += self._fused(f"{name}.gate_up_proj", 2, width, hidden)
        else:
            names = (f"{name}.{expert}.{part}" for expert in range(count) for part in parts[:2])
            both += (self._weight(module, width, hidden) for module in names)
        if self._checkpoint.has(f"{name}.down_proj"):
            downs += self._fused(f"{name}.down_proj", 1, hidden, width)
        else:
            names = (f"{name}.{expert}.{parts[2]}" for expert in range(count))
            downs += (self._weight(module, hidden, width) for module in names)
        return [Expert(*weights) for weights in zip(both[::2], both[1::2], downs, strict=True)]

    def _fused(self, name: str, parts: int, out_features: int, in_features: int) -> list[Stored]:
        """Qwen3-VL's fused experts are stored transposed, and only their shape shows that."""
        count, rows = self._spec.experts.count, parts * out_features
        if rows == in_features or self._checkpoint.shape_of(name) != (count, in_features, rows):
            return self._checkpoint.take(name, count, rows, in_features).matrices(out_features)
        stack = self._checkpoint.take(name, count, in_features, rows).matrices(in_features)
        runs = [range(first, first + out_features) for first in range(0, rows, out_features)]
        return [matrix.transposed().part(run) for matrix in stack for run in runs]

    def _whole_interleaved(self, name: str) -> _WholeExperts:
        checkpoint, quant, hidden = self._checkpoint, self._spec.quant, self._spec.hidden_size
        count, width = self._spec.experts.count, self._spec.experts.width
        both = take_stack(checkpoint, quant, f"{name}.gate_up_proj", count, (2 * width, hidden))
        downs = take_stack(checkpoint, quant, f"{name}.down_proj", count, (hidden, width))
        both_bias = checkpoint.take(f"{name}.gate_up_proj_bias", count, 2 * width)
        down_bias = checkpoint.take(f"{name}.down_proj_bias", count, hidden)
        experts = [Expert(*deinterleave(pair), down) for pair, down in zip(both, downs, strict=True)]
        gate_bias, up_bias = (both_bias.part(range(count), range(first, 2 * width, 2)) for first in (0, 1))
        return experts, [gate_bias, up_bias, down_bias]

    def _read_modules(
        self,
        sizes: Mapping[str, Outputs],
        in_features: int | Cut,
        bias: bool,
        build: Callable[[list[Weight], list[Stored]], _Loaded],
    ) -> _Loaded:
        (inputs,) = runs_of(in_features)
        weights: list[Weight] = []
        biases: list[Stored] = []
        for name, rows in sizes.items():
            runs = runs_of(rows)
            weight = self._weight(name, runs[0].whole, inputs.whole, bias)
            weights += (self._shard(name, weight, run, inputs) for run in runs)
            if bias:
                stored = self._checkpoint.take(f"{name}.bias", runs[0].whole)
                if inputs.start == 0:  # the ranks' results are summed, so only the first adds the bias
                    biases += (_run(stored, run) for run in runs)
        return self._load(sizes, [*weights, *biases], partial(build, weights, biases))

    def _shard(
        self, name: str, weight: Weight, outputs: Cut, inputs: Cut, *, is_table: bool = False
    ) -> Weight:
        at_load = self._at_load and self._at_load.for_module(self._spec, name, inputs.size, is_table=is_table)
        if at_load and isinstance(weight, Stored):
            return at_load.quantise(name, weight, outputs, inputs)
        return slice_of(weight, outputs, inputs)

    def _weight(self, name: str, out_features: int, in_features: int, has_bias: bool = False) -> Weight:
        shape = (out_features, in_features)
        return take_weight(self._checkpoint, self._spec.quant, name, shape, has_bias=has_bias)

    def _load(self, names: Iterable[str], weights: Sequence[Weight], build: Callable[[], _Loaded]) -> _Loaded:
        if self._readers:
            read_ahead(weights, self._readers)
        loaded = build()
        if self._fingerprints is not None:
            self._fingerprints[" or ".join(names)] = fingerprint(weights)
        ranks = len(self.shares)
        self._on_progress(
            (self._total_bytes - self._checkpoint.left_bytes) // ranks, self._total_bytes // ranks
        )
        return loaded


def _run(stored: Stored, run: Cut) -> Stored:
    return stored.part(range(run.start, run.stop))
