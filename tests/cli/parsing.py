from ninelives.cli.command_line import read_command_line
from ninelives.cli.parser import Parser
from ninelives.cli.serve import add_command


def parse_serve_args(words):
    """What `ninelives serve WORDS` asks for. Raises StartupError."""
    parser = Parser(prog="ninelives serve")
    add_command(parser)
    return read_command_line(parser.parse_args(words))
