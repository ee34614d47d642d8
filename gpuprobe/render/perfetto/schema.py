"""The numbers of the fields and values that we use from Perfetto's perfetto_trace.proto."""

TRACE_PACKET = 1


class Packet:
    TIMESTAMP = 8
    SEQUENCE_ID = 10
    TRACK_EVENT = 11
    INTERNED_DATA = 12
    SEQUENCE_FLAGS = 13
    TRACK_DESCRIPTOR = 60


STATE_CLEARED, NEEDS_STATE = 1, 2


class Descriptor:
    UUID = 1
    NAME = 2
    PARENT_UUID = 5
    COUNTER = 8
    CHILD_ORDERING = 11
    SIBLING_ORDER_RANK = 12
    DESCRIPTION = 14


EXPLICIT_ORDER = 3


class Event:
    CATEGORY_IIDS = 3
    DEBUG_ANNOTATIONS = 4
    TYPE = 9
    NAME_IID = 10
    TRACK_UUID = 11
    COUNTER_VALUE = 30
    FLOW_IDS = 47
    TERMINATING_FLOW_IDS = 48


SLICE_BEGIN, SLICE_END, INSTANT, COUNTER = 1, 2, 3, 4


class Annotation:
    NAME_IID = 1
    BOOL_VALUE = 2
    INT_VALUE = 4
    STRING_VALUE_IID = 17


class Interned:
    """The tables. Each entry has an id and a text."""

    CATEGORIES = 1
    EVENT_NAMES = 2
    ANNOTATION_NAMES = 3
    STRING_VALUES = 29


ENTRY_IID, ENTRY_TEXT = 1, 2
