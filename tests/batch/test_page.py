from dataclasses import replace
from html.parser import HTMLParser

from dpfix.batch.outcome import Diff, Outcome
from dpfix.batch.reports import render_page
from dpfix.engine.findings import Excerpt, Related, Skipped
from tests.batch.repo import BROKEN, write_files
from tests.formats.samples import ERROR

MARKUP = '"><marquee onclick=x>&amp;</pre>'


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.elements = []
        self.texts = []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, text):
        if self.elements:
            self.texts.append((self.elements[-1][1].get("class"), text))


def test_the_page_shows_a_coloured_diff_and_links_only_to_itself_and_the_patch(batch):
    batch(write_files("lab", {"net.py": f"# coding: gbk\n{BROKEN}# 噪声\n".encode("gbk")}))
    page = Page((batch.out / "report.html").read_text(encoding="utf-8"))

    assert ("removed", "-        noise = torch.randn(x.size(0), 4).to(device)") in page.texts
    assert ("added", "+        noise = torch.randn(x.size(0), 4).to(x.device)") in page.texts
    assert ("context", " # 噪声") in page.texts
    targets = {f"#{attributes['id']}" for _, attributes in page.elements if "id" in attributes}
    links = {attributes["href"] for _, attributes in page.elements if "href" in attributes}
    assert links - targets == {"./lab.patch"}
    assert not any(tag == "script" or "src" in attributes for tag, attributes in page.elements)


def test_users_text_stays_text():
    def page_with(text):
        related = (Related(text, 1, text),)
        finding = replace(ERROR, path=text, message=f"`{text}`", advice=text, related=related)
        finding = replace(finding, excerpt=Excerpt(text, 0, 1))
        skipped, diffs = (Skipped(text, text),), (Diff(text, f"+{text}\n"),)
        outcome = Outcome(text, text, 2, (finding,), (finding,), skipped, diffs, text, text)
        return Page(render_page([outcome]))

    def structure(page):
        return [(tag, sorted(attributes)) for tag, attributes in page.elements]

    plain, marked_up = page_with("PLAIN"), page_with(MARKUP)
    assert structure(marked_up) == structure(plain)
    assert marked_up.texts == [(kind, text.replace("PLAIN", MARKUP)) for kind, text in plain.texts]
