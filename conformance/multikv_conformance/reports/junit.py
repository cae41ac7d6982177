"""JUnit XML, for CI."""

from xml.etree.ElementTree import Element, SubElement, indent, tostring

from multikv_conformance.reports import text
from multikv_conformance.verdict.results import Result, Run
from multikv_conformance.verdict.standing import holds, standings
from multikv_conformance.verdict.words import printable


def junit(run: Run) -> str:
    """One test suite for each backend. A known failure counts as skipped.

    A verdict that ends the run with 1, and that no failed check shows, is a failed test too.
    """
    root = Element("testsuites", name="multikv", time=f"{run.seconds:.3f}")
    for standing in standings(run):
        suite = SubElement(root, "testsuite", name=printable(standing.backend))
        properties = SubElement(suite, "properties")
        for name, value in ({"verdict": standing.verdict} | run.facts).items():
            SubElement(properties, "property", name=name, value=printable(value))
        for result in run.results:
            if result.backend == standing.backend:
                _add_case(suite, result)
        heading = text.heading(standing)
        if not holds(standing.verdict, run.strict) and suite.find("testcase/failure") is None:
            case = SubElement(suite, "testcase", classname="multikv", name="verdict")
            SubElement(case, "failure", message=standing.verdict).text = "\n".join(heading)
        SubElement(suite, "system-out").text = "\n".join(heading + text.remarks(run, standing))
        counted = {"tests": "", "failures": "/failure", "errors": "/error", "skipped": "/skipped"}
        for name, path in counted.items():
            suite.set(name, str(len(suite.findall(f"testcase{path}"))))
    indent(root)
    return tostring(root, encoding="unicode", xml_declaration=True) + "\n"


def _add_case(suite: Element, result: Result) -> None:
    group, name = printable(f"{result.level}.{result.row}"), printable(result.name)
    case = SubElement(suite, "testcase", classname=group, name=name, time=f"{result.seconds:.3f}")
    if result.status == "failed" and result.finding is not None:
        message = printable(result.finding.difference)
        SubElement(case, "failure", message=message).text = text.failure(result)
    elif result.status in ("skipped", "known"):
        SubElement(case, "skipped", message=printable(result.reason))
