"""Tools for testing isolation against real SGLang on a CPU, for our tests and for yours."""

from kvguard.testing.faults import Fault, Faults
from kvguard.testing.models import real_model, tiny_model
from kvguard.testing.server import Server, StartError, serve

__all__ = ["Fault", "Faults", "Server", "StartError", "real_model", "serve", "tiny_model"]
