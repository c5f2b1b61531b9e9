"""Lets the same Markdown be read in a clone and as a site: the README is the first page, and linked files go along."""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).parent.parent
FROM_A_PAGE = re.compile(r"\]\(\.\./([^)#]+)")
FROM_THE_README = re.compile(r"\]\((?!https:|docs/)([^)#]+)")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    readme = (ROOT / "README.md").read_text("utf-8")
    pages = "".join(page.content_string for page in files.documentation_pages())
    for path in sorted({*FROM_THE_README.findall(readme), *FROM_A_PAGE.findall(pages)}):
        # MkDocs itself reports a link to a file that is missing.
        if (ROOT / path).is_file():
            files.append(File.generated(config, path, abs_src_path=str(ROOT / path)))
    files.append(File.generated(config, "index.md", content=readme.replace("](docs/", "](")))
    return files


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    return FROM_A_PAGE.sub(r"](\1", markdown)
