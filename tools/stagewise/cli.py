"""The `stagewise` command. Importing it needs only the standard library."""

import argparse
import json
import os
import sys
from collections.abc import Sequence

from stagewise import __version__
from stagewise.apply import command as apply_command
from stagewise.check import command as check_command
from stagewise.errors import StagewiseError
from stagewise.maintain import edit_command, export_command, rebase_command
from stagewise.store import command as store_command
from stagewise.verify import command as verify_command

_COMMANDS = {
    "apply": apply_command,
    "check": check_command,
    "verify": verify_command,
    "store": store_command,
    "edit": edit_command,
    "export": export_command,
    "rebase": rebase_command,
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="stagewise",
        description="Patches vLLM so that KV cache moves between parallel layouts.",
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        command = commands.add_parser(
            name,
            help=module.SUMMARY,
            description=f"{module.SUMMARY[0].upper()}{module.SUMMARY[1:]}.",
            epilog=module.EPILOG,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        module.add_arguments(command)
        command.set_defaults(usage_error=command.error)
        command.add_argument(
            "--json", action="store_true", help="print the result as one JSON object"
        )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status."""
    args = _parser().parse_args(argv)
    try:
        status, document, text = _COMMANDS[args.command].run(args)
    except StagewiseError as error:
        return _fail(error.code, str(error), args.json)
    except argparse.ArgumentError as error:
        return int(args.usage_error(str(error)))
    except ModuleNotFoundError as error:
        message = f"{error}. Install stagewise with its libraries: pip install ."
        return _fail("missing-library", message, args.json)
    except OSError as error:
        message = f"{error}. Check that path and its permissions."
        return _fail("os-error", message, args.json)
    except KeyboardInterrupt:
        return _fail("interrupted", "interrupted. Run the command again.", args.json)
    if args.json:
        text = json.dumps({"ok": status == 0, **document}, indent=2)
    try:
        print(text, flush=True)
    except OSError as error:
        sys.stdout = open(os.devnull, "w")  # noqa: SIM115
        return _fail("os-error", f"cannot print the result: {error}.", as_json=False)
    return int(status)


def _fail(code: str, message: str, as_json: bool) -> int:
    if as_json:
        error = {"code": code, "message": message}
        print(json.dumps({"ok": False, "error": error}, indent=2))
    else:
        print(f"stagewise: error: {message}", file=sys.stderr)
    return 1
