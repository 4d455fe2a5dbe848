import hashlib
import re
from pathlib import Path

from msgspec import inspect

from averaging.protocol.wire import encoding
from averaging.protocol.wire.messages import Withdraw
from peers.admission.handshake import PROTOCOL_VERSION

SHAPES = {2: "0938a611ffcb4290", 3: "47c07c560dc5df1d", 4: "56baf2a1c8f679f3"}


def shape_of(kind):
    """All that decides whether two peers read the same bytes alike. The names of classes and fields do not."""
    match kind:
        case inspect.StructType():
            return kind.tag, [shape_of(field.type) for field in kind.fields]
        case inspect.UnionType():
            return sorted(map(shape_of, kind.types), key=repr)
        case inspect.TupleType():
            return [*map(shape_of, kind.item_types)]
        case inspect.CollectionType():
            return "list", kind.max_length, shape_of(kind.item_type)
        case inspect.DictType():
            return "dict", kind.max_length, shape_of(kind.key_type), shape_of(kind.value_type)
        case inspect.LiteralType():
            return kind.values
        case inspect.EnumType():
            return [each.value for each in kind.cls]
    return type(kind).__name__, [getattr(kind, bound, None) for bound in ("le", "lt", "max_length")]


def test_a_change_to_any_message_comes_with_a_new_protocol_version():
    shape = hashlib.sha256(repr(shape_of(inspect.type_info(encoding.AnyMessage))).encode()).hexdigest()[:16]
    assert SHAPES.get(PROTOCOL_VERSION) == shape, "raise PROTOCOL_VERSION if this one is released, and note the shape"


def test_a_message_is_known_by_its_tag():
    assert encoding.encode(Withdraw(bytes(16))) == b"\0\0\0\x1c\x92\xa8withdraw\xc4\x10" + bytes(16)


def test_every_timeout_stands_with_the_others_and_gives_its_reason():
    root = Path(encoding.__file__).parents[2]
    for path in [*root.glob("averaging/**/*.py"), *root.glob("peers/*.py")]:
        for line in re.findall(r"^[A-Z_]+_SECONDS = .*", path.read_text(), re.MULTILINE):
            assert path.name == "timeouts.py" and "  # " in line, f"{path}: {line}"
