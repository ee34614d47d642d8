"""A timeline for the Perfetto viewer, as its own protobuf of track events."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import count

import numpy as np

from gpuprobe.analysis.steps import Analysis
from gpuprobe.analysis.tracks import Timeline
from gpuprobe.analysis.tracks.track import Argument, Block, Counter, Flags, Track, Words
from gpuprobe.render.perfetto import schema
from gpuprobe.render.perfetto.schema import Annotation, Descriptor, Event, Interned, Packet
from gpuprobe.render.perfetto.wire import Encoded, fixed64, integer, message, one, only, to_bytes
from gpuprobe.render.text.terminal import plain
from gpuprobe.util.columns import UNKNOWN, Ints, blocks, distinct
from gpuprobe.util.progress import stage

_SEQUENCE = 1


def render_perfetto(analysis: Analysis) -> Iterator[bytes]:
    """Raises at once if there is nothing to draw, so that no file is opened for it."""
    return _pieces(Timeline(analysis))


def _pieces(timeline: Timeline) -> Iterator[bytes]:
    writer = _Writer(timeline.origin)
    yield _packet((Packet.SEQUENCE_FLAGS, schema.STATE_CLEARED))
    # Only tracks that have a parent can be put in order.
    root = writer.describe("gpuprobe", "", None, 0, is_group=True)
    yield from (piece for piece, _ in writer.track(timeline.about(), root, 0))
    with stage("Writing the timeline", timeline.events) as advance:
        for place, rank in enumerate(timeline.ranks, 1):
            title, description = timeline.title(rank), timeline.description(rank)
            group = writer.describe(title, description, root, place, is_group=True)
            for order, track in enumerate(timeline.tracks(rank)):
                for piece, events in writer.track(track, group, order):
                    yield piece
                    advance(events)


def _packet(*fields: tuple[int, int | bytes]) -> bytes:
    return one([(schema.TRACE_PACKET, one([(Packet.SEQUENCE_ID, _SEQUENCE), *fields]))])


def _text(text: str) -> bytes:
    return (text if text.isprintable() else plain(text)).encode()


class _Writer:
    def __init__(self, origin: int) -> None:
        self._origin = origin
        self._uuids = count(1)
        self._iids: dict[int, dict[str, int]] = defaultdict(dict)
        # Descriptors and texts, which go out before the first events that refer to them.
        self._descriptors: list[bytes] = []
        self._texts: list[tuple[int, bytes]] = []

    def describe(
        self,
        name: str,
        description: str,
        parent: int | None,
        order: int,
        is_group: bool = False,
        is_counter: bool = False,
    ) -> int:
        fields: dict[int, int | bytes | None] = {
            Descriptor.UUID: (uuid := next(self._uuids)),
            Descriptor.NAME: _text(name),
            Descriptor.DESCRIPTION: _text(description) or None,
            Descriptor.PARENT_UUID: parent,
            Descriptor.SIBLING_ORDER_RANK: order,
            Descriptor.CHILD_ORDERING: schema.EXPLICIT_ORDER if is_group else None,
            Descriptor.COUNTER: b"" if is_counter else None,
        }
        self._descriptors.append(_packet((Packet.TRACK_DESCRIPTOR, one(fields.items()))))
        return uuid

    def track(self, track: Track | Counter, group: int, order: int) -> Iterator[tuple[bytes, int]]:
        """Each piece, and how many events it holds."""
        if isinstance(track, Counter):
            uuid = self.describe(track.name, track.description, group, order, is_counter=True)
            for rows in blocks(len(track.start)):
                value = integer(Event.COUNTER_VALUE, values := track.value[rows])
                packets = self._events(track.start[rows], schema.COUNTER, uuid, value)
                yield self._piece(packets, len(values))
            return
        # Slices on one track must nest. The viewer shows tracks of the same name as one.
        lanes: list[int] = []
        for block in track.blocks():
            while len(lanes) <= block.lane.max():
                lanes.append(self.describe(track.name, track.description, group, order))
            uuids, details = np.array(lanes)[block.lane], self._details(block, group)
            if track.shape == "instants":
                packets = self._events(block.start, schema.INSTANT, uuids, details)
            else:
                packets = self._events(block.start, schema.SLICE_BEGIN, uuids, details)
                packets += self._ends(block, uuids)
            yield self._piece(packets, len(uuids))

    def _ends(self, block: Block, uuids: Ints) -> Encoded:
        """Events of the same time keep their order, so a holder ends after all that it holds."""
        own = self._events(block.end, schema.SLICE_END, uuids, [])
        if (nesting := block.nesting) is None:
            return own
        of_holder = self._events(nesting.holder_end, schema.SLICE_END, uuids, [])
        return only(~nesting.holds, own) + only(nesting.is_last, of_holder)

    def _piece(self, packets: Encoded, rows: int) -> tuple[bytes, int]:
        head = self._descriptors
        if self._texts:
            flags = (Packet.SEQUENCE_FLAGS, schema.NEEDS_STATE)
            head.append(_packet(flags, (Packet.INTERNED_DATA, one(self._texts))))
        self._descriptors, self._texts = [], []
        return b"".join([*head, to_bytes(packets, rows)]), rows

    def _events(self, times: Ints, kind: int, uuids: Ints | int, fields: Encoded) -> Encoded:
        event = integer(Event.TYPE, kind) + integer(Event.TRACK_UUID, uuids) + fields
        packet = integer(Packet.TIMESTAMP, times - np.int64(self._origin))
        packet += integer(Packet.SEQUENCE_ID, _SEQUENCE)
        if kind in (schema.SLICE_BEGIN, schema.INSTANT):
            packet += integer(Packet.SEQUENCE_FLAGS, schema.NEEDS_STATE)
        return message(schema.TRACE_PACKET, packet + message(Packet.TRACK_EVENT, event))

    def _details(self, block: Block, group: int) -> Encoded:
        details = block.details
        fields = integer(Event.NAME_IID, self._intern(Interned.EVENT_NAMES, details.name))
        fields += integer(Event.CATEGORY_IIDS, self._intern(Interned.CATEGORIES, details.category))
        for name, argument in details.arguments.items():
            fields += self._annotation(name, argument)
        arrows = {Event.FLOW_IDS: details.arrow_from, Event.TERMINATING_FLOW_IDS: details.arrow_to}
        for field, numbers in arrows.items():
            if numbers is not None:
                ids = numbers.astype(np.int64) + (group << 32)
                fields += only(numbers != UNKNOWN, fixed64(field, ids))
        return fields

    def _annotation(self, name: str, argument: Argument) -> Encoded:
        if isinstance(argument, Words):
            field = Annotation.STRING_VALUE_IID
            values = np.asarray(self._intern(Interned.STRING_VALUES, argument))
        elif isinstance(argument, Flags):
            field, values = Annotation.BOOL_VALUE, argument.values
        else:
            field, values = Annotation.INT_VALUE, argument
        known = values != UNKNOWN
        if not known.any():
            return []
        content = integer(Annotation.NAME_IID, self._intern(Interned.ANNOTATION_NAMES, name))
        content += integer(field, np.where(known, values, 0))
        return only(known, message(Event.DEBUG_ANNOTATIONS, content))

    def _intern(self, table: int, words: Words | str) -> Ints | int:
        if isinstance(words, str):
            return self._iid(table, words)
        codes = distinct(words.codes)
        iids = np.array([self._iid(table, words.meaning(code)) for code in codes.tolist()])
        return iids[np.searchsorted(codes, words.codes)]

    def _iid(self, table: int, text: str | None) -> int:
        if text is None:
            return UNKNOWN
        iids = self._iids[table]
        if text not in iids:
            iids[text] = len(iids) + 1
            entry = one([(schema.ENTRY_IID, iids[text]), (schema.ENTRY_TEXT, _text(text))])
            self._texts.append((table, entry))
        return iids[text]
