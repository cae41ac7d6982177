"""JUnit XML, for CI."""

from xml.etree.ElementTree import Element, SubElement, indent, tostring

from multikv_conformance.reports import text
from multikv_conformance.verdict.results import Run
from multikv_conformance.verdict.words import printable


def junit(run: Run) -> str:
    """One test suite for each backend. A known failure counts as skipped."""
    root = Element("testsuites", name="multikv", time=f"{run.seconds:.3f}")
    for backend in run.backends:
        results = [result for result in run.results if result.backend == backend]
        statuses = [result.status for result in results]
        suite = SubElement(
            root,
            "testsuite",
            name=printable(backend),
            tests=str(len(results)),
            failures=str(statuses.count("failed")),
            errors="0",
            skipped=str(statuses.count("skipped") + statuses.count("known")),
        )
        properties = SubElement(suite, "properties")
        for name, value in run.facts.items():
            SubElement(properties, "property", name=name, value=printable(value))
        for result in results:
            names = {"classname": f"{result.level}.{result.row}", "name": result.name}
            case = SubElement(suite, "testcase", names, time=f"{result.seconds:.3f}")
            if result.status == "failed" and result.finding is not None:
                message = printable(result.finding.difference)
                SubElement(case, "failure", message=message).text = text.failure(result)
            elif result.status in ("skipped", "known"):
                SubElement(case, "skipped", message=printable(result.reason))
    indent(root)
    return tostring(root, encoding="unicode", xml_declaration=True) + "\n"
