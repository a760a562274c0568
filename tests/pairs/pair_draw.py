"""Draws runs until they have every pair of features that is not refused."""

import itertools
import random
from collections import Counter
from typing import NamedTuple

from pair_features import (
    ALGORITHMS,
    FROM_FILES,
    GROUPS,
    IMPLIED,
    LAUNCHERS,
    MODELS,
    OF_SAMPLING,
    REQUIRED_GROUPS,
    SETTINGS,
    UNREPEATABLE,
    families_for,
    refusals,
)

_TRIES = 4
_RIVALS = {feature: set(group) - {feature} for group in GROUPS for feature in group}
PAIRS = [(a, b) for a, b in itertools.combinations(SETTINGS, 2) if b not in _RIVALS[a]]


class Case(NamedTuple):
    family: str
    features: frozenset


def with_implied(features):
    case = set(features)
    for given, implied in IMPLIED:
        if given <= case and case.isdisjoint(_RIVALS[implied]):
            case.add(implied)
    # EP adds no rank, so another axis must bring one.
    if "ep" in case and case.isdisjoint({"dp", "cp"}) and ("etp" in case or "tp" not in case):
        case.add("dp")
    return case


def ranks_of(case):
    return 2 ** len(case & {"dp", "tp", "cp", "pp"})


def partners(feature, case):
    """The features whose pair with this one a run of `case` puts to the test."""
    ignored = set() if case.isdisjoint(FROM_FILES) else case & OF_SAMPLING
    # Of a setting that the algorithm ignores, the run shows only that it does no harm.
    if feature in OF_SAMPLING and not case.isdisjoint(FROM_FILES):
        return case & ALGORITHMS
    found = case - ignored
    if feature not in UNREPEATABLE and not found.isdisjoint(UNREPEATABLE):
        found &= UNREPEATABLE  # the others are left to a run whose every bit is compared
    return found | ignored if feature in ALGORITHMS else found


def _can_run(case, pair):
    if refusals(case) or pair[1] not in partners(pair[0], case):
        return False
    return case.isdisjoint(MODELS) or bool(families_for(case))


def _grown(pair, missing, draw):
    """A run with this pair, and as many more missing ones as come easily. `None` if none can be."""
    case = with_implied(pair)
    most_ranks = max(2, ranks_of(case))
    others = draw.sample(GROUPS[len(REQUIRED_GROUPS) :], len(GROUPS) - len(REQUIRED_GROUPS))
    # Twice, since a feature may lack pairs only with those that were added after its turn.
    for group in [*REQUIRED_GROUPS, *others, *others]:
        if not case.isdisjoint(group):
            continue
        is_required = group in REQUIRED_GROUPS
        offers = []
        for feature in (x for x in group if x not in UNREPEATABLE):
            gain = len(missing[feature] & partners(feature, case))
            if is_required:  # there is little to pair it with yet, so what it lacks counts too
                offers.append((gain + len(missing[feature]) / 4 + draw.random(), feature))
            elif gain:
                offers.append((gain + draw.random(), feature))
        larger = (with_implied({*case, feature}) for _, feature in sorted(offers, reverse=True))
        fitting = (x for x in larger if ranks_of(x) <= most_ranks and _can_run(x, pair))
        if (case := next(fitting, None if is_required else case)) is None:
            return None
    return case if _can_run(case, pair) else None


def _gain(case, missing):
    return sum(len(missing[feature] & partners(feature, case)) for feature in case)


def draw_cases(seed):
    """The runs, and the pairs that no run can have. Those must be refused."""
    draw = random.Random(seed)
    refused = [pair for pair in PAIRS if refusals(with_implied(pair))]
    wanted = sorted(set(PAIRS) - set(refused))
    missing = {feature: set() for feature in SETTINGS}
    for a, b in wanted:
        missing[a].add(b)
        missing[b].add(a)
    # The pairs that leave the least choice come first.
    draw.shuffle(wanted)
    wanted.sort(key=lambda pair: -sum(len(_RIVALS[x]) + 20 * (x in UNREPEATABLE) for x in pair))
    cases = []
    turns = Counter()
    for a, b in wanted:
        if b not in missing[a]:
            continue
        tries = filter(None, (_grown((a, b), missing, draw) for _ in range(_TRIES)))
        if (case := max(tries, key=lambda x: _gain(x, missing), default=None)) is None:
            refused.append((a, b))
            continue
        for feature in case:
            missing[feature] -= partners(feature, case)
        family = min(families_for(case), key=turns.__getitem__)
        turns[family] += 1
        cases.append(Case(family, frozenset(case)))
    return cases, refused


def with_each_launcher(cases):
    """Some of these runs again, enough to pair each launcher with every feature."""

    def shown(case):
        return lacking & partners(LAUNCHERS[0], {*case.features, LAUNCHERS[0]})

    lacking = set(SETTINGS)
    small = [case for case in cases if ranks_of(case.features) <= 2]
    chosen = []
    while lacking:
        chosen.append(best := max(small, key=lambda case: len(shown(case))))
        assert shown(best), f"no run of two ranks has {lacking}"
        lacking -= shown(best)
    return [Case(case.family, case.features | {x}) for x in LAUNCHERS for case in chosen]


def smallest_case(features):
    """A run with these features and no others that it could do without."""
    case = with_implied(features)
    for group in REQUIRED_GROUPS:
        if case.isdisjoint(group):
            before = refusals(case)
            options = (with_implied({*case, feature}) for feature in group)
            case = next(x for x in options if refusals(x) == before)
    (model,) = case & MODELS.keys()
    return Case((families_for(case) or MODELS[model])[0], frozenset(case))
