"""Checks each plan's encoding against the bounds on what a worker holds, and against needless work."""

from ninelives.chaos.sim import pictures
from ninelives.chaos.sim.ledger import Ledger
from ninelives.messages.media import span_around
from ninelives.messages.steps import Opening, Plan
from ninelives.specs.encoder import lane_of, lane_tokens


class EncoderAudit:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._epoch = 0
        self._lengths: dict[bytes, int] = {}  # of the encodings on the device
        self._lanes: dict[bytes, int] = {}  # of the unfinished ones

    def check(self, plan: Plan) -> None:
        ledger, rows = self._ledger, {row.lease: row for row in plan.rows}
        if plan.epoch != self._epoch:
            ledger.branches["encoding cut short by a fault"] += bool(self._lanes)
            self._epoch, self._lengths, self._lanes = plan.epoch, {}, {}
        for digest in plan.evictions:
            ledger.reach("encoding given up" if self._lanes.pop(digest, None) else "encoding evicted")
            self._lengths.pop(digest, None)
        for encode in plan.encodes:
            span, row = encode.span, rows[encode.lease]
            ledger.require(row.start == row.end < span.end, f"lease {row.lease} encodes a span it has passed")
            if encode.pixels:
                ledger.reach("span encoded")
                ledger.require(span.digest not in self._lengths, "pixels crossed to a worker that has them")
                ledger.require(lane_of(span.length) not in self._lanes.values(), "a lane encodes two spans")
                ledger.pixels[span.digest] = encode.pixels
                self._lengths[span.digest], self._lanes[span.digest] = span.length, lane_of(span.length)
            if encode.until == 1:
                self._lanes.pop(span.digest, None)
        most = pictures.cache_tokens(ledger.seed) + lane_tokens(pictures.MAX_SPAN_TOKENS)
        ledger.require(sum(self._lengths.values()) <= most, "the encodings have outgrown their bound")
        for opening in plan.openings:
            ledger.branches["hit inside a span"] += bool(
                span_around(opening.media, rows[opening.lease].start)
            )

    def hit_as_seen(self, opening: Opening, length: int) -> list[int]:
        """The first tokens of a log. Some worker must have been sent their pictures."""
        known, spans = self._ledger.pixels, [span for span in opening.media if span.start < length]
        is_known = all(span.digest in known for span in spans)
        self._ledger.require(is_known, f"lease {opening.lease} hit a picture that was never encoded")
        pixels = {span.start: known[span.digest] for span in spans} if is_known else {}
        return pictures.as_seen(opening.tokens, pixels)[:length]
