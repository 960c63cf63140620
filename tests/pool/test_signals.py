"""A signal's handler raises at a random moment of a call, as Ctrl-C does."""

import faulthandler
import random
import signal
import time

import pytest

from . import support
from .support import chain, get, in_child, put


@pytest.mark.parametrize("call", [put, get])
def test_an_interrupted_call_leaks_no_lock_and_no_descriptor(open_pool, call):
    pool = open_pool("2MiB")

    def run():
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        put(pool, chain(0, 200), 100)
        start = time.monotonic()
        call(pool, chain(int(call is put), 200), 100)
        seconds = time.monotonic() - start
        descriptors = support.num_descriptors()
        errors = []  # A REPL keeps them too, and with them every frame.
        for number in range(50):
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, seconds))
                call(pool, chain(number * (call is put), 200), 100)
                for _ in range(1000):
                    time.sleep(0.001)
            except KeyboardInterrupt as error:
                errors.append(error)
        assert len(errors) > 40 and support.num_descriptors() == descriptors
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
        support.assert_no_capacity_is_lost(pool)

    in_child(run)


def test_a_handler_that_c_code_has_installed_stays(pool, tmp_path):
    def run():
        with open(tmp_path / "traceback", "w") as file:
            faulthandler.register(signal.SIGINT, file)
            put(pool, chain("a", 2))
            signal.raise_signal(signal.SIGINT)

    in_child(run)
    assert "test_signals.py" in (tmp_path / "traceback").read_text()
