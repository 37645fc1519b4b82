"""The ``refimpl-commands`` directive: the command reference, written from the real commands."""

import inspect

from sphinx.util.docutils import SphinxDirective
from typer.main import get_command

from refimpl.cli import build_app


def describe(command, path):
    """Yield the Markdown for a command, or for each command of a group."""
    if getattr(command, "commands", None):
        for name, child in sorted(command.commands.items()):
            if not child.hidden:
                yield from describe(child, f"{path} {name}")
        return
    parameters = [p for p in command.params if not getattr(p, "hidden", False)]
    arguments = [_argument(p) for p in parameters if p.param_type_name == "argument"]
    options = ["[OPTIONS]"] * (len(arguments) < len(parameters))
    yield f"({path.replace(' ', '-')}-command)="
    yield f"## {path}\n"
    yield f"```text\n{' '.join([path, *options, *arguments])}\n```\n"
    yield inspect.cleandoc(command.help or "").replace("\b", "") + "\n"
    if parameters:
        yield "| Argument or option | Meaning | Default |\n|---|---|---|"
        for parameter in parameters:
            cells = _spelling(parameter), _text(parameter.help or ""), _default(parameter)
            yield "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"
        yield ""


def _argument(parameter):
    name = parameter.metavar or parameter.name.upper() + "..." * (parameter.nargs == -1)
    return name if parameter.required or name.startswith("[") else f"[{name}]"


def _spelling(parameter):
    if parameter.param_type_name == "argument":
        return f"`{_argument(parameter)}`"
    value = parameter.metavar or parameter.opts[0].lstrip("-").upper()
    names = ", ".join([*parameter.opts, *parameter.secondary_opts])
    return f"`{names}`" if parameter.is_flag else f"`{names} {value}`"


def _default(parameter):
    if parameter.required:
        return "required"
    default = getattr(parameter.default, "value", parameter.default)
    return "" if default is None or default is False or default == "" else f"`{default}`"


def _text(help_text):
    """Keep help as plain text: Markdown would make a dash of ``--``, and emphasis of ``*``."""
    words = help_text.replace("`", "").split()
    return " ".join(f"`{w}`" if w.startswith("--") or set(w) & set("*<$[") else w for w in words)


class Commands(SphinxDirective):
    def run(self):
        self.env.note_reread()  # Any module of the package may have changed a command.
        text = "\n".join(describe(get_command(build_app()), "refimpl"))
        return self.parse_text_to_nodes(text, allow_section_headings=True)


def setup(app):
    app.add_directive("refimpl-commands", Commands)
    return {"parallel_read_safe": True}
