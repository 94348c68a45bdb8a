"""MkDocs hooks: the README as the first page, each command's help, and linked files.

Pages link to the checkout by relative paths, so that they can be read there too. The site has no
repository to point at, so it gets a page under source/ for each such file or folder.
"""

import inspect
import os
import re
import subprocess
from pathlib import Path

import click
from mkdocs.structure.files import File

from coordinator._cli import SECTIONS, cli

ROOT = Path(__file__).resolve().parent.parent
DOCS = ROOT / "docs"
CODE_OR_LINK = re.compile(r"(?ms)^(`{3,}).*?^\1$|`[^`\n]*`|\]\((?!\w+:)(?P<path>[^)#]+)")
UNSEARCHED = "---\nsearch:\n  exclude: true\n---\n"


def address(path):
    """Where a path of the checkout is in the site."""
    if path == ROOT / "README.md":
        return "index.md"
    if path.is_relative_to(DOCS):
        return path.relative_to(DOCS).as_posix()
    return f"source/{path.relative_to(ROOT).as_posix()}.md"


def markdown_of(path):
    name = path.relative_to(ROOT).as_posix()
    if path.is_dir():
        tracked = subprocess.check_output(["git", "ls-files"], cwd=path, text=True).splitlines()
        return f"# `{name}`\n\n" + "".join(
            f"- [`{each}`]({path.name}/{each})\n" for each in tracked
        )
    if path.suffix == ".md":
        return path.read_text().replace("<!-- help -->", commands() if path.stem == "cli" else "")
    return f"# `{name}`\n\n````{path.suffix[1:]}\n{path.read_text()}\n````\n"


def on_files(files, config):
    waiting = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]
    seen = set(waiting)

    def relink(match):
        if not match["path"]:
            return match[0]
        target = (path.parent / match["path"]).resolve()
        if not target.exists():
            return match[0]  # MkDocs reports it.
        if target not in seen and not target.is_relative_to(DOCS):
            seen.add(target)
            waiting.append(target)
        return "](" + os.path.relpath(address(target), Path(address(path)).parent)

    while waiting:
        path = waiting.pop()
        name, text = address(path), CODE_OR_LINK.sub(relink, markdown_of(path))
        if written := files.get_file_from_path(name):
            written.content_string = text
        else:
            front = UNSEARCHED if name.startswith("source/") else ""
            files.append(File.generated(config, name, content=front + text))


def commands():
    parts = []
    for title, section in SECTIONS.items():
        parts.append(f"## {title}")
        for name in section:
            parts += help_of(name)
    return "\n\n".join(parts)


def help_of(name):
    """The words of `--help`, as paragraphs that fit any screen."""
    command = cli.get_command(None, name)
    context = click.Context(command, info_name=f"coordinator {name}")
    yield f"### `{name}`"
    yield f"`{command.get_usage(context).removeprefix('Usage: ')}`"
    yield escaped(inspect.cleandoc(command.help))
    for option in command.params:
        if isinstance(option, click.Option) and (record := option.get_help_record(context)):
            yield f"`{record[0]}`\n:   {escaped(record[1])}"
    examples = command.epilog.replace("\b\n", "").strip()
    yield f"```text\n{examples}\n```"


def escaped(text):
    return re.sub(r"[\[\]*]", r"\\\g<0>", text)
