import json
from pathlib import Path

import jsonschema
import pytest
from hypothesis import given, settings

from multikv_conformance.cases.generated import cases
from multikv_conformance.golden.shipped import FOLDER
from multikv_contract import Case, Topology
from multikv_contract.formats import from_json, json_schema, to_json

SCHEMAS = Path(__file__).parents[2] / "docs" / "schema"


@settings(max_examples=50, derandomize=True, deadline=None, database=None)
@given(cases(["published", "vllm"], ["block"], runs=False))
def test_a_case_survives_json(case):
    assert from_json(Case, json.loads(json.dumps(to_json(case)))) == case


@pytest.mark.parametrize("name", ["topology", "case"])
def test_the_published_schema_is_current(multikv, name):
    assert multikv("schema", name).output == (SCHEMAS / f"{name}.json").read_text()


def test_the_schema_accepts_what_we_write_and_refuses_what_we_refuse(small):
    validator = jsonschema.Draft202012Validator(json_schema(Case))
    for name in ("glm-miniature", "qwen-ring", "deepseek-miniature"):
        validator.validate(json.loads((FOLDER / f"{name}.json").read_text()))
    validator = jsonschema.Draft202012Validator(json_schema(Topology))
    assert validator.is_valid(small)
    for fields in ({"dim": 0}, {"dimm": 1}, {"kind": "mla"}, {"dtype": "int4"}):
        assert not validator.is_valid(small | {"caches": [small["caches"][0] | fields]})
