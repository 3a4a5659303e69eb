"""Python runs a signal's handler between any two instructions, even those of another handler."""

import subprocess
import sys

SECOND_SIGNAL_WITHIN_THE_FIRST = """
import signal, sys
from linearard_dist.launchers.signals import stop_on_signals

def interrupt(frame, event, _):
    if event == "call" and frame.f_code.co_name == "notify_all":  # where `Event.set` holds its lock
        print("interrupted")
        signal.raise_signal(signal.SIGTERM)

stop = stop_on_signals()
sys.setprofile(interrupt)
signal.raise_signal(signal.SIGINT)
print(stop.is_set())
"""


def test_a_stop_signal_that_interrupts_the_handler_of_another_does_not_deadlock():
    output = subprocess.check_output([sys.executable, "-c", SECOND_SIGNAL_WITHIN_THE_FIRST], text=True, timeout=30)
    assert output.split() == ["interrupted", "True"]
