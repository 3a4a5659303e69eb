"""Forward the environment variables for the Hub, buckets and reuse from where a job was started to every node."""

import os
from collections.abc import Mapping

_PREFIXES = ("HF_", "AWS_", "GOOGLE_", "AZURE_", "FSSPEC_")
_NOT_SECRET = (
    *("HF_HOME", "HF_HUB_CACHE", "HF_ENDPOINT", "HF_HUB_OFFLINE"),
    *("AWS_ENDPOINT_URL", "AWS_DEFAULT_REGION", "LINEARARD_REUSE"),
)


def variables_to_forward(*, secrets: bool) -> dict[str, str]:
    """Return this process's variables to forward. Pass `secrets=False` for a channel that has no authentication."""
    return {
        name: value
        for name, value in os.environ.items()
        if name in _NOT_SECRET or (secrets and name.startswith(_PREFIXES))
    }


def set_missing(forwarded: Mapping[str, str]) -> None:
    """Set the variables that this node lacks. Call it before importing huggingface_hub, which reads them on import."""
    for name, value in forwarded.items():
        os.environ.setdefault(name, value)
