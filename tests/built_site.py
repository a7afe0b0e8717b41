"""The last step of `make site`: the pages load nothing from elsewhere, and their links work."""

import re
import sys
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import unquote, urlsplit

IN_A_STYLE = re.compile(r"""(?:url\(|@import\s+(?=["']))\s*["']?([^"')\s]+)""")


class Page(HTMLParser):
    """What a page or a style sheet loads, what it links to, and the anchors that it offers."""

    def __init__(self, file):
        super().__init__()
        self.loads = []
        self.links = []
        self.anchors = {""}
        self.undescribed = []  # images whose alt text is missing, or only names a file
        text = file.read_text("utf-8")
        self.feed(text if file.suffix == ".html" else f"<style>{text}</style>")

    def handle_starttag(self, tag, attributes):
        image = dict(attributes) if tag == "img" else {}
        is_figure = image and "_static/" not in image["src"]  # and no icon of the theme
        if is_figure and " " not in image.get("alt", ""):
            self.undescribed.append(image["src"])
        for name, value in attributes:
            if name == "id":
                self.anchors.add(value)
            elif name == "style":
                self.loads += IN_A_STYLE.findall(value)
            elif name == "href" and tag in ("a", "use"):
                self.links.append(value)
            elif name in ("href", "src", "srcset", "data", "poster"):
                self.loads.append(value)

    def handle_data(self, data):
        if self.cdata_elem == "style":
            self.loads += IN_A_STYLE.findall(data)


def faults(site):
    files = [*site.resolve().rglob("*.html"), *site.resolve().rglob("*.css")]
    pages = {file: Page(file) for file in files}
    for file, page in pages.items():
        for address in page.undescribed:
            yield f"{file.name} shows {address} with no alt text that describes it"
        for address in dict.fromkeys(page.loads + page.links):
            parts = urlsplit(address)
            target = (file.parent / unquote(parts.path)).resolve() if parts.path else file
            if parts.scheme or parts.netloc:
                if address in page.loads and parts.scheme != "data":
                    yield f"{file.name} loads {address} from elsewhere"
            elif not target.exists():
                yield f"{file.name} refers to {address}, which is missing"
            elif target in pages and unquote(parts.fragment) not in pages[target].anchors:
                yield f"{file.name} links to {address}, which has no such anchor"


if __name__ == "__main__":
    site = Path(sys.argv[1])
    if found := list(faults(site)):
        sys.exit("\n".join(found))
    print(f"The site is at {site / 'index.html'}. It loads nothing from elsewhere.")
