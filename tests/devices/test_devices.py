import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

needs_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.timeout(600)
@pytest.mark.parametrize("device", ["stand-in", pytest.param("cuda", marks=needs_a_gpu)])
def test_every_strategy_and_codec_on_a_device(device):
    command = [sys.executable, "-m", "pytest", "-qx", "-pno:cacheprovider", Path(__file__).with_name("on_a_device.py")]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    done = subprocess.run(command, env=environment | {"PEERMEAN_TEST_DEVICE": device}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-5000:]
