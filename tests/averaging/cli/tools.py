import signal
import subprocess
from unittest import mock

from click.testing import CliRunner

from averaging.cli import main
from tests.helpers import COMMAND


def start(*arguments):
    return subprocess.Popen([COMMAND, *map(str, arguments)], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def invoke(*arguments, **environment):
    """Run a command in this process, which saves importing torch again. A traceback fails the test."""
    with mock.patch.object(signal, "signal"):
        return CliRunner().invoke(main, list(map(str, arguments)), env=environment, catch_exceptions=False)
