import json
from pathlib import Path
from random import Random

import jsonschema
import pytest

from multikv_conformance.cases.generated import generated_case
from multikv_conformance.golden.shipped import FOLDER
from multikv_contract import Case, Topology
from multikv_contract.formats import from_json, json_schema, to_json

SCHEMAS = Path(__file__).parents[2] / "docs" / "schema"


@pytest.mark.parametrize("seed", range(50))
def test_a_case_survives_json(seed):
    case = generated_case(Random(seed), ["published", "vllm"], ["block"], runs=False)
    assert from_json(Case, json.loads(json.dumps(to_json(case)))) == case


@pytest.mark.parametrize("name", ["topology", "case", "trace"])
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
