"""Our signed bytes as a Flower message.

The first chunk is the message's content, and the others are Flower objects. So a small message
takes one request each way, where Flower's own helpers would take four.
"""

import secrets
import time
from collections.abc import Iterable
from dataclasses import dataclass

from flwr.app import ConfigRecord, MessageType, Metadata, RecordDict
from flwr.app.message import make_message
from flwr.app.message.arraychunk import ArrayChunk
from flwr.common.serde import message_to_proto
from flwr.proto.message_pb2 import Message, ObjectTree
from flwr.supercore.inflatable.inflatable_object import get_object_id, is_valid_sha256_hash

from oncofed_common.errors import ProtocolError

CHUNK_BYTES = 5 * 2**20  # one request each, below the gateway's cap
TIME_TO_LIVE = 30 * 86_400  # the driver keeps its own deadlines


@dataclass(frozen=True)
class Parcel:
    message: Message
    tree: ObjectTree  # its root only names the message, and is never sent as an object
    objects: dict[str, bytes]


def wrap(
    payload: bytes, *, run_id: int, source: int, destination: int, reply_to: str = ""
) -> Parcel:
    metadata = Metadata(
        run_id=run_id,
        message_id=secrets.token_hex(32),  # in the form of an object's
        src_node_id=source,
        dst_node_id=destination,
        reply_to_message_id=reply_to,
        group_id="",
        created_at=time.time(),
        # Flower drops a reply that would outlive its request.
        ttl=TIME_TO_LIVE / 2 if reply_to else TIME_TO_LIVE,
        message_type=MessageType.QUERY,
    )
    content = RecordDict({"first": ConfigRecord({"bytes": payload[:CHUNK_BYTES]})})
    tree, objects = ObjectTree(object_id=metadata.message_id), {}
    for start in range(CHUNK_BYTES, len(payload), CHUNK_BYTES):
        chunk = ArrayChunk(memoryview(payload)[start : start + CHUNK_BYTES]).deflate()
        objects[tree.children.add(object_id=get_object_id(chunk)).object_id] = chunk
    return Parcel(message_to_proto(make_message(metadata=metadata, content=content)), tree, objects)


def is_well_formed(message: Message, tree: ObjectTree) -> bool:
    """Whether it has the shape that `wrap` gives, and no more for Flower to parse and keep."""
    records = message.content.items
    return (
        len(records) == 1
        and len(values := records[0].config_record.items) == 1
        and values[0].value.HasField("bytes")
        and message.metadata.message_id == tree.object_id
        and all(is_valid_sha256_hash(node.object_id) for node in (tree, *tree.children))
        and not any(child.children for child in tree.children)
    )


def object_ids(tree: ObjectTree, max_bytes: int) -> list[str]:
    """What else to download for a message, unless it is larger than any that is expected."""
    if len(tree.children) > max_bytes // CHUNK_BYTES:
        raise ProtocolError(f"a message of more than {max_bytes} bytes")
    return [child.object_id for child in tree.children]


def unwrap(message: Message, tree: ObjectTree, objects: Iterable[bytes]) -> bytes:
    """`objects` are in the order of `object_ids`."""
    try:
        if not is_well_formed(message, tree):
            raise ValueError
        first = message.content.items[0].config_record.items[0].value.bytes
        return b"".join([first, *(ArrayChunk.inflate(chunk).data for chunk in objects)])
    except ValueError:
        raise ProtocolError("a malformed Flower message") from None
