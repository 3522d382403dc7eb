"""Serves models over HTTP: OpenAI's API, the Open Inference Protocol, metrics and a playground."""

from ssmrt.server.app import create_app
from ssmrt.server.catalog import Catalog, Loading
from ssmrt.server.serving import serve
from ssmrt.server.settings import SamplingDefaults, Settings

__all__ = ["Catalog", "Loading", "SamplingDefaults", "Settings", "create_app", "serve"]
