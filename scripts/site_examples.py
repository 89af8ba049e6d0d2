"""MkDocs hooks that put examples/ into the site, so that the manual's links to it work there as they do in a clone."""

from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]


def on_files(files, config):
    for path in sorted(ROOT.glob("examples/*.*")):
        files.append(File.generated(config, f"examples/{path.name}", abs_src_path=str(path)))
    return files


def on_page_markdown(markdown, **_):
    return markdown.replace("](../examples/", "](examples/")
