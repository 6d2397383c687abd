"""Every input that a release converted still gives the same store."""

import json

import pytest
from helpers import ROOT, mostly_slow
from released import conversions

DIGESTS = {"layouts": {}, "examples": {}, "corpus": {}}
# Each input is held to the first release that converted it.
for path in sorted(ROOT.glob("tests/released/*/conversions.json"), reverse=True):
    for kind, digests in json.loads(path.read_bytes()).items():
        DIGESTS[kind] |= digests


@pytest.mark.parametrize("case", mostly_slow(DIGESTS["layouts"], 23))
def test_layouts(tmp_path, case):
    if case.startswith("a.pt"):
        pytest.importorskip("torch")
    assert conversions.layout_digest(case, tmp_path) == DIGESTS["layouts"][case]


@pytest.mark.parametrize("case", mostly_slow(DIGESTS["examples"], 11))
def test_built_examples(tmp_path, case):
    assert conversions.example_digest(case, tmp_path) == DIGESTS["examples"][case]


@pytest.mark.slow
@pytest.mark.parametrize("case", DIGESTS["corpus"])
def test_corpus(corpus, tmp_path, case):
    assert conversions.corpus_digest(corpus / case, tmp_path) == DIGESTS["corpus"][case]
