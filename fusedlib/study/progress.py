"""Progress bars in a notebook. tqdm draws them only on a terminal, so that logs stay clean."""

import io
import sys
from contextlib import AbstractContextManager, nullcontext, redirect_stderr
from typing import Any


def visible_progress() -> AbstractContextManager[Any]:
    in_notebook = type(sys.stderr).__module__.startswith("ipykernel")
    return redirect_stderr(_Terminal()) if in_notebook else nullcontext()


class _Terminal(io.StringIO):
    def __init__(self) -> None:
        super().__init__()
        self._stream = sys.stderr

    def isatty(self) -> bool:
        return True

    def write(self, text: str) -> int:
        written = self._stream.write(text)
        self._stream.flush()
        return written
