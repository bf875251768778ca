"""Lists the flags that `vllm serve` takes, for `tools/stagewise/check/flags/`."""

import sys
from collections import defaultdict
from pathlib import Path


def serve_parser():
    from vllm.entrypoints.cli import serve

    commands = serve.FlexibleArgumentParser().add_subparsers()
    return serve.ServeSubcommand().subparser_init(commands)


def flag_table():
    """One line for each option, with all its spellings."""
    options = defaultdict(list)
    # Not each action's own list, which leaves out the spellings hidden from --help.
    for name, action in serve_parser()._option_string_actions.items():
        options[action].append(name)
    rows = (sorted(row, key=lambda name: name[1] != "-") for row in options.values())
    return "".join(sorted(f"{' '.join(row)}\n" for row in rows))


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(flag_table())
