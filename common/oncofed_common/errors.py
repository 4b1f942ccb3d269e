"""The failures that oncofed reports without a traceback."""


class InputError(Exception):
    """The user's input is wrong. The message says what, where and how to fix it."""


class ProtocolError(Exception):
    """A peer sent something malformed, or asked for something that the protocol forbids."""


class StudyError(Exception):
    """The study cannot go on, through no fault of the user's input."""
