"""Sphinx's settings for `make site`. The source folder is the repository, so links work in both."""

import inspect
import re
import shutil
import typing
from importlib.util import find_spec
from pathlib import Path

from docutils import nodes
from sphinx import addnodes

import hcnb

ROOT = Path(__file__).parents[1]
CONTENTS = {
    "Start here": ["docs/report", "docs/reproducing", "docs/library"],
    "Notebooks": [
        "Theory <notebooks/theory>",
        "MNIST <notebooks/mnist>",
        "CIFAR-100 <notebooks/cifar100>",
        "Ablations <notebooks/ablations>",
        "Pretrained features <notebooks/pretrained>",
    ],
    "How-to": [
        "docs/few-labels",
        "docs/audits-in-python",
        "docs/labelling",
        "docs/tiny-test-set",
        "docs/own-experiment",
        "docs/sweeps",
        "docs/experiments",
        "docs/contributing",
    ],
    "What is guaranteed, and why": ["docs/guarantees", "docs/audit-guarantees"],
    "Reference": [
        "docs/api",
        "docs/models",
        "docs/audit-commands",
        "docs/ablations",
        "outputs/claims",
        "outputs/theorems",
        "outputs/index",
        "docs/performance",
        "docs/formats",
        "CHANGELOG",
    ],
}

project = html_title = "hcnb"
release = hcnb.__version__
root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "docs/*.md", "notebooks/*.ipynb", "outputs/*.md"]
exclude_patterns = [".*", "build", "outputs/*/*"]  # so that Sphinx does not search them
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]

nb_execution_mode = "off"
nb_merge_streams = True
myst_enable_extensions = ["amsmath", "dollarmath"]
myst_dmath_double_inline = True  # as in Jupyter
myst_heading_anchors = 4
highlight_language = "none"

default_role = "code"
add_module_names = False
autodoc_typehints = "none"  # the docstrings say what each argument may be
napoleon_google_docstring = False
napoleon_use_param = False  # or Sphinx would take "array of shape" for three names to link to
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_static_path = ["site.css"]
html_css_files = ["site.css"]
html_copy_source = html_show_copyright = False

# Sphinx would load MathJax from another host. We serve the copy that Jupyter's nbclassic ships.
MATHJAX = Path(find_spec("nbclassic").origin).parent / "static/components/MathJax"
myst_update_mathjax = False  # MyST knows only the settings of later versions than this one
mathjax_path = "mathjax/MathJax.js"
mathjax2_config = {
    "jax": ["input/TeX", "output/SVG"],
    "extensions": ["tex2jax.js"],
    "TeX": {"extensions": ["AMSmath.js", "AMSsymbols.js"]},
    "SVG": {"font": "STIX-Web"},
    "showMathMenu": False,  # some of its entries load from another host
    "messageStyle": "none",
}


def classes_returned_by(thing):
    """Our documented classes that a function returns, or that a class's public members give."""
    if inspect.isclass(thing):
        members = inspect.getmembers(thing)
        parts = [getattr(each, "fget", each) for name, each in members if name[0] != "_"]
        fields = inspect.get_annotations(thing)
        hints = [hint for name, hint in fields.items() if name[0] != "_"]
    else:
        parts = [thing]
        hints = []
    hints += [each.__annotations__.get("return") for each in parts if inspect.isfunction(each)]
    for hint in hints:
        for kind in (hint, *typing.get_args(hint)):
            is_ours = inspect.isclass(kind) and kind.__module__.startswith("hcnb.")
            # A dataclass with no docstring gets its constructor as one, which is private.
            if is_ours and not (kind.__doc__ or "").startswith(f"{kind.__name__}("):
                yield kind


def api_reference():
    """Autodoc's directives for every public name, and then for the objects that they return."""
    lines = []
    found = []
    for module in hcnb, hcnb.experiments, hcnb.uniform:
        lines += [f"## `{module.__name__}`", "```{eval-rst}", f".. automodule:: {module.__name__}"]
        for name in module.__all__:
            thing = getattr(module, name)
            if inspect.isclass(thing):
                lines += [f".. autoclass:: {name}", "   :members:", "   :inherited-members:"]
            elif callable(thing):
                lines += [f".. autofunction:: {name}"]
            found.append(thing)
        lines.append("```")
    public = len(found)
    for thing in found:  # the list grows, since a result may hold further results
        found += [kind for kind in dict.fromkeys(classes_returned_by(thing)) if kind not in found]
    lines += ["## Results", "The calls return these objects. You never create one yourself."]
    lines.append("```{eval-rst}")
    for kind in sorted(found[public:], key=lambda kind: kind.__name__):
        name = f"{kind.__module__}.{kind.__name__}"
        lines += [f".. autoclass:: {name}()", "   :members:", "   :undoc-members:"]
    return "\n".join([*lines, "```"])


def add_directives(app, page, source):
    """The pages hold no directive themselves, because a repository's viewer would print it."""
    if page == root_doc:
        for caption, pages in CONTENTS.items():
            lines = ["", "```{toctree}", ":hidden:", f":caption: {caption}", *pages, "```", ""]
            source[0] += "\n".join(lines)
    elif page == "docs/api":
        source[0] += "\n" + api_reference()


def hide_private_arguments(app, what, name, thing, options, signature, returns):
    return signature and re.sub(r", _\w+=None", "", signature), returns


def keep_colons(app, what, name, thing, options, lines):
    """Napoleon takes all before an attribute's first colon for its type, so give an empty one."""
    if what in ("attribute", "property") and lines and lines[0]:
        lines[0] = f": {lines[0]}"


def link_to_source_pages(app, doctree):
    """A link to a source file leads to a page that shows it. Otherwise it would be a download."""
    page = app.env.docname
    for link in list(doctree.findall(addnodes.download_reference)):
        file, _ = app.env.relfn2path(link["reftarget"], page)
        if Path(file).suffix in ("", ".py", ".yaml", ".yml", ".toml", ".cff"):
            app.env.metadata[page].setdefault("linked_files", set()).add(file)
            address = "../" * page.count("/") + f"source/{file}.html"
            link.replace_self(nodes.reference("", "", *link.children, refuri=address))


def link_to_whole_images(app, doctree):
    """Sphinx links a scaled image to its file, which a phone can then enlarge."""
    for image in doctree.findall(nodes.image):
        image["scale"] = 100


def source_pages(app):
    linked = (facts.get("linked_files", ()) for facts in app.env.metadata.values())
    for file in sorted(set().union(*linked)):
        language = "python" if file.endswith(".py") else "none"
        code = app.builder.highlighter.highlight_block((ROOT / file).read_text("utf-8"), language)
        yield f"source/{file}", {"title": file, "body": f"<h1>{file}</h1>{code}"}, "page.html"


def copy_files(app, error):
    if not error:
        unused = shutil.ignore_patterns("a11y", "config", "localization", "*HTML*")
        shutil.copytree(MATHJAX, app.outdir / "_static/mathjax", ignore=unused, dirs_exist_ok=True)
        shutil.copyfile(app.outdir / "README.html", app.outdir / "index.html")


def setup(app):
    app.connect("source-read", add_directives)
    app.connect("autodoc-process-signature", hide_private_arguments)
    app.connect("autodoc-process-docstring", keep_colons, priority=400)  # before Napoleon
    app.connect("doctree-read", link_to_source_pages, priority=400)  # before downloads are listed
    app.connect("doctree-read", link_to_whole_images)
    app.connect("html-collect-pages", source_pages)
    app.connect("build-finished", copy_files)
