"""What `Session` and `Generator` run on when the model is `http://host:port/name`."""

from ssmrt.runtime.remote.generator import RemoteGenerator
from ssmrt.runtime.remote.session import RemoteSession

__all__ = ["RemoteGenerator", "RemoteSession"]
