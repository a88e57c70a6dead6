"""Write an index of format 1 with the default encoders and a symbolic link, for test_migration.py.

Run it with the code of release 0.3.0 (commit d704b06), then copy OUTPUT_DIRECTORY to tests/stored/index-1:

    PYTHONPATH=RELEASE/src python tests/stored/write_index.py OUTPUT_DIRECTORY
"""

import json
import shutil
import sys
from pathlib import Path

QUERIES = ["the harbour", "a glacier", "opening hours"]


def write_index(directory):
    from samples import build_noise_image, build_page_text, write_pdf

    from sightrank import Reranker, pdf_pages

    docs_directory = directory / "docs"
    other_directory = directory / "other"
    docs_directory.mkdir(parents=True)
    other_directory.mkdir()
    write_pdf(docs_directory / "a.pdf", [build_page_text("moon"), build_page_text("harbour")])
    printed_page = pdf_pages(write_pdf(docs_directory / "printed.pdf", [build_page_text("glacier")]))[0]
    printed_page.content.load(700).convert("L").save(docs_directory / "scan.png")
    (docs_directory / "printed.pdf").unlink()
    build_noise_image(0).save(docs_directory / "photo.png")
    (docs_directory / "hours.txt").write_text("The museum opens at nine | and closes at five.")
    (other_directory / "accounts.csv").write_text("Name,Debit,Credit\nAcme,,500\n")
    (other_directory / "page.html").write_text("<p>Tides <b>rise</b>.</p>")
    (directory / "page.txt").symlink_to(other_directory / "page.html")

    model = Path(__file__).with_name("0.2.0") / "model"
    reranker = Reranker(model, dtype="float32", detail=128, cache_dir=directory / "cache")
    reranker.index([docs_directory, other_directory], prepare=False)
    reranker.index(directory / "page.txt", prepare=False)
    with (other_directory / "page.html").open("a") as page:  # so that it is read again, through the link
        page.write("\n")
    reranker.index(directory / "page.txt", prepare=False)
    (handle,) = reranker.prepare(["A prepared passage."])
    first_hits = [Path(reranker.search(query, docs_directory)[0].id).name for query in QUERIES]
    expected = {"directory": str(directory), "handle": handle.key, "first_hits": first_hits}
    (directory / "expected.json").write_text(json.dumps(expected, indent=2) + "\n")
    reranker.close()
    (directory / "page.txt").unlink()
    shutil.rmtree(directory / "cache/store-v1")


if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).parents[1]))
    write_index(Path(sys.argv[1]).resolve())
