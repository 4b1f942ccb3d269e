"""The round driver's end of Flower: one run, in which it sends requests and collects replies."""

import io
import zipfile
from dataclasses import dataclass

from flwr.common.constant import NOOP_FLWR_AID, SUPERLINK_NODE_ID
from flwr.proto import control_pb2, runtime_pb2
from flwr.proto.fab_pb2 import Fab
from flwr.proto.message_pb2 import Message, ObjectTree, PushObjectRequest
from flwr.proto.node_pb2 import Node
from flwr.proto.recorddict_pb2 import StringList
from flwr.proto.task_pb2 import Task
from flwr.supercore.auth.typing import AuthenticatedUser
from flwr.supercore.constant import TaskType
from flwr.supercore.servicer.runtime.runtime_handlers import send_task_heartbeat
from flwr.superlink.servicer.control.control_handlers import start_run
from flwr.superlink.servicer.runtime import runtime_handlers as runtime

from oncofed_common.errors import ProtocolError, StudyError
from oncofed_common.flower import payload
from oncofed_common.flower.superlink import SuperLink

HEARTBEAT_SECONDS = 10
# Flower starts a run only for an app bundle. This one holds no code and nothing loads it.
_INERT_APP = """
[project]
name = "oncofed"
version = "1.0.0"
[tool.flwr.app]
publisher = "oncofed"
[tool.flwr.app.components]
serverapp = "none:none"
clientapp = "none:none"
"""


@dataclass
class Ticket:
    """A request on its way, and its reply once that has begun to arrive."""

    message_id: str
    reply: tuple[Message, ObjectTree] | None = None


class DriverLink:
    def __init__(self, superlink: SuperLink) -> None:
        self._superlink = superlink
        self._state = state = superlink.state
        bundle = io.BytesIO()
        with zipfile.ZipFile(bundle, "w") as archive:
            archive.writestr("pyproject.toml", _INERT_APP)
        run = control_pb2.StartRunRequest(fab=Fab(content=bundle.getvalue()))
        self._run_id = start_run(run, AuthenticatedUser(NOOP_FLWR_AID), state).run_id
        wanted = runtime_pb2.AcquireTaskRequest(supported_task_types=[TaskType.SERVER_APP])
        self._token = runtime.acquire_task(wanted, state).token
        runtime.pull_task_input(runtime_pb2.PullTaskInputRequest(), state, self._task())

    def send(self, signing_key: str, request: bytes) -> Ticket:
        node = self._superlink.node_id(signing_key)
        parcel = payload.wrap(
            request, run_id=self._run_id, source=SUPERLINK_NODE_ID, destination=node
        )
        pushed = runtime_pb2.PushAppMessagesRequest(
            messages_list=[parcel.message], message_object_trees=[parcel.tree]
        )
        with self._superlink.lock:
            accepted = runtime.push_messages(pushed, self._state, task := self._task())
            for object_id in parcel.objects.keys() & set(accepted.objects_to_push):
                chunk = PushObjectRequest(
                    node=Node(node_id=SUPERLINK_NODE_ID),
                    session_id=accepted.session_id,
                    object_id=object_id,
                    object_content=parcel.objects[object_id],
                )
                runtime.push_object(chunk, self._state, task)
            self._state._cleanup_push_session(accepted.session_id, cleanup_messages=False)
        return Ticket(parcel.tree.object_id)

    def collect(self, ticket: Ticket, max_bytes: int) -> bytes | None:
        """The reply once it is whole. Flower's own call would block on a half-sent one."""
        with self._superlink.lock:
            if ticket.reply is None:
                request = runtime_pb2.PullAppMessagesRequest(
                    reply_to_message_ids=StringList(vals=[ticket.message_id])
                )
                task = self._task()
                try:
                    pulled = runtime.pull_messages(request, self._state, task)
                except Exception:  # Flower raises many unrelated types
                    raise ProtocolError("a reply that Flower cannot deliver") from None
                if not pulled.messages_list:
                    return None
                ticket.reply = pulled.messages_list[0], pulled.message_object_trees[0]
            message, tree = ticket.reply
            object_ids = payload.object_ids(tree, max_bytes)
            objects = [self._state.get_object(self._run_id, each) for each in object_ids]
        return payload.unwrap(message, tree, objects) if all(objects) else None

    def discard(self, ticket: Ticket) -> None:
        """Delete the request and its reply, whose metadata Flower would keep until the run ends."""
        state = self._state
        with self._superlink.lock:
            message_ids = [
                message_id
                for message_id, record in state.message_store.items()
                if ticket.message_id in (message_id, record.metadata.reply_to_message_id)
            ]
            state.cancel_messages(message_ids=message_ids)
            for message_id in message_ids:
                del state.message_store[message_id]
                session_id = state._object_push_session_by_root.get(message_id)
                state._cleanup_push_session(session_id, cleanup_messages=False)

    def beat(self) -> None:
        """Flower ends a run that does not call this every HEARTBEAT_SECONDS."""
        send_task_heartbeat(runtime_pb2.SendTaskHeartbeatRequest(), self._state, self._task())

    def _task(self) -> Task:
        task: Task | None = self._state.get_task_by_token(self._token)
        if task is None:
            raise StudyError("Flower ended its run while the server was stalled. Run it again.")
        return task
