"""The base model must stay the one that a run began with."""

from linearard_dist.errors import InputError
from linearard_dist.models.fingerprint import fingerprint
from linearard_dist.runs.folder import RunFolder


def check_base(run: RunFolder, model: str) -> None:
    """Cheap after the first time in a process, so it is repeated whenever something is built on the base."""
    begun = run.fingerprint("model")
    if fingerprint(model, begun.version) != begun.value:
        raise InputError(
            f"model: this is not the model that the run began with: the weights or the config in {model} differ. "
            f"Restore them, name the right model, or choose another output than {run.path}"
        )
