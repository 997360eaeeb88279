import fnmatch
import sys

import pytest
import torch

import gradsync as gs

PARAMS = {"body": {"w": torch.ones(2, 2), "b": torch.ones(2)}, "head": [torch.ones(2, 2), torch.ones(())]}


def test_predicates_mix_with_globs_and_may_match_nothing():
    def is_vector(path, leaf):
        return leaf.ndim < 2

    assert gs.mask(PARAMS, only=is_vector) == {"body": {"w": False, "b": True}, "head": [False, True]}
    picked = gs.mask(PARAMS, only=[is_vector, "body.*"], without=lambda path, leaf: path == "body.b")
    assert picked == {"body": {"w": True, "b": False}, "head": [False, True]}
    assert gs.mask(PARAMS, without=lambda path, leaf: False) == gs.mask(PARAMS)


@pytest.mark.parametrize("selector", [lambda leaf: True, 3, [None]])
def test_what_is_neither_a_glob_nor_a_predicate_is_refused(selector):
    with pytest.raises(gs.UsageError, match=r"only has .* a function of two arguments"):
        gs.mask(PARAMS, only=selector)


@pytest.mark.parametrize(
    "glob", ["*", "a", "a*", "*b", "a*b", "?b", "[ab]*", "a[!.]", "a]", "a[", "*.*", "a[]]"]
)
def test_globs_mean_what_they_mean_to_fnmatch(glob):
    params = dict.fromkeys(["a", "ab", "a.b", "b", "bb", "a]", "a[", "ba.a"], 0)
    assert gs.mask(params, only=glob) == {path: fnmatch.fnmatchcase(path, glob) for path in params}


@pytest.mark.parametrize("glob", ["layers.{}.w", "layers.{}.*", "*.{}.w"])
def test_ten_times_the_names_take_ten_times_the_calls(glob):
    def calls(size):
        params, events = {"layers": [{"w": 0} for _ in range(size)]}, []
        globs = [glob.format(layer) for layer in range(size)]
        gs.mask(params, only=globs)  # This compiles the globs.
        sys.setprofile(lambda *event: events.append(None))
        try:
            gs.mask(params, only=globs)
        finally:
            sys.setprofile(None)
        return len(events)

    assert calls(1000) < 14 * calls(100)
