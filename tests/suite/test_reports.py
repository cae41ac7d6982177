from xml.etree import ElementTree

FEW = "--case glm-miniature/plan --case glm-miniature/index"


def cases(path):
    found = ElementTree.parse(path).iter("testcase")
    return [(case.get("classname"), case.get("name")) for case in found]


def test_every_report_has_the_failure_and_keeps_text_as_text(run, tmp_path):
    files = "--junit r.xml --markdown r.md --html r.html"
    done = run(f"multikv check --backend wrong_backends:Crashes --seed 5 -v {FEW} {files}")
    assert done.returncode == 1
    logged = [line for line in done.stderr.splitlines() if line.startswith("[")]
    assert len(logged) == len(cases(tmp_path / "r.xml"))
    assert "] failed in " in logged[0]
    assert "RuntimeError" in done.stderr
    xml, markdown, page = ((tmp_path / f"r.{end}").read_text() for end in ("xml", "md", "html"))
    for report in (done.stdout, xml, markdown, page):
        assert "\x1b" not in report
        for word in ("RuntimeError", "again: multikv golden check", "seed", "torch", "skip"):
            assert word in report
    assert "<script>" not in page
    assert "&lt;b&gt;no&lt;/b&gt;" in page
    assert "````text\nglm-miniature · plan" in markdown
    suite = ElementTree.fromstring(xml).find("testsuite")
    assert int(suite.get("failures")) == len(suite.findall("testcase/failure")) > 0
    assert suite.find("properties/property[@name='seed']").get("value") == "5"


def test_known_failures_pass_and_one_that_starts_to_pass_is_reported(run, tmp_path):
    (tmp_path / "known.txt").write_text("\ufeff# ours\r\n\r\n*/index  # states are not counted\r\n")
    done = run(
        "multikv check --backend wrong_backends:CountsOnlyPagedGroups --known known.txt"
        " --case glm-miniature/index --case gemma-miniature/index"
    )
    assert done.returncode == 0
    assert (
        "known failure glm-miniature/index/published-block and 11 more: states are not counted"
        in done.stdout
    )
    assert "flat-index-is-not-the-paged-slot is a known failure, but passes now" in done.stdout


def test_shards_and_workers_take_each_check_once(run, tmp_path):
    check = f"multikv check --backend reference {FEW}"
    assert run(f"{check} -n 0 --junit all.xml").returncode == 0
    assert run(f"{check} -n 2 --shard 1/2 --junit 1.xml").returncode == 0
    assert run(f"{check} --remote popen --shard 2/2 --junit 2.xml").returncode == 0
    first, second = cases(tmp_path / "1.xml"), cases(tmp_path / "2.xml")
    assert abs(len(first) - len(second)) <= 1
    assert sorted(first + second) == sorted(cases(tmp_path / "all.xml"))
    assert run(f"{check} --shard 3/2").returncode == 2


def test_a_backend_that_kills_its_worker_fails(run, tmp_path):
    (tmp_path / "dies.py").write_text("import os\nclass Dies:\n def plan(self, *_): os._exit(3)\n")
    done = run("multikv check --backend dies:Dies -n 1 --case glm-miniature/plan/published-block")
    assert done.returncode == 1
    assert "the backend exited with status 3" in done.stdout
