"""Where the notebooks and data are: inside an installed package, or beside it in a checkout."""

from pathlib import Path

PACKAGE = Path(__file__).parent
_ROOT = PACKAGE if (PACKAGE / "data").is_dir() else PACKAGE.parent

DATA = _ROOT / "data"
NOTEBOOKS = _ROOT / "notebooks"
RECORDED_RUNS = DATA / "runs"


def recorded_folders() -> list[Path]:
    """The leading device's runs, then each other's. Those in `extra` are no fusion's study."""
    others = {file.parent for file in RECORDED_RUNS.glob("*/*.json")}
    return [RECORDED_RUNS, *sorted(others - {RECORDED_RUNS / "extra"})]
