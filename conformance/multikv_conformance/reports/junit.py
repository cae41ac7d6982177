"""JUnit XML, for CI."""

from xml.etree.ElementTree import Element, SubElement, indent, tostring

from multikv_conformance.reports import text
from multikv_conformance.reports.results import Run


def junit(run: Run) -> str:
    """One test suite for each backend. A known failure counts as skipped."""
    root = Element("testsuites", name="multikv", time=f"{run.seconds:.3f}")
    for backend in run.backends:
        results = [result for result in run.results if result.backend == backend]
        statuses = [result.status for result in results]
        suite = SubElement(
            root,
            "testsuite",
            name=text.printable(backend),
            tests=str(len(results)),
            failures=str(statuses.count("failed")),
            errors="0",
            skipped=str(statuses.count("skipped") + statuses.count("known")),
        )
        properties = SubElement(suite, "properties")
        for name, value in run.facts.items():
            SubElement(properties, "property", name=name, value=text.printable(value))
        for result in results:
            names = {"classname": f"{result.level}.{result.row}", "name": result.name}
            case = SubElement(suite, "testcase", names, time=f"{result.seconds:.3f}")
            if result.status == "failed" and result.finding is not None:
                message = text.printable(result.finding.difference)
                SubElement(case, "failure", message=message).text = text.failure(result)
            elif result.status in ("skipped", "known"):
                SubElement(case, "skipped", message=text.printable(result.reason))
    indent(root)
    return tostring(root, encoding="unicode", xml_declaration=True) + "\n"
