"""The errors that fusedlib raises on purpose. The command line prints them with no traceback."""


class FusedlibError(Exception):
    """A failure whose message names the cause."""

    def _render_traceback_(self) -> list[str]:
        """What a notebook shows in place of the traceback."""
        return [f"{type(self).__name__}: {self}"]


class InputError(FusedlibError, ValueError):
    """An argument or a file is wrong. The message names it."""


class Unavailable(FusedlibError, RuntimeError):
    """A back end, peer, device or model cannot serve this call here. The message says why."""


class OutOfBounds(Exception):
    """An interpreted kernel read or wrote outside its tensors."""
