"""Limit the Hub client's timeouts, for both models and data sets."""

from huggingface_hub import constants

MAX_TIMEOUT_SECONDS = 300
"""Upper limit of each connect, read and write timeout. Huge values overflow in `socket`."""


def cap_hub_timeouts() -> None:
    """Limit HF_HUB_ETAG_TIMEOUT and HF_HUB_DOWNLOAD_TIMEOUT to `MAX_TIMEOUT_SECONDS`.

    This applies to the whole process, including a client that the library creates on reconnecting.
    """
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, MAX_TIMEOUT_SECONDS)
    constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, MAX_TIMEOUT_SECONDS)
