import pytest
from sample_report import write_report

from sightrank import pdf_pages


@pytest.fixture(scope="session")
def report_pages(tmp_path_factory):
    """The pages of the demo's report. Page 5 has the ticket prices."""
    return pdf_pages(write_report(tmp_path_factory.mktemp("report") / "garden.pdf"))


@pytest.fixture(params=["pointwise", "choice", "yes-no"])
def readout(request):
    return request.param
