"""Which configuration of each algorithm a test runs.

The model spreads a test-sized problem thinly over a real card, so its own picks would seldom be the
kernels that users meet. A pick takes a function that explains the call and the algorithms' names,
and returns what to pass as ``algorithm=``.
"""

import random

from gpuconv._cuda import algorithms, runtime

LARGE_BATCH = 128


def by_model(explain, names):
    return names


def for_large_problems(explain, names):
    """Those that would be best for many more samples, of the ones on offer here."""
    plan = explain(algorithm="tune")
    large = plan.problem.but(batch=plan.problem.batch * LARGE_BATCH)
    ranked = algorithms.configurations(runtime.require().card(), algorithms.job_of(large), True)
    offered = set(plan.configurations)
    here = [one for one in ranked if one.name in offered]
    return [next((one.name for one in here if one.algorithm == name), name) for name in names]


def at_random(seed):
    """Any configuration on offer must give the right result."""

    def pick(explain, names):
        rng, choices = random.Random(seed), explain(algorithm="tune").choices
        return [
            rng.choice(sorted(one.name for one in choices if one.algorithm == name))
            for name in names
        ]

    return pick


def labelled(*parts):
    """For each algorithm that has one, the cheapest whose label holds these parts."""

    def pick(explain, names):
        found = {}
        for one in explain(algorithm="tune").choices:
            if one.algorithm in names and set(parts) <= set(one.label.split(",")):
                found.setdefault(one.algorithm, one.name)
        return list(found.values())

    return pick


WITH_AN_INTERIOR = labelled("thread=1x4x8", "block=1x1x1x32x128")
"""A usual tile of large images. In "filter_tiles", one of them is clear of all edges."""
