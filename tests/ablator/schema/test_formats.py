"""Records of every released format are read, and are written in the current format."""

import json

import pytest
from helpers import REPOSITORY

from ablator.schema import formats
from core.utils.errors import InputError

FIXTURES = sorted((REPOSITORY / "tests/fixtures").glob("format-*"))
for_each_fixture = pytest.mark.parametrize("fixture", FIXTURES, ids=lambda path: path.name)


def load_records(fixture, pattern):
    records = [json.loads(path.read_text()) for path in fixture.glob(pattern)]
    assert records
    return records


@for_each_fixture
def test_spec_round_trips_unchanged_so_frozen_code_can_read_it(fixture):
    for stored in load_records(fixture, "jobs/*/spec.json"):
        assert formats.serialize_spec(formats.deserialize_spec(stored)) == stored


@for_each_fixture
def test_result_is_written_in_the_current_format_without_null_scores(fixture):
    for stored in load_records(fixture, "jobs/*/result.json"):
        scores = {name: value for name, value in stored["scores"].items() if value is not None}
        result = formats.deserialize_result(stored | {"scores": stored["scores"] | {"flop": None} | scores}, "test")
        assert formats.serialize_result(result) == stored | {"format": formats.FORMAT, "scores": scores}


@for_each_fixture
def test_study_is_written_in_the_current_format(fixture):
    for stored in load_records(fixture, "jobs/_studies/*.json"):
        study = formats.deserialize_study(stored["study"], "test")
        assert formats.serialize_study(study) == stored["study"] | {"format": formats.FORMAT}


@pytest.mark.parametrize("deserialize", [formats.deserialize_result, formats.deserialize_study])
def test_newer_format_is_rejected(deserialize):
    with pytest.raises(InputError, match=f"future.json has format {formats.FORMAT + 1}"):
        deserialize({"format": formats.FORMAT + 1}, "future.json")
