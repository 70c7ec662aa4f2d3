"""One description of a model, read from its config without torch or transformers."""

from fusedlib.models.configs import model_names, read_config
from fusedlib.models.model import Model
from fusedlib.models.traffic import step_bytes

__all__ = ["Model", "model_names", "read_config", "step_bytes"]
