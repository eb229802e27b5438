"""A MkDocs hook that adds the files which the manual links to outside docs/, such as the examples, to the site.

The project has no public URL that such a link could point to. So each linked file or folder becomes a page under
`repository/`, and the link is rewritten to lead there.
"""

import posixpath
import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files, InclusionLevel

_ROOT = Path(__file__).resolve().parents[1]
_DOCS = _ROOT / "docs"
_LINK_TARGET = re.compile(r"(?<=\]\()[^)#:\s]+(?=[)#])")  # without its anchor. A URL has a colon, and does not match.
_CODE_OR_BRACKETS = re.compile(r"(?s)(`+).*?\1|\]\[")
_SHOWN_LINES = 100  # of a data file
_IMAGES = (".png", ".jpg", ".svg")


def on_files(files: Files, config: Any) -> Files:
    """Add every file that a page links to outside docs/, and every file that those link to."""
    waiting = []
    for page in files.documentation_pages():
        waiting += _linked_paths(page.content_string, _DOCS / page.src_uri)
    while waiting:
        if (path := waiting.pop()).is_relative_to(_DOCS) or files.get_file_from_path(_uri_of(path)):
            continue
        content: str | bytes
        if path.suffix in _IMAGES:
            content = path.read_bytes()
        else:
            markdown = _as_markdown(path)
            if path.is_dir() or path.suffix == ".md":
                waiting += _linked_paths(markdown, path)
                markdown = _with_site_links(markdown, path)
            content = "---\nsearch:\n  exclude: true\n---\n" + markdown
        files.append(File.generated(config, _uri_of(path), content=content, inclusion=InclusionLevel.NOT_IN_NAV))
    return files


def on_page_markdown(markdown: str, page: Any, **others: Any) -> str:
    """Point the links of a page in docs/ at the files that `on_files` has added."""
    # mkdocstrings would take a text such as NAME[:SUBSET][:SPLIT] for a cross-reference.
    markdown = _CODE_OR_BRACKETS.sub(lambda found: found[0] if found[1] else r"]\[", markdown)
    return markdown if page.file.generated_by else _with_site_links(markdown, _DOCS / page.file.src_uri)


def _resolve(target: str, source: Path) -> Path | None:
    """Return the path in the repository that a link in `source` leads to, or None if there is none."""
    path = (source.parent / target).resolve()
    return path if path.exists() and _ROOT in path.parents else None


def _linked_paths(markdown: str, source: Path) -> list[Path]:
    return [path for target in _LINK_TARGET.findall(markdown) if (path := _resolve(target, source))]


def _with_site_links(markdown: str, source: Path) -> str:
    """Rewrite each link to its target's place in the site. A broken link stays as it is, for MkDocs to report."""

    def rewrite(link: re.Match[str]) -> str:
        path = _resolve(link[0], source)
        return posixpath.relpath(_uri_of(path), posixpath.dirname(_uri_of(source)) or ".") if path else link[0]

    return _LINK_TARGET.sub(rewrite, markdown)


def _uri_of(path: Path) -> str:
    if path.is_relative_to(_DOCS):
        return "index.md" if path == _DOCS else path.relative_to(_DOCS).as_posix()
    return f"repository/{path.relative_to(_ROOT).as_posix()}{'' if path.suffix in _IMAGES else '.md'}"


def _as_markdown(path: Path) -> str:
    """Return a page that lists a folder or shows a text file."""
    title = f"# `{path.relative_to(_ROOT).as_posix()}`\n\n"
    if path.is_dir():
        names = sorted(each.name for each in path.iterdir() if not each.name.startswith((".", "__pycache__")))
        return title + "".join(f"- [`{name}`]({path.name}/{name})\n" for name in names)
    text = path.read_text(encoding="utf-8")
    if path.suffix == ".md":
        return text
    if path.suffix == ".jsonl" and len(lines := text.splitlines()) > _SHOWN_LINES:
        title += f"These are the first {_SHOWN_LINES} of the file's {len(lines):,} lines.\n\n"
        text = "\n".join(lines[:_SHOWN_LINES])
    fence = "`" * 8  # longer than any fence in the file
    return f"{title}{fence}{path.suffix.removeprefix('.') or 'text'}\n{text.rstrip()}\n{fence}\n"
