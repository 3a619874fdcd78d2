"""Servers on the simulated device. Each starts when a test first asks for it, and each traffic runs once."""

import contextlib
import functools

import pytest
import simulated_servers as servers


def once(function):
    """Like `functools.cache`, but a failure is kept too, so a broken server is not started for every test."""

    @functools.cache
    def attempt(*args):
        try:
            return function(*args), None
        except Exception as error:
            return None, error

    def call(*args):
        result, error = attempt(*args)
        if error is not None:
            raise error
        return result

    return call


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    """A guarded server by its attention backend."""
    with contextlib.ExitStack() as stack:

        @once
        def start(backend):
            folder = tmp_path_factory.mktemp(backend)
            return stack.enter_context(servers.guarded(folder, "--attention-backend", backend))

        yield start


@pytest.fixture(scope="module")
def recordings(sites, tmp_path_factory):
    """A recording by its name. Servers other than the two `sites` are stopped once they are recorded."""
    pair = once(lambda: servers.record_pair_in_namespace(tmp_path_factory.mktemp("pair")))

    @once
    def record(name):
        match name.split():
            case ["triton" | "kvguard" as backend, traffic]:
                return sites(backend).record(getattr(servers, traffic))
            case [role, "role"]:
                return pair()[role]
        return servers.record_once(name, tmp_path_factory.mktemp("traces"))

    return record


@pytest.fixture
def recording(request, recordings):
    return recordings(request.param)
