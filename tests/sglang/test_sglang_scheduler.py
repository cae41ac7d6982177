from multikv_conformance.runner.explore import Exploration


def test_generated_workloads_pass(candidate):
    seen = Exploration(candidate, "exact", 0).workloads(5).seen
    assert min(seen["hits"], seen["overlapped steps"]) > 0
