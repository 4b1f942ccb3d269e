"""Flower's SuperLink, inside the server process and listening on nothing.

Its Control API has no authentication and can run code, so it gets no port or socket that another
user could open. The gateway and the round driver call its authentication and handlers directly:
its web application, with a thread for each dependency, cost many times their work.
"""

import logging
import threading
from base64 import b64encode
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import lru_cache
from http import HTTPStatus
from types import SimpleNamespace
from typing import Any, NamedTuple

from flwr.common.constant import NOOP_ACCOUNT_NAME, NOOP_FLWR_AID, SUPERLINK_NODE_ID
from flwr.proto.fleet_pb2 import PushMessagesRequest, PushMessagesResponse
from flwr.server.superlink.linkstate import LinkStateFactory
from flwr.supercore.constant import FLEET_HTTP_PUBLIC_KEY_HEADER, FLWR_IN_MEMORY_DB_NAME
from flwr.supercore.error import FlowerError
from flwr.supercore.error.catalog import API_ERROR_MAP
from flwr.supercore.object_store import ObjectStoreFactory
from flwr.supercore.primitives.asymmetric import public_key_to_bytes
from flwr.supercore.protobuf.translation import PROTOBUF_REQUEST_TYPES
from flwr.superlink.federation import NoOpFederationManager
from flwr.superlink.routers.fleet.node_auth import authenticate_node
from flwr.superlink.servicer.fleet import fleet_handlers
from google.protobuf.message import DecodeError
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import Request

from oncofed_common.flower import payload
from oncofed_common.keys import public_signing_key

ACTIVATE = "/v1/fleet/activate-node"
PULL_MESSAGES = "/v1/fleet/pull-messages"
PUSH_MESSAGES = "/v1/fleet/push-messages"
PUSH_OBJECT = "/v1/fleet/push-object"
KEY_HEADER = FLEET_HTTP_PUBLIC_KEY_HEADER

log = logging.getLogger(__name__)


def _push_messages(request: PushMessagesRequest, state: Any) -> PushMessagesResponse:
    """Accept one reply to a request that is pending at this node, and drop any other.

    Flower would accept any number of replies to any message, and redeliver the request.
    """
    request_id = request.messages_list[0].metadata.reply_to_message_id
    pending = state.get_messages(dst_node_id=request.node.node_id)
    if request_id not in (message.metadata.message_id for message in pending):
        return PushMessagesResponse()
    state.acknowledge_messages([request_id])
    response = fleet_handlers.push_messages(request, state)
    if not response.objects_to_push:  # Flower would keep the session until the run ends
        state._cleanup_push_session(response.session_id, cleanup_messages=False)
    return response


SITE_ROUTES: Mapping[str, Callable[[Any, Any], Any]] = {
    ACTIVATE: fleet_handlers.activate_node,
    "/v1/fleet/send-node-heartbeat": fleet_handlers.send_node_heartbeat,
    PULL_MESSAGES: lambda request, state: fleet_handlers.pull_messages(
        request, state, state.object_store
    ),
    "/v1/fleet/pull-object": fleet_handlers.pull_object,
    PUSH_MESSAGES: _push_messages,
    PUSH_OBJECT: fleet_handlers.push_object,
}


class Response(NamedTuple):
    status: int
    content: bytes = b""

    @property
    def is_success(self) -> bool:
        return self.status == HTTPStatus.OK


@lru_cache(maxsize=256)
def node_key(signing_key: str) -> bytes:
    return public_key_to_bytes(public_signing_key(signing_key))


def key_header(signing_key: str) -> str:
    return b64encode(node_key(signing_key)).decode()


class SuperLink:
    def __init__(self) -> None:
        memory = FLWR_IN_MEMORY_DB_NAME  # our checkpoint is the only durable state
        factory = LinkStateFactory(memory, NoOpFederationManager(), ObjectStoreFactory(memory))
        self._app = SimpleNamespace(state=SimpleNamespace(linkstate_factory=factory))
        self.state: Any = factory.state()
        self.lock = threading.Lock()  # so that no site sees half of a message

    def call(self, route: str, headers: Mapping[str, str], body: bytes) -> Response:
        """A site's request to one of SITE_ROUTES."""
        try:
            message = PROTOBUF_REQUEST_TYPES["POST", route].FromString(body)
            scope = {"type": "http", "app": self._app, "headers": Headers(headers).raw}
            request = Request(scope | {"state": {"protobuf_request": message}})
            authenticate_node(request)
            with self.lock:
                answer = SITE_ROUTES[route](message, self.state)
        except DecodeError, UnicodeError:
            return Response(HTTPStatus.BAD_REQUEST)
        except HTTPException as refusal:
            return Response(refusal.status_code)
        except FlowerError as error:
            return Response(API_ERROR_MAP[error.code].http_status_code)
        except Exception as error:  # its text may be the site's
            log.error("Flower failed on %s (%s)", route, type(error).__name__)
            return Response(HTTPStatus.INTERNAL_SERVER_ERROR)
        return Response(HTTPStatus.OK, answer.SerializeToString())

    def expect(self, signing_key: str) -> None:
        """Flower activates only a node that it knows and, even after `kill -9`, thinks offline.

        The driver asks a new connection again, so Flower must not redeliver the old request.
        """
        if not self.node_id(signing_key):
            self.state.create_node(NOOP_FLWR_AID, NOOP_ACCOUNT_NAME, node_key(signing_key), 1)
        node_id = self.node_id(signing_key)
        self.state.deactivate_node(node_id)
        with self.lock:
            pending = self.state.get_messages(dst_node_id=node_id)
            self.state.cancel_messages(message_ids=[m.metadata.message_id for m in pending])

    def is_own_reply(self, signing_key: str, body: bytes) -> bool:
        """Flower would let a site push messages in another site's name, or in the server's."""
        with suppress(DecodeError):
            pushed = PushMessagesRequest.FromString(body)
            if len(pushed.messages_list) == len(pushed.message_object_trees) == 1:
                message, tree = pushed.messages_list[0], pushed.message_object_trees[0]
                metadata = message.metadata
                return (
                    metadata.src_node_id == self.node_id(signing_key)
                    and metadata.dst_node_id == SUPERLINK_NODE_ID
                    and metadata.reply_to_message_id != ""
                    and payload.is_well_formed(message, tree)
                )
        return False

    def node_id(self, signing_key: str) -> int:
        """0 for a key that has not connected."""
        return int(self.state.get_node_id_by_public_key(node_key(signing_key)) or 0)
