"""The cases of the GPU check, in order. Each takes the machine, asserts, and may return a line to print."""

CASES = {}


def case(function):
    CASES[function.__name__.replace("_", "-")] = function
    return function


def alone(function):
    """For a case that measures time, or looks at the whole machine. The others run side by side."""
    function.runs_alone = True
    return function
