"""A site's end of Flower's Fleet API. Unlike Flower's SuperNode, it fetches and runs no code."""

import ssl
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import httpx
from flwr.common.constant import SUPERLINK_NODE_ID
from flwr.proto.fleet_pb2 import ActivateNodeRequest, PullMessagesRequest, PushMessagesRequest
from flwr.proto.heartbeat_pb2 import SendNodeHeartbeatRequest
from flwr.proto.message_pb2 import Message, ObjectTree, PullObjectRequest
from flwr.proto.node_pb2 import Node
from flwr.supercore.inflatable.inflatable_protobuf_utils import make_push_object_fn_protobuf
from flwr.supercore.inflatable.inflatable_utils import ObjectPushError
from flwr.supercore.primitives.asymmetric import public_key_to_bytes
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

from oncofed_common.errors import ProtocolError
from oncofed_common.flower import payload
from oncofed_common.keys import SigningKey

_DECLARED_HEARTBEAT_SECONDS = 1800  # the gateway judges presence, so Flower's own rule is relaxed
MAX_CLOCK_AHEAD_SECONDS, MAX_CLOCK_BEHIND_SECONDS = 5, 300  # Flower's limits
_REQUEST_TIMEOUT_SECONDS = 60  # of silence
_BRIEF_TIMEOUT_SECONDS = 10
_MAX_REQUEST_BYTES = 2**30


class LinkError(Exception):
    """The connection failed. Connecting again makes the server repeat its open request."""


class SiteLink:
    def __init__(self, host: str, port: int, tls: ssl.SSLContext, key: SigningKey) -> None:
        self._public_key = public_key_to_bytes(key.public_key())
        self._node = Node()
        self._url = f"https://{host}:{port}"

        def client(timeout: float) -> FleetHttpClient:
            signer = NodeAuthHttpInterceptor(key, key.public_key())
            made = FleetHttpClient(self._url, interceptors=[signer], verify=tls, timeout=timeout)
            made._client.follow_redirects = False
            return made

        self._fleet = client(_REQUEST_TIMEOUT_SECONDS)
        self._brief = client(_BRIEF_TIMEOUT_SECONDS)  # so that a dead connection is soon replaced

    def close(self) -> None:
        self._fleet.close()
        self._brief.close()

    def beat(self) -> None:
        """Tell the server that this site is alive. Safe from another thread, as is `post`."""
        request = SendNodeHeartbeatRequest(
            node=self._node, heartbeat_interval=_DECLARED_HEARTBEAT_SECONDS
        )
        with _link_errors():
            self._brief.SendNodeHeartbeat(request)

    def post(self, route: str, body: bytes) -> bytes:
        """To one of the gateway's own routes."""
        with _link_errors():
            response = self._brief._client.post(self._url + route, content=body)
            return response.raise_for_status().content

    def connect(self) -> None:
        request = ActivateNodeRequest(
            public_key=self._public_key, heartbeat_interval=_DECLARED_HEARTBEAT_SECONDS
        )
        with _link_errors():
            self._node = Node(node_id=self._fleet.ActivateNode(request).node_id)

    def answer_next(self, answer: Callable[[bytes], bytes]) -> bool:
        """Send back what `answer` makes of the next request. False if none came for a while."""
        with _link_errors():
            pulled = self._fleet.PullMessages(PullMessagesRequest(node=self._node))
            if not pulled.messages_list:
                return False
            message = pulled.messages_list[0]
            request = self._download(message, pulled.message_object_trees[0])
        if request is None:
            return False
        reply = answer(request)
        with _link_errors():
            self._upload(reply, message.metadata.run_id, message.metadata.message_id)
        return True

    def _download(self, message: Message, tree: ObjectTree) -> bytes | None:
        """None if the server has withdrawn it.

        That is no reason to connect again, which would make the server withdraw its next one too.
        """
        objects, run_id = [], message.metadata.run_id
        for object_id in payload.object_ids(tree, _MAX_REQUEST_BYTES):
            wanted = PullObjectRequest(node=self._node, run_id=run_id, object_id=object_id)
            pulled = self._fleet.PullObject(wanted)
            if not pulled.object_available:
                return None
            objects.append(pulled.object_content)
        return payload.unwrap(message, tree, objects)

    def _upload(self, reply: bytes, run_id: int, reply_to: str) -> None:
        parcel = payload.wrap(
            reply,
            run_id=run_id,
            source=self._node.node_id,
            destination=SUPERLINK_NODE_ID,
            reply_to=reply_to,
        )
        accepted = self._fleet.PushMessages(
            PushMessagesRequest(
                node=self._node, messages_list=[parcel.message], message_object_trees=[parcel.tree]
            )
        )
        push = make_push_object_fn_protobuf(
            self._fleet.PushObject, self._node, run_id, accepted.session_id
        )
        for object_id in parcel.objects.keys() & set(accepted.objects_to_push):
            push(object_id, parcel.objects[object_id])


@contextmanager
def _link_errors() -> Iterator[None]:
    try:
        yield
    except httpx.HTTPStatusError as error:
        status = error.response.status_code
        hint = {401: ": it has restarted", 403: f": {error.response.text[:100]!r}"}.get(status, "")
        raise LinkError(f"the server answered {status}{hint}") from error
    except (httpx.HTTPError, ObjectPushError, ProtocolError, ValueError) as error:
        raise LinkError(str(error) or type(error).__name__) from error
