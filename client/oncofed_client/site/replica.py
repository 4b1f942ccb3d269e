"""The site's copy of the global model, kept bit-identical by applying the server's updates."""

from functools import cached_property
from pathlib import Path

from oncofed_client.site.state import SiteState
from oncofed_common.documents import Record
from oncofed_common.errors import ProtocolError
from oncofed_common.hashing import content_hash
from oncofed_common.messages import ModelTarget
from oncofed_common.models.global_model import GlobalModel
from oncofed_common.storage import write_atomically
from oncofed_common.study import Study

_MODEL = "model"


class BehindError(Exception):
    def __init__(self, version: int) -> None:
        self.version = version


class _Position(Record):
    version: int
    centre: tuple[float, ...]
    last_update: bytes  # Mime Lite's momentum follows from it


class Replica:
    def __init__(self, study: Study, state: SiteState, initial_file: Path) -> None:
        self._study = study
        self._state = state
        self._initial_file = initial_file

    def receive_initial(self, content: bytes) -> None:
        if content_hash(content) != self._study.initial_model:
            raise ProtocolError("the initial model is not the one that the study pins")
        write_atomically(self._initial_file, content)

    @property
    def stored_version(self) -> int:
        position = self._state.get(_MODEL, _Position)
        return position.version if position else 0

    @cached_property
    def model(self) -> GlobalModel:
        if not self._initial_file.exists():
            raise ProtocolError("the server has not sent the initial model")
        model = GlobalModel(self._study, self._initial_file)
        if position := self._state.get(_MODEL, _Position):
            model.version, model.last_update = position.version, position.last_update
            model.set_centre(position.centre)
            model.weights = self._state.arrays(_MODEL)[_MODEL]
        return model

    def reach(self, target: ModelTarget) -> GlobalModel:
        """Raises BehindError if the request lacks updates that this site needs."""
        model, before = self.model, self._position()
        if target.version < model.version:  # early stopping went back to the best version
            model.reset()
        model.set_centre(target.centre)
        for version, update in enumerate(target.updates, start=target.updates_after):
            if version == model.version < target.version:
                model.apply(update)
        differs = model.version == target.version and model.digest() != target.digest
        if differs:
            model.reset()  # so that the next request repairs it from the first update
        if differs or self._position() != before:
            with self._state.transaction({_MODEL: {_MODEL: model.weights}}):
                self._state.put(_MODEL, self._position())
        if differs:
            raise ProtocolError(f"version {target.version} does not have the announced hash")
        if model.version < target.version:
            raise BehindError(model.version)
        return model

    def _position(self) -> _Position:
        model, is_needed = self.model, self._study.settings.optimiser == "mime-lite"
        centre, last_update = tuple(model.centre.tolist()), model.last_update * is_needed
        return _Position(version=model.version, centre=centre, last_update=last_update)
